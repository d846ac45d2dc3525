"""Keeps the run for the module: starts or resumes it, and has it logged and saved at whole steps."""

import contextlib
import enum
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..data.module import RubricDataModule
from ..files import write_lines
from ..judges.ledger import Ledger, charged_to
from ..types import Group, StepOutput
from . import checkpoint, console, lightning, resume, samples, starting
from .checkpoint import SavedRun
from .interface import Evaluation, Reports, Run, RunCallback
from .interrupts import GentleInterrupt
from .monitors import Monitors
from .recorder import Recorder
from .resume import Origin, Start
from .saver import Saver
from .spec import RunSpec

log = logging.getLogger(__name__)


class Trainee(Protocol):
    """What the keeper needs of the module."""

    data: RubricDataModule
    fork: bool
    budget: float | None
    origin: Origin | None

    def spec(self) -> RunSpec: ...

    def save_adapter(self, folder: Path, weights: Mapping[str, Any] | None = None) -> None: ...


@dataclass(frozen=True)
class Launch:
    """What the command line knows, and Lightning tells only once the model is loaded, or not at all."""

    config_text: str
    saved: SavedRun | None


class Phase(enum.Enum):
    NEW = enum.auto()
    OPEN = enum.auto()
    """It has its folder, but Lightning has yet to restore the optimiser."""
    WHOLE = enum.auto()
    """The weights, the optimiser, the callbacks and the logs are all at one step. Only now can it be saved."""
    PART_WAY = enum.auto()
    """Some of them have moved on, and others not."""
    UNLOGGED = enum.auto()
    """All but the logs have."""
    CLOSED = enum.auto()


class RunKeeper(Checkpoint):
    """GRPOModule makes one for each fit or validate. As a `Checkpoint`, its hooks run after all other callbacks'."""

    def __init__(self, trainee: Trainee, trainer: Trainer, launch: Launch | None) -> None:
        self._trainee, self._trainer, self._launch = trainee, trainer, launch
        self._monitors = Monitors(trainer)
        self.run = Run(self._monitors.offer)
        self.ledger = Ledger(trainee.budget)
        self._recorder = Recorder(self.ledger)
        self._saver = Saver(trainer, self.run, trainee.save_adapter)
        self._interrupt = GentleInterrupt()
        self._phase = Phase.NEW
        self._saved = launch.saved if launch else None
        self._evaluated_step: int | None = None

        lightning.prepare(trainer)
        lightning.read_checkpoints_with(trainer, self._read_checkpoint)
        listed = lightning.callbacks_of(trainer)
        listed[:] = [one for one in listed if not isinstance(one, RunKeeper)]  # an earlier fit's
        self._without_a_folder = [one for one in listed if isinstance(one, ModelCheckpoint) and one.dirpath is None]
        console.install(trainer, self.run, self.ledger)
        self.ledger.open()

    @staticmethod
    def is_attached(trainer: Trainer) -> bool:
        return any(isinstance(one, RunKeeper) and one._phase is Phase.NEW for one in lightning.callbacks_of(trainer))

    @functools.cached_property
    def callbacks(self) -> list[RunCallback]:
        """In a fixed order, so that the order in a config changes nothing. Read it from `setup` on."""
        ours = (one for one in lightning.callbacks_of(self._trainer) if isinstance(one, RunCallback))
        return sorted(ours, key=lambda one: one.state_key)

    # Starting.

    def set_up(self) -> None:
        """Before the model loads. Where the checkpoint is known by then, a run that cannot start is refused at once."""
        if lightning.is_fitting(self._trainer):
            starting.forget_earlier_fits(self.callbacks)
        if self._launch:
            _ = self.start

    def load(self, loaded: dict[str, Any]) -> Start:
        """Takes out of the checkpoint what Lightning must not restore."""
        if self._saved is None:  # it was read from an address, or by a plugin
            path = Path(self._trainer.ckpt_path or "")
            self._saved = SavedRun(path, dict(checkpoint.upgraded(loaded, path)), folder=None)
        self._open()
        others = [one for one in lightning.callbacks_of(self._trainer) if not isinstance(one, RunCallback)]
        if not self.start.in_place:  # their state is about files in the folder that was left
            others = [one for one in others if one not in self._without_a_folder]
        loaded["callbacks"] = starting.kept_states(self._saved, self.start, others)
        loaded["lr_schedulers"] = []  # the rate is a function of the step
        loaded.pop("loops", None)
        return self.start

    @functools.cached_property
    def start(self) -> Start:
        """Decided on first use, which must not come before the checkpoint is known."""
        trainee, fitting = self._trainee, lightning.is_fitting(self._trainer)
        if saved := self._saved:
            from_best = fitting and saved.is_best
            if trainee.fork or from_best or saved.spec.forked_at is not None:
                starting.inherit_held_out(saved, trainee.data, fitting)
            now = trainee.spec()
            asked_to_fork = trainee.fork and not resume.has_forked_already(saved.spec, now, trainee.origin)
            start = starting.decide_start(saved, now, self._trainer, fork=asked_to_fork or from_best)
            self._take_over(saved, start)
        else:
            start = resume.without_a_checkpoint(trainee.spec(), trainee.origin, fitting=fitting)
        self.run.step = start.step
        self.run.plan = starting.plan_of(start, trainee.data, self._trainer)
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_plan(self.run.plan)
        return start

    def _read_checkpoint(self, path: Path, weights_only: bool) -> dict[str, Any]:
        self._saved = self._saved or SavedRun.open(path, weights_only)
        return dict(self._saved.checkpoint)

    def _take_over(self, saved: SavedRun, start: Start) -> None:
        if saved.folder and start.in_place:
            self._recorder.claim(saved.folder, saved.last_written)
            self._evaluated_step = saved.state["validated_step"]
            self.run.should_stop = saved.state.get("owes_a_stop", False)
        elif start.changes:
            log.info("This is a fork, in a new folder, since %s.", "; ".join(map(str, start.changes.values())))
        if self.ledger.budget is not None and not start.same_run:
            log.info("This is a new run, so model.budget counts from $0.")
        if start.keeps_evaluations:
            self._saver.take_over_best(saved)
        states = starting.kept_states(saved, start, self.callbacks)
        for callback in self.callbacks:
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])

    def _open(self) -> None:
        if self._phase is not Phase.NEW:
            return
        start, config = self.start, self._launch.config_text if self._launch else None
        self._recorder.open(self._trainer, start, self.run.plan, self._saved, config)
        self.run.folder, self._phase = self._recorder.folder, Phase.OPEN
        lightning.set_position(self._trainer, start.step)
        for callback in self._without_a_folder:
            callback.dirpath = str(self.run.folder.checkpoint.parent.resolve())
        if self._saved and self._saved.folder and not start.in_place:
            self._saver.copy_best_checkpoint(self._saved.folder)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open()
        # Lightning's sanity check serves as the evaluation before the first update, or the one that a crash cut short.
        is_an_end = self.run.should_stop or self.run.step in (self.start.spec.forked_at, trainer.max_steps)
        is_due = not self.start.in_place or self._is_at_an_interval() or is_an_end
        trainer.num_sanity_val_steps = len(self.run.plan.held_out) if is_due and not self._was_evaluated() else 0
        console.announce(trainer, self.start.spec, self.run)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._phase is Phase.OPEN:
            self._interrupt.install()
            self._phase = Phase.WHOLE
            self._save()

    # A step.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._catch_up()
        if self._is_at_an_interval() and not trainer.enable_validation:
            self._save()
        self.ledger.check_budget()  # a judge may have swallowed the client's own refusal

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._phase = Phase.PART_WAY

    def end_step(self, output: StepOutput) -> None:
        self._phase = Phase.PART_WAY
        self.run.step += 1
        lightning.set_global_step(self._trainer, self.run.step)
        write_lines(self.run.folder.samples("train", self.run.step), samples.rewarded_rows(output["scored"]))
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_step_end(self.run, output)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._phase = Phase.UNLOGGED
        if not is_overridden("on_train_batch_end", pl_module):  # that hook comes next, and may have more to report
            self._catch_up()
        # Stopping makes Lightning validate, on or off the interval.
        trainer.should_stop |= self.run.should_stop or self.run.step == trainer.max_steps

    # An evaluation.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open()
        self._catch_up()
        self._monitors.before_evaluation()

    def evaluation(self, place: int, groups: Sequence[Group]) -> Evaluation:
        """Of the held-out set at that place."""
        name, prefix = list(self.run.plan.prefixes.items())[place]
        return Evaluation(name, prefix, tuple(groups))

    def end_evaluation(self, evaluation: Evaluation) -> None:
        self.run.report_grades(evaluation, "train", evaluation.groups)
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_evaluation(self.run, evaluation)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.plan.fitting:
            self._monitors.offer_evaluation(self.run.reports.metrics)
            return
        # Trainer.validate returns only what is meant for the loggers, so ours is closed before it gets that twice.
        pl_module.log_dict(self.run.reports.metrics, batch_size=1)
        self._log()
        self._recorder.close_dashboard()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.plan.fitting:
            self._phase, self._evaluated_step = Phase.UNLOGGED, self.run.step
            self._saver.note_best()
            self._save()
            self._monitors.after_evaluation()
            trainer.should_stop |= self.run.should_stop

    # Ending.

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save()
        self._saver.save_adapter()
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_run_end(self.run)
        self.ledger.close()
        if self.run.reports != Reports():
            self._log()
        console.summarize(self.run, self.ledger)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = self._interrupt.exit_code
        at_once = isinstance(exception, KeyboardInterrupt)
        try:
            if self._phase not in (Phase.NEW, Phase.CLOSED) and self.run.plan.fitting:
                self._save_what_can_be(may_save=self._phase in (Phase.WHOLE, Phase.UNLOGGED) and not at_once)
            if not at_once:
                self._recorder.warn_of_retirements()  # a retired model fails like a misspelt one
        finally:
            with contextlib.suppress(OSError):  # it would hide the first error
                self.close(wait_for_calls=not at_once)

    def close(self, wait_for_calls: bool = True) -> None:
        if self._phase not in (Phase.NEW, Phase.CLOSED) and self.run.step:
            self._trainee.origin = Origin(self.start.spec, self.run.step)
        self._phase, self._saved = Phase.CLOSED, None
        self._interrupt.remove()
        try:
            self.ledger.close(wait_for_calls)
            self._recorder.close_dashboard()
        finally:
            self._recorder.release()

    # Logging and saving.

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {
            "format": checkpoint.FORMAT,
            "spec": self.start.spec.to_dict(),
            "split": self._trainee.data.split,
            "validated_step": self._evaluated_step,
            "owes_a_stop": self.run.should_stop and self._trainer.enable_validation and not self._was_evaluated(),
            "ledger": self.ledger.totals(),
            "best": self._saver.best,
        }

    def _log(self) -> None:
        console.show_evaluation(self.run)
        reports, self.run.reports = self.run.reports, Reports()
        self._recorder.write(self.run.step, reports)

    def _catch_up(self) -> None:
        if self._phase is Phase.UNLOGGED:
            self._phase = Phase.PART_WAY
            self._log()
            self._phase = Phase.WHOLE

    def _save(self) -> None:
        self._catch_up()
        self._saver.save()

    def _save_what_can_be(self, may_save: bool) -> None:
        news, path = "The run could not be saved here, but its last checkpoint stands.", self.run.folder.checkpoint
        if may_save:
            with contextlib.suppress(OSError, RuntimeError):  # a full disk, or a GPU that no longer answers
                self._save()
                news = f"Saved at step {self.run.step}."
                self._saver.save_adapter()
        if path.exists():
            log.info("%s To resume:\n  %s", news, self.run.command_to_go_on(path))

    def _was_evaluated(self) -> bool:
        return self._evaluated_step == self.run.step

    def _is_at_an_interval(self) -> bool:
        return self.run.step % lightning.evaluation_interval(self._trainer) == 0
