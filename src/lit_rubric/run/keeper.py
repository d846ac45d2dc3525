"""Keeps the run for the module: starts or resumes it, logs it, and saves it at whole steps."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ..data.module import RubricDataModule
from ..errors import InputError
from ..files import replacing, write_lines
from ..judges.ledger import Ledger, charged_to
from ..types import Group, StepOutput
from . import checkpoint, console, lightning, samples, starting
from .checkpoint import SavedRun
from .interface import Evaluation, Reports, Run, RunCallback
from .interrupts import GentleInterrupt
from .recorder import Recorder
from .resume import Start
from .spec import RunSpec

log = logging.getLogger(__name__)


class Trainee(Protocol):
    """What the keeper needs of the module."""

    data: RubricDataModule
    fork: bool
    budget: float | None

    def spec(self) -> RunSpec: ...

    def save_adapter(self, folder: Path, weights: Mapping[str, Any] | None = None) -> None: ...


@dataclass(frozen=True)
class Launch:
    """What the command line knows, and Lightning tells only once the model is loaded, or not at all."""

    config_text: str
    saved: SavedRun | None


class RunKeeper(Checkpoint):
    """GRPOModule makes one for each fit or validate. As a `Checkpoint`, its hooks run after all other callbacks'."""

    def __init__(self, trainee: Trainee, trainer: Trainer, launch: Launch | None) -> None:
        self._trainee, self._trainer, self._launch = trainee, trainer, launch
        self.run = Run(self._offer_to_monitors)
        self.ledger = Ledger(trainee.budget)
        self.start: Start | None = None
        self._saved = launch.saved if launch else None
        self._recorder = Recorder(self.ledger)
        self._interrupt = GentleInterrupt()
        self._best: dict[str, Any] | None = None
        self._best_on_disk: int | None = None
        self._evaluated_step: int | None = None
        self._is_open = False
        self._is_whole = False
        """The weights, the optimiser, the callbacks and the logs are all at one step, so the run can be saved."""

        lightning.prepare(trainer)
        lightning.read_checkpoints_with(trainer, self._read_checkpoint)
        listed = lightning.callbacks_of(trainer)
        listed[:] = [one for one in listed if not isinstance(one, RunKeeper)]  # an earlier fit's
        console.install(trainer, self.run, self.ledger)
        # In a fixed order, so that the order in a config changes nothing.
        self.callbacks = sorted((one for one in listed if isinstance(one, RunCallback)), key=lambda one: one.state_key)
        self._without_a_folder = [one for one in listed if isinstance(one, ModelCheckpoint) and one.dirpath is None]
        self.ledger.open()

    # What the module calls.

    def set_up(self) -> None:
        """Before the model loads. Where the checkpoint is known by then, a run that cannot start is refused at once."""
        if lightning.is_fitting(self._trainer):
            starting.forget_earlier_fits(self.callbacks)
        if self._launch:
            self._decide()

    def load(self, loaded: dict[str, Any]) -> Start:
        """Takes out of the checkpoint what Lightning must not restore."""
        if self._saved is None:  # it was read from an address, or by a plugin
            path = Path(self._trainer.ckpt_path or "")
            self._saved = SavedRun(path, dict(checkpoint.upgraded(loaded, path)), folder=None)
        start = self._open()
        others = [one for one in lightning.callbacks_of(self._trainer) if not isinstance(one, RunCallback)]
        if not start.in_place:  # their state is about files in the folder that was left
            others = [one for one in others if one not in self._without_a_folder]
        loaded["callbacks"] = starting.kept_states(self._saved, start, others)
        loaded["lr_schedulers"] = []  # the rate is a function of the step
        loaded.pop("loops", None)
        return start

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        assert self.start
        return {
            "format": checkpoint.FORMAT,
            "spec": self.start.spec.to_dict(),
            "split": self._trainee.data.split,
            "validated_step": self._evaluated_step,
            "ledger": self.ledger.totals(),
            "best": self._best,
        }

    def end_step(self, output: StepOutput) -> None:
        self._is_whole = False
        self.run.step += 1
        lightning.set_global_step(self._trainer, self.run.step)
        write_lines(self.run.folder.samples("train", self.run.step), samples.rewarded_rows(output["scored"]))
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_step_end(self.run, output)

    def evaluation(self, place: int, groups: Sequence[Group]) -> Evaluation:
        """Of the held-out set at that place."""
        name, prefix = list(self.run.plan.prefixes.items())[place]
        return Evaluation(name, prefix, tuple(groups))

    def end_evaluation(self, evaluation: Evaluation) -> None:
        self.run.report_grades(evaluation, "train", evaluation.groups)
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_evaluation(self.run, evaluation)

    def close(self, wait_for_calls: bool = True) -> None:
        self._is_whole = False
        self._interrupt.remove()
        try:
            self.ledger.close(wait_for_calls)
            self._recorder.close_dashboard()
        finally:
            self._recorder.release()

    # Lightning's hooks, in their order.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start = self._open()
        # Lightning's sanity check serves as the evaluation before the first update, or the one that a crash cut short.
        on_interval = start.step % lightning.evaluation_interval(trainer) == 0
        is_due = not start.in_place or on_interval or start.step in (start.spec.forked_at, trainer.max_steps)
        trainer.num_sanity_val_steps = len(self.run.plan.held_out) if is_due and not self._was_evaluated() else 0
        console.announce(trainer, start.spec, self.run)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_whole:  # Lightning has only now restored the optimiser
            self._interrupt.install()
            self._is_whole = True
            self._save()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.ledger.check_budget()  # a judge may have swallowed the client's own refusal

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._is_whole = False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._log()
        self._is_whole = True
        # Stopping makes Lightning validate, on or off the interval.
        trainer.should_stop |= self.run.should_stop or self.run.step == trainer.max_steps
        if not trainer.enable_validation and self.run.step % lightning.evaluation_interval(trainer) == 0:
            self._save()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting, metrics = self.run.plan.fitting, self.run.reports.metrics
        console.show_evaluation(self.run)
        self._log()
        self._evaluated_step = self.run.step
        if self.run.best_step == self.run.step:
            weights = {name: weight.to("cpu", copy=True) for name, weight in pl_module.state_dict().items()}
            self._best, self._best_on_disk = {"step": self.run.step, "weights": weights}, None
        trainer.should_stop |= self.run.should_stop
        # Trainer.validate returns only what is meant for the loggers, so ours is closed before it gets that twice.
        pl_module.log_dict(metrics, logger=not fitting, batch_size=1)
        if fitting:
            lightning.require_known_monitors(trainer, self.run.latest, under="eval" if trainer.sanity_checking else "")
        else:
            self._recorder.close_dashboard()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.plan.fitting:
            self._save()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ledger.close()
        self._save()
        self._trainee.save_adapter(self.run.folder.adapter)
        for callback in self.callbacks:
            callback.on_run_end(self.run)
        console.summarize(self.run, self.ledger)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            exception.code = self._interrupt.exit_code
        at_once = isinstance(exception, KeyboardInterrupt)
        try:
            if self._is_open and self.run.plan.fitting:
                self._save_what_can_be(may_save=self._is_whole and not at_once)
            if not at_once:
                self._recorder.warn_of_retirements()  # a retired model fails like a misspelt one
        finally:
            with contextlib.suppress(OSError):  # it would hide the first error
                self.close(wait_for_calls=not at_once)

    # The rest.

    def _read_checkpoint(self, path: Path, weights_only: bool) -> dict[str, Any]:
        self._saved = self._saved or SavedRun.open(path, weights_only)
        return dict(self._saved.checkpoint)

    def _decide(self) -> Start:
        if self.start:
            return self.start
        saved, trainee, fitting = self._saved, self._trainee, lightning.is_fitting(self._trainer)
        if saved is None:
            start = Start(trainee.spec())
        else:
            fork = trainee.fork or (fitting and saved.is_best)
            if fork or saved.spec.forked_from:
                starting.inherit_held_out(saved, trainee.data, fitting)
            start = starting.decide_start(saved, trainee.spec(), self._trainer, fork)
            self._take_over(saved, start)
        self.run.step = start.step
        self.run.plan = starting.plan_of(start, trainee.data, self._trainer)
        for callback in self.callbacks:
            with charged_to(callback.ledger_account):
                callback.on_plan(self.run.plan)
        self.start = start
        return start

    def _take_over(self, saved: SavedRun, start: Start) -> None:
        if saved.folder and start.in_place:
            self._recorder.claim(saved.folder, saved.last_written)
            self._evaluated_step = saved.state["validated_step"]
        elif start.changes:
            log.info("This is a fork, in a new folder, since %s.", "; ".join(map(str, start.changes.values())))
        if start.keeps_evaluations and saved.state["best"]:
            self._best = saved.state["best"]
            self.run.best_step, _ = saved.best()
        states = starting.kept_states(saved, start, self.callbacks)
        for callback in self.callbacks:
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])

    def _open(self) -> Start:
        start = self._decide()
        if not self._is_open:
            config = self._launch.config_text if self._launch else None
            self._recorder.open(self._trainer, start, self.run.plan, self._saved, config)
            self.run.folder = self._recorder.folder
            self._is_open = True
            lightning.set_position(self._trainer, start.step)
            for callback in self._without_a_folder:
                callback.dirpath = str(self.run.folder.checkpoint.parent.resolve())
            if not start.in_place:
                self._copy_best_checkpoint()
        return start

    def _copy_best_checkpoint(self) -> None:
        """A fork whose best step lies before it can still go back there."""
        parent = self._saved and self._saved.folder
        if parent and self._best and self._best["step"] < self.run.step and parent.best_checkpoint.is_file():
            with contextlib.suppress(InputError):
                if SavedRun.open(parent.best_checkpoint).step == self._best["step"]:
                    with replacing(self.run.folder.best_checkpoint) as draft:
                        shutil.copyfile(parent.best_checkpoint, draft)

    def _was_evaluated(self) -> bool:
        return self._evaluated_step == self.run.step

    def _offer_to_monitors(self, metrics: Mapping[str, float]) -> None:
        """Lightning's own callbacks read what the module logs."""
        if self._trainer.training:
            self._trainer.lightning_module.log_dict(metrics, logger=False, on_step=True, on_epoch=False, batch_size=1)

    def _log(self) -> None:
        reports, self.run.reports = self.run.reports, Reports()
        self._recorder.write(self.run.step, reports)

    def _save(self) -> None:
        folder, content = self.run.folder, checkpoint.serialized(lightning.dump_checkpoint(self._trainer))
        checkpoint.write_durably(folder.checkpoint, content)
        # After last.ckpt, so that best/ is never of a step that is to be run again.
        if self._best and self._best["step"] != self._best_on_disk:
            if self._best["step"] == self.run.step:
                checkpoint.write_durably(folder.best_checkpoint, content)
            self._trainee.save_adapter(folder.best_adapter, self._best["weights"])
            self._best_on_disk = self._best["step"]

    def _save_what_can_be(self, may_save: bool) -> None:
        folder, news = self.run.folder, "The run could not be saved here, but its last checkpoint stands."
        if may_save:
            with contextlib.suppress(OSError, RuntimeError):  # a full disk, or a GPU that no longer answers
                self._save()
                news = f"Saved at step {self.run.step}."
                self._trainee.save_adapter(folder.adapter)
        if folder.checkpoint.exists():
            log.info("%s To resume:\n  %s", news, self.run.command_to_go_on(folder.checkpoint))
