"""Names for the arms, made of whatever tells them apart."""

import re
from collections.abc import Iterable, Sequence

from ..run.folder import flat_settings
from .saved import Run


def labels(runs: Sequence[Run]) -> list[str]:
    """From a run of each arm: its defenses, the settings that differ, and its folder if nothing else does."""
    defenses = [list(run.identity["defenses"].values()) for run in runs]
    settings = [_settings(run) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    varied = {key: values for key in keys if len(set(values := [own.get(key, "None") for own in settings])) > 1}
    every_defense = [defense for own in defenses for defense in own]

    names = []
    for number, own in enumerate(defenses):
        parts = [f"{key}={_brief(values[number], values)}" for key, values in varied.items()]
        if not parts or len(set(map(tuple, defenses))) > 1:
            parts.insert(0, " + ".join(_brief(defense, every_defense) for defense in own) or "no defense")
        names.append(", ".join(parts))
    return [f"{name}, {run}" if names.count(name) > 1 else name for name, run in zip(names, runs, strict=True)]


def _settings(run: Run) -> dict[str, str]:
    flat = {key: run.identity[key] for key in ("model.judge", "model.env", "data.train")} | flat_settings(run.settings)
    return {key.removeprefix("model."): str(value) for key, value in flat.items()}


def _brief(description: str, rivals: Iterable[str]) -> str:
    """`NameCallback(a=1, b=2)` becomes `Name(a=1)` if only `a` varies among the rivals of that name."""
    name, arguments = _parse(description)
    namesakes = [others for other_name, others in map(_parse, rivals) if other_name == name]
    telling = [argument for argument in arguments if not all(argument in others for others in namesakes)]
    return name + (f"({', '.join(telling)})" if telling else "")


def _parse(description: str) -> tuple[str, list[str]]:
    if not (call := re.fullmatch(r"(\w+?)(?:Callback)?(?:\((.*)\))?", description)):
        return description, []
    return call[1], re.findall(r"[^(), ][^(),]*", call[2] or "")
