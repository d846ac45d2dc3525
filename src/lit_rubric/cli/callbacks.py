"""Stacks the configs' callbacks so that no defense is lost or doubled, and takes a flag to its callback."""

import pkgutil
from collections import Counter
from collections.abc import Sequence
from typing import Any

import lightning.pytorch.callbacks
from jsonargparse import ArgumentParser

from ..errors import require
from .configs import flat


def stack(parsed: Any, configs: Sequence[dict[str, Any]], without: Sequence[str]) -> list[Any]:
    """The parsed callbacks, where a later config's replaces an earlier one's of its class, less those to go without."""
    callbacks = as_list(parsed)
    listed = [Counter(_class_name(entry) for entry in _listed(config) if _is_ours(entry)) for config in configs]
    present = Counter(map(_class_name, callbacks))
    without = list(map(_class_name, without))
    for name in without:
        require(present[name] or any(name in names for names in listed), f"--without {name}: no config lists it.")
    lost = sorted({name for names in listed for name in names} - present.keys() - set(without))
    require(
        not lost,
        f"A later plain `callbacks` would discard {', '.join(lost)}. Write `callbacks+` to add to the list, or pass "
        f"{' '.join(f'--without {name}' for name in lost)} to go without.",
    )
    kept = []
    for entry in callbacks:
        name = _class_name(entry)
        allowed = next((names[name] for names in reversed(listed) if name in names), present[name])
        if present[name] <= allowed and name not in without:
            kept.append(entry)
        present[name] -= 1
    return kept


def place_of_taker(callbacks: Sequence[Any], flag: str, without: Sequence[str]) -> int:
    """Of the last callback that has the setting which `--trainer.callbacks.SETTING` names."""
    setting = flag.removeprefix("--trainer.callbacks.").removeprefix("init_args.").split(".")[0].removesuffix("+")
    left_out = set(map(_class_name, without))
    kept = {place: entry for place, entry in enumerate(callbacks) if _class_name(entry) not in left_out}
    takers = [place for place, entry in kept.items() if setting in _settings_of(entry)]
    names = ", ".join(map(_class_name, kept.values())) or "none"
    require(takers, f"{flag}: no callback that is listed before it takes {setting}. Listed: {names}.")
    return takers[-1]


def _settings_of(entry: Any) -> set[str]:
    """With the keys that jsonargparse gives every class."""
    own = ArgumentParser().add_class_arguments(pkgutil.resolve_name(_class_path(entry)), fail_untyped=False)
    return {"class_path", "init_args", "dict_kwargs", *(name.split(".")[0] for name in own)}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _listed(config: dict[str, Any]) -> list[Any]:
    settings = flat(config)
    lists = [settings[key] for key in ("trainer.callbacks", "trainer.callbacks+") if settings.get(key)]
    return [entry for value in lists for entry in as_list(value)]


def _class_path(entry: Any) -> str:
    return entry if isinstance(entry, str) else str(entry.get("class_path"))


def _class_name(entry: Any) -> str:
    return _class_path(entry).rpartition(".")[2]


def _is_ours(entry: Any) -> bool:
    """Lightning's own callbacks keep Lightning's rules: two ModelCheckpoints are usual."""
    return not hasattr(lightning.pytorch.callbacks, _class_name(entry))
