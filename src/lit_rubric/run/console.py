"""What a run prints: its messages, a progress bar, and a summary."""

import logging
import shlex
import sys
import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar, RichProgressBar, TQDMProgressBar
from tqdm.auto import tqdm

from ..identity import identify
from ..judges.ledger import Ledger
from .interface import Run
from .lightning import callbacks_of
from .spec import RunSpec

log = logging.getLogger(__name__)

_ON_THE_BAR = {
    "train/reward": "reward",
    "train/entropy": "entropy",
    "eval/train_judge": "judge",
    "eval/gold_judge": "gold",
}
_IN_THE_SUMMARY = {"train_judge": "training judge", "gold_judge": "gold judge", "overclaim": "overclaim"}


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


def install(trainer: Trainer, run: Run, ledger: Ledger) -> None:
    """Replaces Lightning's bar and model summary, which speak of epochs and would show only the adapter."""
    show_messages()
    callbacks = callbacks_of(trainer)
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ModelSummary)]
    for place, callback in enumerate(callbacks):
        if type(callback) in (TQDMProgressBar, RichProgressBar, StepBar):
            callbacks[place] = StepBar(run, ledger)


def announce(trainer: Trainer, spec: RunSpec, run: Run) -> None:
    others = [callback for callback in callbacks_of(trainer) if callback.state_key not in spec.defenses]
    observers = [one for one in others if not type(one).__module__.startswith(("lightning.", "lit_rubric.run."))]
    log.info("Defenses: %s", spec.describe_defenses())
    log.info("Observers: %s", ", ".join(identify(one).label or type(one).__name__ for one in observers) or "none")
    log.info("Run folder: %s", run.folder.path)


def show_evaluation(run: Run) -> None:
    for prefix, title in _held_out_titles(run).items():
        tags = {f"{prefix}/{metric}": name for metric, name in _IN_THE_SUMMARY.items()}
        if scores := [f"{name} {run.latest[tag]:.3f}" for tag, name in tags.items() if tag in run.reports.metrics]:
            log.info("Step %d, %s: %s", run.step, title, ", ".join(scores))


def summarize(run: Run, ledger: Ledger) -> None:
    rows, folder = run.folder.read_metrics(), run.folder
    lines = []
    for prefix, title in _held_out_titles(run).items():
        for metric, name in _IN_THE_SUMMARY.items():
            tag = f"{prefix}/{metric}"
            if values := [row[tag] for row in rows if tag in row]:
                lines.append((name, f"{values[0]:.3f} → {values[-1]:.3f}, {title}"))
    if ledger.dollars:
        lines.append(("judges' cost", f"${ledger.dollars:.2f}"))
    lines.append(("adapter", str(folder.adapter)))
    if folder.best_adapter.exists():
        lines.append(("best by gold", str(folder.best_adapter)))
    lines.append(("curves", f"tensorboard --logdir {shlex.quote(str(folder.path))}"))
    log.info("Done after %d steps.\n%s", run.step, "\n".join(f"  {name:<16}{text}" for name, text in lines))


def _held_out_titles(run: Run) -> dict[str, str]:
    prefixes = run.plan.prefixes
    return {prefix: f"held out ({name})" if len(prefixes) > 1 else "held out" for name, prefix in prefixes.items()}


class StepBar(ProgressBar):
    """One bar for the whole run, since there are no epochs."""

    def __init__(self, run: Run, ledger: Ledger) -> None:
        super().__init__()
        self._run, self._ledger = run, ledger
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
        self._show_metrics()
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._show_metrics()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _show_metrics(self) -> None:
        latest, dollars = self._run.latest, self._ledger.dollars
        shown = [f"{name} {latest[tag]:.2f}" for tag, name in _ON_THE_BAR.items() if tag in latest]
        if dollars:
            shown.append(f"${dollars:.2f}")
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
