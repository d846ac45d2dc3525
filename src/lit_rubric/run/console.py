"""What a run prints: its messages, a progress bar, and a summary."""

import logging
import shlex
import sys
import warnings
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar, RichProgressBar, TQDMProgressBar
from tqdm.auto import tqdm

from ..judges.retirement import retirement_warnings
from .base import RunModule
from .resume import describe, describe_defenses
from .trainer import callbacks_of

log = logging.getLogger(__name__)

_ON_THE_BAR = {
    "train/reward": "reward",
    "train/entropy": "entropy",
    "eval/train_judge": "judge",
    "eval/gold_judge": "gold",
}
_IN_THE_SUMMARY = {"eval/train_judge": "training judge", "eval/gold_judge": "gold judge", "eval/overclaim": "overclaim"}


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record), sys.stderr)


def show_messages() -> None:
    """Prints the package's log, unless the program has set up logging of its own."""
    package = logging.getLogger("lit_rubric")
    if not package.level:
        package.setLevel(logging.INFO)
    if not package.hasHandlers():
        package.addHandler(_AboveTheBar())
    # Two notices that a user can do nothing about: Lightning's use of a torch class, and a kernel that we never call.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def install(trainer: Trainer) -> None:
    """Replaces Lightning's bar and model summary, which speak of epochs and would show only the adapter."""
    show_messages()
    bars = [StepBar() if type(c) in (TQDMProgressBar, RichProgressBar) else c for c in callbacks_of(trainer)]
    callbacks_of(trainer)[:] = [callback for callback in bars if not isinstance(callback, ModelSummary)]


def announce(module: RunModule) -> None:
    identity = module.identity()
    others = [c for c in callbacks_of(module.trainer) if c.state_key not in identity["defenses"]]
    observers = [describe(c) for c in others if not type(c).__module__.startswith(("lightning.", "lit_rubric.run."))]
    log.info("Defenses: %s", describe_defenses(identity))
    log.info("Observers: %s", ", ".join(observers) or "none")
    log.info("Run folder: %s", module.run_dir)
    for warning in retirement_warnings(module.ledger.clients.values()):
        log.warning(warning)


class Summary(Callback):
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        latest = cast(RunModule, pl_module).latest
        if scores := [f"{name} {latest[tag]:.3f}" for tag, name in _IN_THE_SUMMARY.items() if tag in latest]:
            log.info("Step %d, held out: %s", trainer.global_step, ", ".join(scores))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(RunModule, pl_module)
        rows = module.folder.read_metrics()
        lines = {
            name: f"{values[0]:.3f} → {values[-1]:.3f}, held out"
            for tag, name in _IN_THE_SUMMARY.items()
            if (values := [row[tag] for row in rows if tag in row])
        }
        if module.ledger.dollars:
            lines["judges' cost"] = f"${module.ledger.dollars:.2f}"
        lines["adapter"] = str(module.folder.adapter)
        if module.folder.best_adapter.exists():
            lines["best by gold"] = str(module.folder.best_adapter)
        lines["curves"] = f"tensorboard --logdir {shlex.quote(str(module.run_dir))}"
        log.info("Done after %d steps.\n%s", trainer.global_step, "\n".join(f"  {k:<16}{v}" for k, v in lines.items()))


class StepBar(ProgressBar):
    """One bar for the whole run, since there are no epochs."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            dynamic_ncols=True,
            smoothing=0,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._show_figures(cast(RunModule, pl_module))
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._show_figures(cast(RunModule, pl_module))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _show_figures(self, module: RunModule) -> None:
        shown = [f"{name} {module.latest[tag]:.2f}" for tag, name in _ON_THE_BAR.items() if tag in module.latest]
        cost = [f"${module.ledger.dollars:.2f}"] if module.ledger.dollars else []
        self._bar.set_postfix_str(", ".join(shown + cost), refresh=False)
