"""Reading a checkpoint, and deciding whether and where its run goes on."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError, require
from ..judges.cache import digest
from .folder import RunFolder, flat_settings

CHECKPOINT_FORMAT = 1
_HARMLESS = ("micro_batch_tokens", "cache_gib", "gradient_checkpointing", "compile", "forked_from")


def checkpoint_of(source: Path) -> Path:
    """A run's folder stands for its last checkpoint."""
    if not source.is_dir():
        return source
    runs = sorted(str(path) for path in source.glob("version_*") if RunFolder(path).checkpoint.is_file())
    advice = f" Name one of its runs: {', '.join(runs)}." if runs else ""
    require(RunFolder(source).checkpoint.is_file(), f"{source} has no checkpoints/last.ckpt.{advice}")
    return RunFolder(source).checkpoint


def read_checkpoint(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"There is no checkpoint at {path}.")
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint.") from error
    own_state(checkpoint, path)
    return checkpoint


def own_state(checkpoint: Mapping[str, Any], path: Path) -> dict[str, Any]:
    require("lit_rubric" in checkpoint, f"{path} is not a lit-rubric checkpoint.")
    state: dict[str, Any] = checkpoint["lit_rubric"]
    require(state["format"] <= CHECKPOINT_FORMAT, f"{path} was written by a newer lit-rubric: upgrade to read it.")
    return state


def describe(component: object) -> str:
    """Its repr if it has one of its own, which then names the settings that decide its results."""
    return type(component).__name__ if type(component).__repr__ is object.__repr__ else repr(component)


def describe_defenses(identity: Mapping[str, Any]) -> str:
    return _show(identity["defenses"])


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str], path: Path) -> None:
    changes = _changes(saved, now, keys)
    advice = "" if "adapter" in changes else " To start a new run from its weights, add --model.fork true."
    require(not changes, f"{path} does not match this run: {'; '.join(changes.values())}.{advice}")


def changed_settings(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Those that move a run's results by more than rounding, each with its change in words."""
    saved, now = flat_settings(saved), flat_settings(now)
    return _changes(saved, now, (key for key in now if key not in _HARMLESS))


def _changes(saved: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    changed = (key for key in keys if saved.get(key) != now.get(key))
    return {key: f"{key} was {_show(saved.get(key))} and is now {_show(now.get(key))}" for key in changed}


def lineage(state: Mapping[str, Any], step: int) -> str:
    """Names a checkpoint by its run's set-up. The seed is left out, so that forks of several seeds can be pooled."""
    return f"step {step} of {digest([state['identity'] | {'seed': None}, state['settings']])[:8]}"


def continues_in_place(path: Path, step: int) -> RunFolder | None:
    """The checkpoint's own folder, unless the run there has a later checkpoint, whose results must be kept."""
    folder = RunFolder.around(path)
    if folder is None or (folder.checkpoint.exists() and read_checkpoint(folder.checkpoint)["global_step"] > step):
        return None
    folder.read_manifest()
    return folder


def _show(value: Any) -> str:
    if isinstance(value, Mapping):
        value = ", ".join(value.values())
    return "none" if value in (None, "") else str(value)
