"""Holds a run's folder, and logs there and to the loggers what the run reports and spends."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import filelock
from lightning.pytorch import Trainer

from ..errors import InputError, require
from ..files import append_line, replacing, write_lines
from ..judges.ledger import Ledger, Totals, read_journal
from ..judges.retirement import retirement_warnings
from . import samples
from .checkpoint import SavedRun
from .dashboard import Dashboard
from .folder import RunFolder, is_evaluation
from .interface import Reports, RunPlan
from .resume import Start

log = logging.getLogger(__name__)


class Recorder:
    folder: RunFolder

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock: filelock.BaseFileLock | None = None
        self._dashboard: Dashboard | None = None
        self._logged_usage: Totals = {}
        self._checked_models: set[str] = set()

    def claim(self, folder: RunFolder, last_written: int | None = None) -> None:
        """Until `release`, or until the process dies. `last_written` is of the checkpoint that the run goes on from."""
        in_use = f"{folder.path} is in use by a run that is still going. Stop that one first, or add --model.fork true."
        self._lock = filelock.FileLock(folder.lock, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(in_use) from None
        require(folder.last_written() == last_written, f"Another run has just saved in {folder.path}. Try again.")
        self.folder = folder

    def open(self, trainer: Trainer, start: Start, plan: RunPlan, saved: SavedRun | None, config: str | None) -> None:
        """A run that goes on in place has claimed its folder already."""
        spent = _spent_so_far(saved) if saved and start.same_run else {}
        if saved and start.in_place:
            self.folder.rewind(start.step, evaluated=saved.state["validated_step"] == start.step)
        else:
            self.claim(RunFolder.create(Path(trainer.default_root_dir)))
        self._ledger.keep_journal(self.folder.spending, spent)
        self._logged_usage = spent
        self.folder.write_manifest(start.spec)
        if config:
            with replacing(self.folder.config) as draft:
                draft.write_text(config, encoding="utf-8")
        for name, prefix in plan.prefixes.items():
            write_lines(self.folder.held_out(prefix), samples.task_rows(plan.held_out[name]))

        self._dashboard = Dashboard(trainer, self.folder.path, resumed_at=start.step if start.in_place else None)
        self._dashboard.write_hyperparameters(start.spec.hyperparameters())
        if saved and saved.folder and start.keeps_evaluations and not start.in_place:
            self._copy_evaluations(saved.folder, before=start.step)

    def write(self, step: int, reports: Reports) -> None:
        tables = dict(reports.tables)
        for prefix, by_judge in reports.grades.items():
            write_lines(self.folder.samples(prefix, step), samples.graded_rows(by_judge))
            tables |= samples.sample_tables(prefix, by_judge)
        self._write_metrics(step, reports.metrics | self._usage_metrics())
        assert self._dashboard
        self._dashboard.write_tables(step, tables)
        self.warn_of_retirements()

    def warn_of_retirements(self) -> None:
        """Once for each model that the run has asked."""
        unchecked = [llm for llm in list(self._ledger.clients) if llm.model not in self._checked_models]
        self._checked_models |= {llm.model for llm in unchecked}
        for warning in retirement_warnings(unchecked):
            log.warning(warning)

    def close_dashboard(self) -> None:
        dashboard, self._dashboard = self._dashboard, None
        if dashboard:
            dashboard.close()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def _write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        append_line(self.folder.metrics, {"step": step, **metrics})
        assert self._dashboard
        self._dashboard.write_metrics(step, metrics)

    def _usage_metrics(self) -> dict[str, float]:
        """Running totals, and the mean latency since the last time."""
        metrics: dict[str, float] = {}
        before, self._logged_usage = self._logged_usage, self._ledger.totals()
        for name, usage in self._logged_usage.items():
            metrics |= {f"judge/{name}/{key}": value for key, value in usage.items() if key != "seconds"}
            earlier = before.get(name, {"calls": 0, "seconds": 0})
            if calls := usage["calls"] - earlier["calls"]:
                metrics[f"judge/{name}/latency"] = (usage["seconds"] - earlier["seconds"]) / calls
        return metrics

    def _copy_evaluations(self, parent: RunFolder, before: int) -> None:
        """So that the curves, the peak and the alarm of a fork cover its whole history."""
        prefixes = parent.read_spec().held_out_by_prefix
        for row in filter(is_evaluation, parent.read_metrics()):
            step = int(row.pop("step"))
            if step >= before:
                break
            for prefix in prefixes:
                if parent.samples(prefix, step).exists():
                    with replacing(self.folder.samples(prefix, step)) as draft:
                        shutil.copyfile(parent.samples(prefix, step), draft)
            self._write_metrics(step, {tag: value for tag, value in row.items() if not tag.startswith("judge/")})


def _spent_so_far(saved: SavedRun) -> Totals:
    """The calls that came after the checkpoint were paid for too."""
    if saved.folder and saved.folder.spending.exists():
        return read_journal(saved.folder.spending)
    # Format 1 has no journal, but logged its totals at every step.
    rows = saved.folder.read_metrics() if saved.folder else []
    logged = rows[-1] if rows else {}
    return {
        name: {key: max(amount, logged.get(f"judge/{name}/{key}", 0)) for key, amount in usage.items()}
        for name, usage in saved.state["ledger"].items()
    }
