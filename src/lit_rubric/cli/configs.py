"""Finds configs by name, and reads them. Nothing here needs torch."""

from importlib import resources
from pathlib import Path
from typing import Any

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
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        raise InputError(f"{path}: line {marks[0].line + 1}: {error.context or 'not YAML'}: {error.problem}") from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from error
    require(
        isinstance(content, dict) and any(v is not None for v in content.values()),
        f"{path} must hold settings, such as model, data and trainer.",
    )
    return dict(content)


def names_a_policy(config: dict[str, Any]) -> bool:
    """Whether it is a whole recipe, and not an overlay."""
    return "model.policy.name" in flat(config)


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


def flat(config: dict[str, Any]) -> dict[str, Any]:
    """Every value under its dotted key, however the config nests it."""
    settings = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            settings |= {f"{key}.{inner}": setting for inner, setting in flat(value).items()}
    return settings
