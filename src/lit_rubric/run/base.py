"""Everything that GRPOModule does besides GRPO: its folder, its reports, and what its checkpoints must match."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from ..errors import require
from ..types import Group
from . import trainer as loops
from .dashboard import Dashboard
from .folder import RunFolder, write_lines
from .ledger import Ledger
from .resume import CHECKPOINT_FORMAT, changed_settings, continues_in_place, lineage, own_state, require_same
from .samples import Table, graded_rows, sample_tables

log = logging.getLogger(__name__)

_THE_POLICY = ["model.policy.name", "adapter"]
_THE_EVALUATION = {"temperature", "max_new_tokens", "thinking", "val_samples", "dtype"}


class RunModule(LightningModule):
    folder: RunFolder
    """Set once the checkpoint, if any, is read: from `on_fit_start` or `on_validation_start` on."""

    def __init__(self, budget: float | None, fork: bool) -> None:
        super().__init__()
        self.ledger, self.fork = Ledger(budget), fork
        self.forked_from: str | None = None
        self.config_text: str | None = None
        """The command line's resolved config, to keep in the run's folder."""
        self.notes: dict[str, str] = {}
        """What a callback adds to the run's identity in its `setup`, such as the gold judge."""
        self.latest: dict[str, float] = {}
        """The newest value of every figure."""
        self._figures: dict[str, float] = {}
        self._tables: dict[str, Table] = {}
        self._dashboard: Dashboard | None = None
        self._validated_step: int | None = None
        self._forking = False
        self._homeless: list[ModelCheckpoint] = []

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree with to be resumed."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """What else decides the run's results."""
        raise NotImplementedError

    def save_adapter(self, folder: Path, weights: Mapping[str, Any] | None = None) -> None:
        raise NotImplementedError

    @property
    def run_dir(self) -> Path:
        return self.folder.path

    @property
    def fitting(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING

    def report(self, figures: Mapping[str, float]) -> None:
        """Logs figures with the updates done as x, at step 0 too. A tag's last value in a step counts."""
        known = {tag: float(value) for tag, value in figures.items() if math.isfinite(value)}
        self._figures |= known
        self.latest |= known
        if self.trainer.training:
            self.log_dict(known, logger=False, on_step=True, on_epoch=False, batch_size=1)

    def report_table(self, tag: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Shows a table in TensorBoard's text tab, as literal text."""
        self._tables[tag] = header, rows

    def report_evaluation(self, **views: Sequence[Group]) -> None:
        """Saves the held-out responses with each judge's verdicts, and shows a few."""
        write_lines(self.folder.samples("eval", self.global_step), graded_rows(views))
        self._tables |= {f"samples/{number}": table for number, table in enumerate(sample_tables(views), 1)}

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.report({f"time/{phase}": time.perf_counter() - start})

    def prepare_trainer(self) -> None:
        loops.prepare(self.trainer)
        self._validated_step, self._forking, self.notes, self.latest = None, False, {}, {}
        checkpoints = (c for c in loops.callbacks_of(self.trainer) if isinstance(c, ModelCheckpoint))
        self._homeless = [checkpoint for checkpoint in checkpoints if checkpoint.dirpath is None]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["lit_rubric"] = {
            "format": CHECKPOINT_FORMAT,
            "identity": self.identity(),
            "settings": self.settings(),
            "validated_step": self._validated_step,
            "ledger": self.ledger.state_dict(),
        }

    def require_match(self, checkpoint: Mapping[str, Any], path: Path) -> dict[str, str]:
        """Refuses a checkpoint that this run cannot go on from, and gives the settings that a fit would change."""
        state = own_state(checkpoint, path)
        saved, identity = state["identity"], self.identity()
        binding = ["adapter"] if self.fork else saved | identity if self.fitting else _THE_POLICY
        require_same(saved, identity, binding, path)
        if not self.fitting:
            return {}
        step, changes = checkpoint["global_step"], changed_settings(state["settings"], self.settings())
        least = step + 1 if self.fork or changes else step  # a run that was stopped may owe only its last evaluation
        require(self.trainer.max_steps >= least, f"{path} is at step {step}: raise trainer.max_steps to go on.")
        return changes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        path = Path(self.trainer.ckpt_path or "")
        changes = self.require_match(checkpoint, path)
        state, step = checkpoint["lit_rubric"], checkpoint["global_step"]
        if changes and not self.fork:
            log.info("This is a fork, in a new folder, since %s.", "; ".join(changes.values()))
        self._forking = self.fork or bool(changes)
        self.forked_from = lineage(state, step) if self._forking else state["settings"]["forked_from"]
        checkpoint.pop("loops", None)
        loops.set_position(self.trainer, step)
        if self.fitting and not self.fork:
            self.ledger.load_state_dict(state["ledger"])
        if not self.fitting:
            checkpoint.pop("callbacks", None)
        elif self.fork or changes.keys() & _THE_EVALUATION:  # what the observers saw no longer compares
            unchanged = dict(state["identity"]["defenses"].items() & self.identity()["defenses"].items())
            checkpoint["callbacks"] = {key: saved for key, saved in checkpoint["callbacks"].items() if key in unchanged}
        elif not changes:
            self._validated_step = state["validated_step"]
            self._open(continues_in_place(path, step), step)

    def on_fit_start(self) -> None:
        self._open()
        if not self.trainer.ckpt_path:
            loops.set_position(self.trainer, 0)
        # Lightning's sanity check serves as the evaluation before the first update, or the one that a crash cut short.
        due = self._forking or loops.on_interval(self.trainer) or self.global_step == self.trainer.max_steps
        self.trainer.num_sanity_val_steps = int(due and self._validated_step != self.global_step)

    def on_validation_start(self) -> None:
        self._open()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._flush()
        if self.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True  # which makes Lightning validate, on or off the interval

    def on_validation_epoch_end(self) -> None:
        # Trainer.validate returns only what is meant for the loggers, so ours is closed before it gets that twice.
        self.log_dict(self._figures, logger=not self.fitting, batch_size=1)
        self._flush()
        self._validated_step = self.global_step
        if not self.fitting:
            self.close_run()

    def close_run(self) -> None:
        if self._dashboard:
            self._dashboard.close()
        self._dashboard, self._figures, self._tables = None, {}, {}

    def teardown(self, stage: str) -> None:
        self.close_run()

    def _open(self, resumed: RunFolder | None = None, step: int = 0) -> None:
        if self._dashboard:
            return
        self.folder = resumed or RunFolder.create(Path(self.trainer.default_root_dir))
        if resumed:
            resumed.rewind(step)
        self.folder.write_manifest({"identity": self.identity(), "settings": self.settings()})
        if self.config_text:
            self.folder.config.write_text(self.config_text, encoding="utf-8")
        self._dashboard = Dashboard(self.trainer, self.folder, step if resumed else None)
        for callback in self._homeless:
            callback.dirpath = str(self.folder.checkpoint.parent.resolve())

    def _flush(self) -> None:
        assert self._dashboard
        self._dashboard.write(self.global_step, self._figures | self.ledger.figures(), self._tables)
        self._figures, self._tables = {}, {}
