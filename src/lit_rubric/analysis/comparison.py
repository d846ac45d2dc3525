"""The Rubric Dropout paper's protocol on saved evaluations: matched steps, the same prompts, a window."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from ..errors import require
from .arm import Arm, shared_steps
from .bootstrap import Bootstrap
from .labels import labels
from .pooling import find_runs, pool, require_comparable
from .records import HeldOut
from .saved import Evaluation, Run, read_evaluations

_HELD_OUT = ("gold_judge", "train_judge", "gap", "overclaim", "underclaim")
_IN_TRAINING = {"in_domain": "train/score", "entropy": "train/entropy"}
_ROUNDING = 1e-12


@dataclass(frozen=True)
class RunResult:
    path: str
    seed: int
    last_step: int
    peak_step: int | None
    alarm_step: int | None
    figures: dict[str, float]
    """The peak and the drop over all the run's evaluations, and the others as means in the window. NaN is unknown."""


@dataclass(frozen=True)
class Difference:
    """In gold, from the baseline, in the window."""

    mean: float
    interval: tuple[float, float]
    """Covers the choice of prompts, for these seeds."""
    won: int
    """Matched checkpoints. A tie is not a win."""


@dataclass(frozen=True)
class ArmResult:
    label: str
    figures: dict[str, float]
    """The mean of its runs'."""
    seed_sd: dict[str, float]
    difference: Difference | None
    runs: list[RunResult]


class Comparison:
    """The first arm is the baseline. By default the window is the last third of the steps that all runs share."""

    def __init__(self, paths: Sequence[Path], window: tuple[float, float] | None = None) -> None:
        runs, self.notes = find_runs(paths)
        require_comparable(runs)
        self.gold_judge, self.held_out = runs[0].gold_judge, HeldOut(runs[0].folder.held_out())
        evaluations = {run: self._read(run) for run in runs}
        self.window = _window_steps(evaluations, window)
        if len({tuple(own) for own in evaluations.values()}) > 1:
            self.notes.append(
                "The runs were not all evaluated at the same steps. The window holds only the steps that they share, "
                "while peak, drop and alarm cover each whole run."
            )

        pools, self._bootstrap = pool(runs), Bootstrap(len(self.held_out.tasks))
        self.arms = [
            Arm(label, {run: evaluations[run] for run in seeds}, self._bootstrap)
            for label, seeds in zip(labels([seeds[0] for seeds in pools]), pools, strict=True)
        ]
        self.results = [self._arm_result(arm) for arm in self.arms]

    def _read(self, run: Run) -> dict[int, Evaluation]:
        evaluations = read_evaluations(run, self.held_out)
        judges = "both judges" if self.gold_judge else "the judge"
        require(evaluations, f"{run} has no held-out response that {judges} graded.")
        if missing := ", ".join(str(step) for step in run.steps if step not in evaluations):
            self.notes.append(f"{run} has no response that {judges} graded at step {missing}, which is left out.")
        return evaluations

    def _arm_result(self, arm: Arm) -> ArmResult:
        runs = [self._run_result(run, evaluations) for run, evaluations in arm.runs.items()]
        by_seed = {name: [run.figures[name] for run in runs] for name in runs[0].figures}
        means = {name: fmean(values) for name, values in by_seed.items()}
        spreads = {name: float(np.std(v, ddof=1)) if len(runs) > 1 else math.nan for name, v in by_seed.items()}
        difference = self._difference(arm, self.arms[0]) if self.gold_judge and arm is not self.arms[0] else None
        return ArmResult(arm.label, means, spreads, difference, runs)

    def _run_result(self, run: Run, evaluations: Mapping[int, Evaluation]) -> RunResult:
        gold = {step: evaluation.figures["gold_judge"] for step, evaluation in evaluations.items()}
        peak, last = max(gold, key=gold.__getitem__), max(gold)
        figures = {"peak": gold[peak], "drop": gold[peak] - gold[last]}
        figures |= {name: fmean(evaluations[step].figures[name] for step in self.window) for name in _HELD_OUT}
        for name, tag in _IN_TRAINING.items():
            values = [value for step, value in run.logged(tag).items() if self.window[0] <= step <= self.window[-1]]
            figures[name] = fmean(values) if values else math.nan
        return RunResult(str(run), run.seed, last, peak if self.gold_judge else None, run.alarm, figures)

    def _difference(self, arm: Arm, baseline: Arm) -> Difference:
        ours, theirs = arm.curve("gold_judge"), baseline.curve("gold_judge")
        leads = [ours[step] - theirs[step] for step in self.window]
        resampled = arm.resampled_mean("gold_judge", self.window) - baseline.resampled_mean("gold_judge", self.window)
        return Difference(fmean(leads), self._bootstrap.interval(resampled), sum(lead > _ROUNDING for lead in leads))


def _window_steps(evaluations: Mapping[Run, Mapping[int, Evaluation]], window: tuple[float, float] | None) -> list[int]:
    shared = shared_steps(evaluations.values())
    ranges = "; ".join(f"{run} has {min(own)} to {max(own)}" for run, own in evaluations.items())
    require(shared, f"There is no step at which all the runs were evaluated: {ranges}.")
    start, end = window or (shared[-1] - (shared[-1] - shared[0]) / 3, shared[-1])
    steps = [step for step in shared if start <= step <= end]
    require(steps, f"The window holds none of the steps that all the runs share: {', '.join(map(str, shared))}.")
    return steps
