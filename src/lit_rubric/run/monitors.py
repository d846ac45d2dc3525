"""Lets Lightning's own callbacks, such as EarlyStopping, monitor what the run reports."""

import contextlib
import difflib
from collections.abc import Mapping

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from ..errors import InputError
from .lightning import callbacks_of


class Monitors:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._evaluation_is_ending = False
        self._known: set[str] = set()

    def offer(self, metrics: Mapping[str, float]) -> None:
        """An evaluation's are held back until it ends, since Lightning would average a tag that comes twice."""
        if (training := self._trainer.training) or self._evaluation_is_ending:
            with contextlib.suppress(MisconfigurationException):  # from a hook that may not log, such as on_fit_end
                module = self._trainer.lightning_module
                module.log_dict(metrics, logger=False, on_step=training, on_epoch=not training, batch_size=1)

    def offer_evaluation(self, metrics: Mapping[str, float]) -> None:
        self._evaluation_is_ending = True
        self.offer(metrics)

    def before_evaluation(self) -> None:
        """Once a step and an evaluation have been logged, a mistyped monitor can be told from a late one."""
        if self._known:
            self._require_known(under="")

    def after_evaluation(self) -> None:
        self._evaluation_is_ending = False
        self._known |= self._trainer.callback_metrics.keys()
        self._require_known(under="eval")

    def _require_known(self, under: str) -> None:
        known = self._known | self._trainer.callback_metrics.keys()
        for callback in callbacks_of(self._trainer):
            is_strict = isinstance(callback, ModelCheckpoint) or (
                isinstance(callback, EarlyStopping) and callback.strict
            )
            monitor = getattr(callback, "monitor", None) if is_strict else None
            if monitor and monitor.startswith(under) and monitor not in known | {"step", "epoch"}:
                name, nearest = type(callback).__name__, ", ".join(difflib.get_close_matches(monitor, known, cutoff=0))
                raise InputError(f"{name} monitors {monitor}, which this run does not log. The nearest are {nearest}.")
