"""Checkpoints on disk: finding the one that was named, checking it, and writing one whole."""

import io
import logging
import os
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError, require
from ..files import replacing
from ..policy.config import PolicyConfig
from .folder import RunFolder
from .migrations import checkpoint_from_1
from .spec import RunSpec

FORMAT = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedRun:
    """A checkpoint that has been read, in today's format."""

    source: Path
    """As the user named it."""
    checkpoint: dict[str, Any]
    folder: RunFolder | None
    is_best: bool = False
    is_last: bool = False
    """It is its folder's last.ckpt."""
    last_written: int | None = None
    """When that file had been written, at the time of reading."""

    @classmethod
    def open(cls, source: Path, weights_only: bool = True) -> "SavedRun":
        """`source` is a checkpoint, a run's folder, which stands for its last, or a run's best/ folder."""
        folder = RunFolder.around(source)
        path = _checkpoint_for(source, folder) if source.is_dir() else source
        last_written = folder.last_written() if folder else None
        saved = cls(source, _read(path, weights_only), folder, last_written=last_written)
        if folder is None:
            return saved
        if _is(source, folder.best_adapter) or _is(source, folder.best_checkpoint):
            return saved._rebuilt_at_best() if _is(path, folder.checkpoint) else replace(saved, is_best=True)
        return replace(saved, is_last=_is(path, folder.checkpoint))

    @property
    def state(self) -> dict[str, Any]:
        """Our own part of the checkpoint."""
        return dict(self.checkpoint["lit_rubric"])

    @property
    def spec(self) -> RunSpec:
        return RunSpec.from_dict(self.state["spec"])

    @property
    def step(self) -> int:
        return int(self.checkpoint["global_step"])

    def policy(self) -> PolicyConfig:
        """With its local folders as they are reached from the working folder."""
        policy = PolicyConfig(**self.spec.policy)
        if self.folder is None:
            return policy
        named = {"name": policy.name, "adapter": policy.adapter}
        workdir = self.folder.workdir(filter(None, named.values()))
        if workdir == Path.cwd():
            return policy
        found: dict[str, Any] = {key: workdir / path for key, path in named.items() if path}
        moved: dict[str, Any] = {key: str(path) for key, path in found.items() if path.exists()}
        return replace(policy, **moved)

    def is_newest(self) -> bool:
        """Whether it has a folder, in which the run has saved nothing later."""
        if self.folder is None:
            return False
        if self.is_last or not self.folder.checkpoint.exists():
            return True
        try:
            return SavedRun.open(self.folder.checkpoint).step <= self.step
        except InputError:  # how far that run got is unknown, so its results must stay
            return False

    def best(self) -> tuple[int, Mapping[str, torch.Tensor]]:
        """The step and the weights of the best policy up to this checkpoint."""
        best = self.state["best"]
        require(best, f"{self.source} has no best step: that takes an evaluation by GoldJudgeEvalCallback.")
        return best["step"], best["weights"]

    def _rebuilt_at_best(self) -> "SavedRun":
        """Where only the best step's weights were kept, as in format 1."""
        step, weights = self.best()
        if step == self.step:
            return replace(self, is_best=True)
        log.info("Step %d was saved without the optimiser's and the defenses' state, so those start afresh.", step)
        observers = {key: state for key, state in self.checkpoint["callbacks"].items() if "alarms" in state}
        rebuilt = self.checkpoint | {
            "global_step": step,
            "state_dict": weights,
            "optimizer_states": [state | {"state": {}} for state in self.checkpoint["optimizer_states"]],
            "callbacks": observers,
        }
        return replace(self, checkpoint=rebuilt, is_best=True)


def serialized(checkpoint: Mapping[str, Any]) -> bytes:
    """In memory first, since torch turns a full disk into an error that does not say so."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def write_durably(path: Path, content: bytes) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def upgraded(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    require(isinstance(checkpoint, dict) and "lit_rubric" in checkpoint, f"{path} is not a lit-rubric checkpoint.")
    version = checkpoint["lit_rubric"]["format"]
    require(version <= FORMAT, f"{path} was written by a newer lit-rubric: upgrade to read it.")
    if version == 1:
        checkpoint_from_1(checkpoint)
    return checkpoint


def _checkpoint_for(source: Path, folder: RunFolder | None) -> Path:
    if folder and _is(source, folder.best_adapter):
        return folder.best_checkpoint if folder.best_checkpoint.is_file() else folder.checkpoint
    runs = sorted(str(path) for path in source.glob("version_*") if RunFolder(path).checkpoint.is_file())
    advice = f" Name one of its runs: {', '.join(runs)}." if runs else ""
    require(RunFolder(source).checkpoint.is_file(), f"{source} has no checkpoints/last.ckpt.{advice}")
    return RunFolder(source).checkpoint


def _is(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _read(path: Path, weights_only: bool) -> dict[str, Any]:
    require(path.is_file(), f"There is no checkpoint at {path}.")
    content = path.read_bytes()
    try:
        damaged_part = zipfile.ZipFile(io.BytesIO(content)).testzip()  # torch does not check the CRCs
        require(damaged_part is None, f"{path} is damaged: {damaged_part} fails its checksum.")
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=weights_only)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds objects besides tensors and plain values, which are unsafe to load.") from error
    except (zipfile.BadZipFile, RuntimeError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint.") from error
    return upgraded(checkpoint, path)
