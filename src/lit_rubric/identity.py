"""What tells one judge, defense or environment from another, for resuming, pooling seeds and naming arms."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import re
import weakref
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, get_args

import numpy as np

_DEEPEST = 4
_LONGEST_LIST = 16

_first_seen: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def concealed(value: object) -> str:
    """Stands for a value that may be a secret. It shows whether two such values are equal, and no more."""
    return f"<digest {digest(value)[:12]}>"


@dataclass(frozen=True)
class Identity:
    """A component's class, and the settings that decide its results, as plain values."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of a component that it holds are under dotted keys, as in `inner.model`."""
    label: str | None = None
    """Its repr, if its author wrote one."""
    from_repr: bool = False
    """It was stored in format 1, which kept only the label. Its settings are then for display alone."""
    repr_digest: str | None = field(default=None, compare=False, repr=False)
    """Of its repr, whoever wrote that, or else of its class's name: format 1 told components apart by this."""

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return self.label or (f"{self.name}({arguments})" if arguments else self.name)

    def matches(self, other: "Identity") -> bool:
        if not (self.from_repr or other.from_repr):
            return self == other
        same_repr = self.repr_digest is not None and self.repr_digest == other.repr_digest
        same_label = self.label is not None and self.label == other.label  # where a key has since been concealed
        return same_repr or same_label


def identify(component: object) -> Identity:
    """By its `identity()` method if it has one, and otherwise by its constructor's arguments."""
    name = type(component).__name__
    text = name if type(component).__repr__ is object.__repr__ else repr(component)
    return Identity(name, _settings(component, _DEEPEST), _own_repr(component), repr_digest=concealed(text))


def _settings(component: object, depth: int) -> dict[str, Any]:
    kind = type(component)
    parameters = _parameters(kind)
    declared: Mapping[str, Any] = {}
    if callable(identity := getattr(component, "identity", None)):
        declared = identity()
        # A subclass's further arguments count too, though the method that it inherits does not know of them.
        covered = _parameters(_defining_class(kind, "identity"))
        parameters = {name: parameter for name, parameter in parameters.items() if name not in covered}

    settings: dict[str, Any] = {}
    ours = _defining_class(kind, "__init__").__module__.startswith("lit_rubric.")
    for name, value in (_arguments(component, parameters) | dict(declared)).items():
        is_a_choice = name in parameters and isinstance(value, str) and value in get_args(parameters[name].annotation)
        # Any text that a user's class was given may be a key.
        in_clear = ours or is_a_choice or name in declared
        if _is_component(value) and depth:
            settings[name] = type(value).__name__
            settings |= {f"{name}.{key}": inner for key, inner in _settings(value, depth - 1).items()}
        else:
            settings[name] = _plain(value, in_clear, depth)
    return settings


def _arguments(component: object, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    """Read back from the attributes of the same names. If one was kept in another form, all attributes stand in."""
    arguments = {}
    for name in parameters:
        if kept_as := next((key for key in (name, f"_{name}") if hasattr(component, key)), None):
            arguments[name] = getattr(component, kept_as)
    if arguments.keys() == parameters.keys() or _own_repr(component):
        return arguments
    attributes = {name.lstrip("_"): value for name, value in getattr(component, "__dict__", {}).items()}
    with contextlib.suppress(TypeError):  # it cannot be hashed
        attributes = _first_seen.setdefault(component, attributes)  # before a run has moved its counters
    return attributes | arguments


def _plain(value: Any, in_clear: bool, depth: int) -> Any:
    """As JSON holds it, so that it equals itself once it is read back."""
    value = _unwrapped(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | PurePath):
        return str(value) if in_clear else concealed(str(value))
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__qualname__
    if not depth:
        return type(value).__name__
    if _is_component(value):
        return {type(value).__name__: _settings(value, depth - 1)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item, in_clear, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        items = [_plain(item, in_clear, depth - 1) for item in value]
        if isinstance(value, Set):
            items.sort(key=str)
        return items if len(items) <= _LONGEST_LIST else concealed(items)
    return {type(value).__name__: _plain(_constructed_from(value), in_clear=False, depth=depth - 1)}


def _unwrapped(value: Any) -> Any:
    """Common objects that keep their content out of sight."""
    if hasattr(value, "tolist") and not inspect.isclass(value):  # an array or a tensor
        return value.tolist()
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return value


def _constructed_from(value: object) -> dict[str, Any]:
    """Of any other object, such as a config or a client. Its other attributes may be state, and are left out."""
    attributes, parameters = getattr(value, "__dict__", {}), _parameters(type(value))
    if all(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters.values()):
        return {name: item for name, item in attributes.items() if not name.startswith("_")}
    return {name: attributes[name] for name in parameters if name in attributes}


def _is_component(value: object) -> bool:
    if inspect.isclass(value):
        return False
    return dataclasses.is_dataclass(value) or any(hasattr(value, method) for method in ("identity", "grade", "weigh"))


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """The constructor's, with those that `**kwargs` hands on to a base class."""
    named: dict[str, inspect.Parameter] = {}
    unnamed: dict[str, inspect.Parameter] = {}
    for owner in kind.__mro__:
        if inspect.isfunction(constructor := vars(owner).get("__init__")):
            _, *own = inspect.signature(constructor).parameters.values()
            unnamed = {one.name: one for one in own if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
            named = {one.name: one for one in own if one.name not in unnamed} | named
            if not unnamed:
                break
    return named | unnamed


def _defining_class(kind: type, attribute: str) -> type:
    return next((owner for owner in kind.__mro__ if attribute in vars(owner)), kind)


def _own_repr(component: object) -> str | None:
    """A repr that a library wrote, as dataclasses does, shows every field, keys included."""
    method = inspect.unwrap(type(component).__repr__)
    by_a_library = str(getattr(method, "__module__", "")).startswith(("pydantic", "collections"))
    generated = by_a_library or "__create_fn__" in method.__qualname__ or hasattr(component, "__attrs_attrs__")
    return None if method is object.__repr__ or generated else repr(component)
