"""Walks a config, as YAML reads it or as jsonargparse has parsed it."""

from collections.abc import Callable, Iterator
from typing import Any

from jsonargparse import Namespace

Keys = tuple[str, ...]
"""The way to a value, as a flag spells it: with no `init_args` and no places in lists."""


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, Namespace):
        yield from leaves(vars(value), keys)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, _below(keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, keys)
    else:
        yield keys, value


def texts(value: Any) -> Iterator[tuple[Keys, str]]:
    return ((keys, leaf) for keys, leaf in leaves(value) if isinstance(leaf, str))


def with_texts(value: Any, change: Callable[[Keys, str], str], keys: Keys = ()) -> Any:
    """A copy."""
    if isinstance(value, Namespace):
        copy = value.clone()
        vars(copy).update(with_texts(vars(value), change, keys))
        return copy
    if isinstance(value, dict):
        return {key: with_texts(item, change, _below(keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change, keys) for item in value]
    return change(keys, value) if isinstance(value, str) else value


def keys_of(dotted: str) -> Keys:
    # jsonargparse puts a zero-width space before a key that is also a method of its Namespace.
    names = dotted.replace("\u200b", "").removeprefix("--").removesuffix("+").split(".")
    return tuple(name for name in names if name not in ("init_args", "dict_kwargs"))


def _below(keys: Keys, key: object) -> Keys:
    return keys + keys_of(str(key))
