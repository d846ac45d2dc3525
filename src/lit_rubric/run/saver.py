"""Writes a run's checkpoints and adapters, and keeps its best step."""

import contextlib
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from ..errors import InputError
from ..files import replacing
from . import checkpoint, lightning
from .checkpoint import SavedRun
from .folder import RunFolder
from .interface import Run


class Saver:
    def __init__(self, trainer: Trainer, run: Run, save_adapter: Callable[[Path, Mapping[str, Any] | None], None]):
        self._trainer, self._run, self._save_adapter = trainer, run, save_adapter
        self.best: dict[str, Any] | None = None
        """Its `step` and `weights`. Every checkpoint holds them, so that best/ can be written again from any."""
        self._best_is_on_disk = False

    def take_over_best(self, saved: SavedRun) -> None:
        self.best = saved.state["best"]
        self._run.best_step = self.best["step"] if self.best else None

    def copy_best_checkpoint(self, parent: RunFolder) -> None:
        """So that a fork whose best step lies before it can still go back there."""
        if self.best and self.best["step"] < self._run.step:
            with contextlib.suppress(InputError):  # it is missing or damaged, and the best weights have to do
                if SavedRun.open(parent.best_checkpoint).step == self.best["step"]:
                    with replacing(self._run.folder.best_checkpoint) as draft:
                        shutil.copyfile(parent.best_checkpoint, draft)

    def note_best(self) -> None:
        """After an evaluation, in which a callback may have called `keep_as_best`."""
        if self._run.best_step == self._run.step:
            weights = self._trainer.lightning_module.state_dict()
            copies = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
            self.best, self._best_is_on_disk = {"step": self._run.step, "weights": copies}, False

    def save(self) -> None:
        folder, content = self._run.folder, checkpoint.serialized(lightning.dump_checkpoint(self._trainer))
        checkpoint.write_durably(folder.checkpoint, content)
        # After last.ckpt, so that best/ is never of a step that is to be run again.
        if self.best and not self._best_is_on_disk:
            if self.best["step"] == self._run.step:
                checkpoint.write_durably(folder.best_checkpoint, content)
            self._save_adapter(folder.best_adapter, self.best["weights"])
            self._best_is_on_disk = True

    def save_adapter(self) -> None:
        self._save_adapter(self._run.folder.adapter, None)
