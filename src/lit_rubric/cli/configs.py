"""Finds configs by name, and stacks their callbacks so that no defense is lost or doubled."""

from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import lightning.pytorch.callbacks
import yaml

from ..errors import InputError, require

SHIPPED = Path(str(resources.files("lit_rubric.configs")))


def shipped_names() -> list[str]:
    return sorted(path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.yaml"))


def locate(name: str) -> Path:
    """A file of the user's, or else a shipped config."""
    for path in (Path(name).expanduser(), SHIPPED / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    raise InputError(f"--config {name}: no such file. The shipped configs are {', '.join(shipped_names())}.")


def read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_text(encoding="utf-8-sig"), _Strict)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from error
    require(
        isinstance(content, dict) and any(v is not None for v in content.values()),
        f"{path} must hold settings, such as model, data and trainer.",
    )
    return dict(content)


def names_a_policy(config: dict[str, Any]) -> bool:
    """Whether it is a whole recipe, and not an overlay."""
    return "model.policy.name" in _flat(config)


class _Strict(yaml.SafeLoader):
    """Refuses a repeated key, which would silently replace the first, and an option outside its `init_args`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        names_a_class = any(key.value == "class_path" for key, _ in node.value)
        for key, _ in node.value:
            if names_a_class and not str(key.value).startswith(("class_path", "init_args", "dict_kwargs", "<<")):
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value} belongs under init_args")
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def stack(callbacks: Sequence[Any], configs: Sequence[dict[str, Any]], without: Sequence[str]) -> list[Any]:
    """The parsed callbacks, where a later config's replaces an earlier one's of its class, less those to go without."""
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


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """Every value under its dotted key, however the config nests it."""
    flat = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": setting for inner, setting in _flat(value).items()}
    return flat


def _listed(config: dict[str, Any]) -> list[Any]:
    flat = _flat(config)
    lists = [flat[key] for key in ("trainer.callbacks", "trainer.callbacks+") if flat.get(key)]
    return [entry for value in lists for entry in (value if isinstance(value, list) else [value])]


def _class_path(entry: Any) -> str:
    return entry if isinstance(entry, str) else str(entry.get("class_path"))


def _class_name(entry: Any) -> str:
    return _class_path(entry).rpartition(".")[2]


def _is_ours(entry: Any) -> bool:
    """Lightning's own callbacks keep Lightning's rules: two ModelCheckpoints are usual."""
    return not hasattr(lightning.pytorch.callbacks, _class_name(entry))
