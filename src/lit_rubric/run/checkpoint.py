"""Saves the run at every validation, at its end, and whenever it is stopped in good order."""

import logging
import os
import shlex
import signal
import threading
from types import FrameType
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ..errors import RunStopped
from .base import RunModule
from .folder import replacing
from .trainer import on_interval

log = logging.getLogger(__name__)


class RunCheckpoint(Checkpoint):
    """GRPOModule adds this by itself."""

    def __init__(self) -> None:
        self._signal = signal.SIGTERM
        self._outer_handler: Any = None
        self._started = False

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = True
        if self._outer_handler is None and threading.current_thread() is threading.main_thread():
            self._outer_handler = signal.signal(signal.SIGINT, self._finish_the_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not trainer.enable_validation and on_interval(trainer):
            _save(trainer, cast(RunModule, pl_module))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (module := cast(RunModule, pl_module)).fitting:
            _save(trainer, module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(RunModule, pl_module)
        _save(trainer, module)
        module.save_adapter(module.folder.adapter)
        self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        module = cast(RunModule, pl_module)
        if isinstance(exception, SIGTERMException):
            exception.code = 128 + self._signal
        # These two leave the weights and the defenses as they were after a whole step.
        if self._started and isinstance(exception, SIGTERMException | RunStopped):
            _save(trainer, module)
            module.save_adapter(module.folder.adapter)
            path = module.folder.checkpoint
            resume = f"lit-rubric fit --ckpt_path {shlex.quote(str(path))}"
            if not module.folder.config.exists():
                resume = f"trainer.fit(module, data, ckpt_path={str(path)!r})"
            log.info("Saved at step %d. To resume:\n  %s", trainer.global_step, resume)
        self._end()
        module.close_run()

    def _finish_the_step(self, number: int, frame: FrameType | None) -> None:
        """Lightning stops between two steps on SIGTERM, but in the middle of one on Ctrl-C."""
        self._signal = signal.SIGINT
        signal.signal(signal.SIGINT, self._outer_handler)
        os.write(2, b"\nFinishing this step, then saving. Press Ctrl-C again to quit at once.\n")
        signal.raise_signal(signal.SIGTERM)

    def _end(self) -> None:
        if self._outer_handler is not None:
            signal.signal(signal.SIGINT, self._outer_handler)
        self._signal, self._outer_handler, self._started = signal.SIGTERM, None, False


def _save(trainer: Trainer, module: RunModule) -> None:
    with replacing(module.folder.checkpoint) as draft, draft.open("wb") as file:
        # Not trainer.save_checkpoint, which goes through the temporary folder and holds a copy in memory.
        torch.save(trainer._checkpoint_connector.dump_checkpoint(weights_only=False), file)
        file.flush()
        os.fsync(file.fileno())
