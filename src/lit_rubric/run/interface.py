"""What a callback is told about a run, and all that it may do to one."""

import contextlib
import math
import shlex
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning.pytorch import Callback

from ..judges.base import Judge
from ..types import Batch, Group, StepOutput, Task
from .folder import RunFolder
from .spec import eval_prefixes


@dataclass(frozen=True)
class RunPlan:
    """What a run is about to do."""

    train_tasks: Sequence[Task]
    held_out: Mapping[str, Sequence[Task]]
    """The sets that will be evaluated, by name, the primary one first."""
    batch: Callable[[int], Batch]
    """The batch that is graded after that many steps."""
    steps: range
    """Those that are still to come."""
    evaluations: int
    """In the whole run, after the one at step 0."""
    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    fitting: bool = True
    """False in `validate`."""
    resumed: bool = False
    """It goes on with the data, judges and defenses that it began with."""
    new_judge: bool = False
    """It is a fork, and its earlier evaluations were by another training judge."""

    @property
    def prefixes(self) -> dict[str, str]:
        """Each held-out set's `Evaluation.prefix`."""
        return eval_prefixes(self.held_out)


@dataclass(frozen=True)
class Evaluation:
    """The responses to one held-out set, as the training judge graded them."""

    name: str
    prefix: str
    """What its metrics' tags start with: `eval` for the primary set, and `eval_NAME` for the others."""
    groups: tuple[Group, ...]

    @property
    def is_primary(self) -> bool:
        return self.prefix == "eval"


@dataclass(frozen=True)
class ExpectedCalls:
    """What a callback will ask of its API models. `check` makes the one call, and scales its cost up."""

    count: int
    """The most in the rest of the run."""
    make_one: Callable[[str], Awaitable[object]]
    """A typical call about the given response. It gives None if the reply was of no use."""
    response_tokens: int
    """The most of the policy's tokens that one call holds."""


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass
class Reports:
    """What has been reported since the run last logged."""

    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, TextTable] = field(default_factory=dict)
    grades: dict[str, dict[str, Sequence[Group]]] = field(default_factory=dict)
    """By the held-out set's prefix, and then by judge."""


class Run:
    """The run, as a callback sees it. `module.run` is the same object."""

    plan: RunPlan
    folder: RunFolder
    """Files of your own go in `folder.path`. Both of these are set before the first step or evaluation."""

    def __init__(self, on_report: Callable[[Mapping[str, float]], None] | None = None) -> None:
        self.step = 0
        """The batches that have been graded and trained on. It is the x axis."""
        self.latest: dict[str, float] = {}
        """The newest value of every metric."""
        self.best_step: int | None = None
        self.should_stop = False
        self.reports = Reports()
        self._on_report = on_report

    def report(self, metrics: Mapping[str, float]) -> None:
        """Logs to every logger. A tag's last value in a step counts, and NaN is left out."""
        known = {tag: float(value) for tag, value in metrics.items() if math.isfinite(value)}
        self.reports.metrics |= known
        self.latest |= known
        if self._on_report:
            self._on_report(known)

    def report_table(self, tag: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Logs a table to every logger, as literal text."""
        self.reports.tables[tag] = TextTable(header, rows)

    def report_grades(self, evaluation: Evaluation, judge: str, groups: Sequence[Group]) -> None:
        """Saves a judge's verdicts beside the held-out responses, as JUDGE_score and JUDGE_verdicts."""
        self.reports.grades.setdefault(evaluation.prefix, {})[judge] = groups

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Reports the seconds under time/PHASE. They add up within a step."""
        tag, start = f"time/{phase}", time.perf_counter()
        yield
        self.report({tag: self.reports.metrics.get(tag, 0.0) + time.perf_counter() - start})

    def keep_as_best(self) -> None:
        """In `on_evaluation`: makes this step the one in best/."""
        self.best_step = self.step

    def stop(self) -> None:
        """Ends the run after this step, evaluated and saved."""
        self.should_stop = True

    def command_to_go_on(self, source: Path) -> str:
        """From a checkpoint or best/, in the form in which the run was started."""
        if self.folder.config.exists():
            return f"lit-rubric fit --ckpt_path {shlex.quote(str(source))}"
        return f"trainer.fit(module, data, ckpt_path={str(source)!r})"


class RunCallback(Callback):
    """A Lightning callback with typed hooks for GRPO. Override any of them; Lightning's own hooks work too.

    Each fit starts from the `state_dict` that the callback had before its first, or from the checkpoint's.
    """

    def on_plan(self, plan: RunPlan) -> None:
        """Before the first step, in `check` too, with any saved state loaded. Raise `InputError` to refuse the run."""

    def on_step_end(self, run: Run, step: StepOutput) -> None:
        """After each update. This is the place to change state."""

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """For each held-out set. A resumed run or a fork may evaluate its first step a second time."""

    def on_run_end(self, run: Run) -> None:
        """After a fit that ran to its end, or that a callback stopped."""

    def gold_judges(self) -> Mapping[str, Judge]:
        """The judges that it grades held-out responses with, by name, for `check`, `compare` and resuming."""
        return {}

    def expected_calls(self, plan: RunPlan) -> ExpectedCalls | None:
        """For `check`'s estimate, beside those of its gold judges. Calls are metered whether or not it says."""
        return None

    @property
    def ledger_account(self) -> str:
        """Its API calls show under judge/ACCOUNT/."""
        return type(self).__name__.removesuffix("Callback").lower()
