"""Names for the arms: the user's, or else made of whatever tells them apart."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from ..identity import Identity, concealed
from ..run.spec import DECIDE_SCORES, same
from .logged import LoggedRun
from .pooling import BESIDE_THE_SET_UP

SHIPPED = (
    *("ArborBufferCallback", "GroupFilterCallback", "Pow3rCallback", "RubricDropoutCallback"),
    *("EntailmentJudge", "KeywordJudge", "LLMJudge", "SimilarityJudge", "SearchEnv"),
)
"""Our components with a repr, which lists every setting and is too long for a label. Importing them takes torch."""

_LONGEST_LIST = 40


def labels(runs: Sequence[LoggedRun]) -> list[str]:
    """From a run of each arm. Its folder is added where nothing else tells it from another."""
    names = [_label(run, runs) for run in runs]
    return [f"{name}, {run}" if names.count(name) > 1 else name for name, run in zip(names, runs, strict=True)]


def _label(run: LoggedRun, runs: Sequence[LoggedRun]) -> str:
    describe = _describe_trained if run.trained else _describe_scored
    if run.name is None:
        return ", ".join(describe(run, runs))
    namesakes = [other for other in runs if other.name == run.name]
    return ", ".join([run.name, *describe(run, namesakes)]) if len(namesakes) > 1 else run.name


def _describe_trained(run: LoggedRun, runs: Sequence[LoggedRun]) -> list[str]:
    rivals = [other for other in runs if other.trained]
    keys = dict.fromkeys(key for other in rivals for key in _settings(other))
    parts = [*_training_data(run, rivals), *_varied(run, rivals, keys)]
    if not parts or not all(same(run.spec.defenses, other.spec.defenses) for other in rivals):
        every_defense = [defense for other in rivals for defense in other.spec.defenses.values()]
        defenses = (_brief(defense, every_defense) for defense in run.spec.defenses.values())
        parts.insert(0, " + ".join(defenses) or "no defense")
    return parts if run.spec.forked_at is None else [*parts, f"from step {run.spec.forked_at}"]


def _describe_scored(run: LoggedRun, runs: Sequence[LoggedRun]) -> list[str]:
    if run.spec.forked_at is not None or run.steps[-1]:
        model = f"step {run.steps[-1]}"
    elif adapter := run.spec.policy["adapter"]:
        model = _tail(adapter, [other.spec.policy["adapter"] or "" for other in runs])
    else:
        model = "base"
    return [model, *_varied(run, runs, (key for key in DECIDE_SCORES if key != "model.policy.adapter"))]


def _settings(run: LoggedRun) -> dict[str, Any]:
    told_otherwise = {"defenses", "data.train", "adapter", *BESIDE_THE_SET_UP}
    defining = {key: value for key, value in run.spec.defining().items() if key not in told_otherwise}
    return defining | {key: run.spec.policy[key] for key in ("lora_rank", "lora_alpha")} | run.spec.tunable()


def _varied(run: LoggedRun, rivals: Sequence[LoggedRun], keys: Iterable[str]) -> list[str]:
    own, theirs = _settings(run), [_settings(other) for other in rivals]
    parts = []
    for key in keys:
        value, values = own.get(key), [settings.get(key) for settings in theirs]
        if key in own and not all(same(value, other) for other in values):
            text = _brief(value, filter(None, values)) if isinstance(value, Identity) else _text(value)
            parts.append(f"{key.removeprefix('model.')}={text}")
    return parts


def _training_data(run: LoggedRun, rivals: Sequence[LoggedRun]) -> list[str]:
    """A digest says little, so it is shown only where there are more than two."""
    parents_first = sorted(rivals, key=lambda other: other.spec.forked_at is not None)
    versions = list(dict.fromkeys(other.spec.train for other in parents_first))
    if len(versions) > 2:
        return [f"data.train={run.spec.train}"]
    return [] if run.spec.train == versions[0] else ["other training data"]


def _brief(component: Identity, others: Iterable[Identity]) -> str:
    """`NameCallback(a=1, b=2)` becomes `Name(a=1)` if only `a` varies among its rivals. A user's repr stays whole."""
    title = _title(component)
    rivals = [other for other in others if _title(other) == title and not component.matches(other)]
    telling = [key for key in component.settings if any(_differ_in(key, component, rival) for rival in rivals)]
    if telling:
        arguments = ", ".join(f"{key}={_text(component.settings[key])}" for key in telling)
        return f"{title} ({arguments})" if title == component.label else f"{title}({arguments})"
    return str(component) if rivals else title


def _title(component: Identity) -> str:
    # A subclass of ours may have inherited the repr, which then starts with our name and not with its own.
    if component.label and not component.label.startswith(tuple(f"{name}(" for name in SHIPPED)):
        return component.label
    return component.name.removesuffix("Callback") or component.name


def _differ_in(key: str, component: Identity, rival: Identity) -> bool:
    if key not in rival.settings:
        return False
    ours, theirs = component.settings[key], rival.settings[key]
    if component.from_repr or rival.from_repr:  # whose settings are text
        with contextlib.suppress(TypeError, ValueError):
            return float(ours) != float(theirs)
        return str(ours) != str(theirs)
    return bool(ours != theirs)


def _text(value: object) -> str:
    is_long = isinstance(value, list | dict) and len(str(value)) > _LONGEST_LIST
    return concealed(value) if is_long else str(value)


def _tail(path: str, others: Sequence[str]) -> str:
    """As much of its end as tells it from the others. Every run has a best/ and an adapter/, so those take more."""
    parts = PurePath(path).parts
    rivals = {PurePath(other).parts for other in others} - {parts}
    shortest = 2 if PurePath(path).name in ("best", "adapter") else 1
    for length in range(shortest, len(parts)):
        if all(rival[-length:] != parts[-length:] for rival in rivals):
            return str(PurePath(*parts[-length:]))
    return path
