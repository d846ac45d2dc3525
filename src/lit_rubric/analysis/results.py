"""The numbers of a comparison on one held-out set: each run's, each arm's, and its difference from the baseline."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from ..types import Floats
from . import alarm
from .arm import Arm
from .bootstrap import Bootstrap
from .history import History, Tallied
from .window import Window

_IN_TRAINING = {"in_domain": "train/score", "entropy": "train/entropy"}
_ROUNDING = 1e-12


@dataclass(frozen=True)
class RunResult:
    path: str
    seed: int
    forked_at: int | None
    last_step: int
    peak_step: int | None
    alarm_step: int | None
    metrics: dict[str, float]
    """The peak and the drop over all the run's evaluations, and the others as means in the window. NaN is unknown."""


@dataclass(frozen=True)
class Difference:
    """In gold, from the baseline, in the window, on the prompts that gold graded in both."""

    mean: float
    interval: tuple[float, float]
    """Covers the choice of prompts, for these seeds."""
    won: int
    """A tie is not a win."""
    checkpoints: int
    """Those at which neither arm's evaluation is thin."""


@dataclass(frozen=True)
class ArmResult:
    label: str
    trained: bool
    metrics: dict[str, float]
    """The mean of its runs'."""
    seed_sd: dict[str, float]
    difference: Difference | None
    runs: list[RunResult]


def arm_result(arm: Arm, baseline: Arm, window: Window, bootstrap: Bootstrap) -> ArmResult:
    runs = [_run_result(seed, window) for seed in arm.seeds]
    by_seed = {name: _known(run.metrics[name] for run in runs) for name in runs[0].metrics}
    means = {name: _mean(values) for name, values in by_seed.items()}
    spreads = {name: stdev(values) if len(values) > 1 else math.nan for name, values in by_seed.items()}
    difference = None if arm is baseline else _difference(arm, baseline, window, bootstrap)
    return ArmResult(arm.label, arm.trained, means, spreads, difference, runs)


def _run_result(history: History, window: Window) -> RunResult:
    run, in_window = history.run, window.evaluations(history)
    metrics = {"peak": math.nan, "drop": math.nan}
    peak = _peak(history) if run.trained and run.gold_judge else None
    if peak:
        metrics = {"peak": peak.metrics["gold_judge"], "drop": _drop(history, peak, window)}

    counted = [one for one in in_window if not window.is_thin(one)] or in_window
    metrics |= {name: _mean(one.metrics[name] for one in counted) for name in history.last.metrics}
    first, last = in_window[0].step, in_window[-1].step
    for name, tag in _IN_TRAINING.items():
        metrics[name] = _mean(value for step, value in run.logged(tag).items() if first <= step <= last)
    peak_step = peak.step if peak else None
    return RunResult(
        str(run), run.spec.seed, run.spec.forked_at, history.last.step, peak_step, history.alarm_step, metrics
    )


def _peak(history: History) -> Tallied:
    """By the rule that chose the run's best/."""
    evaluations = list(history.evaluations.values())
    return evaluations[alarm.peak(np.stack([one.gold for one in evaluations]))]


def _drop(history: History, peak: Tallied, window: Window) -> float:
    """To the last evaluation. If that is thin, its luck must not hide the fall to the last one that is not."""
    whole = [one for one in history.evaluations.values() if one.step >= peak.step and not window.is_thin(one)]
    drops = (_mean(peak.gold - end.gold) for end in (history.last, *whole[-1:]))
    return max(_known(drops), default=math.nan)


def _difference(arm: Arm, baseline: Arm, window: Window, bootstrap: Bootstrap) -> Difference | None:
    leads = _gold(arm, window) - _gold(baseline, window)  # [checkpoints, prompts]
    if all(map(window.is_level, [*arm.seeds, *baseline.seeds])):
        leads = leads[:1]
    leads = leads[np.isfinite(leads).any(1)]
    if not len(leads):
        return None
    by_checkpoint = np.nanmean(leads, 1)
    interval = bootstrap.interval(bootstrap.means(leads).mean(1))
    won = int(np.count_nonzero(by_checkpoint > _ROUNDING))
    return Difference(float(by_checkpoint.mean()), interval, won, len(leads))


def _gold(arm: Arm, window: Window) -> Floats:
    """[checkpoints, prompts]: the mean of the seeds. NaN is ungraded, and fills a checkpoint where a seed is thin."""
    evaluations = [window.evaluations(seed) for seed in arm.seeds]
    scores = np.array([[one.gold for one in seed] for seed in evaluations])
    thin = np.any([[window.is_thin(one) for one in seed] for seed in evaluations], 0)
    scores[:, thin] = np.nan
    with np.errstate(invalid="ignore"):
        means: Floats = np.nansum(scores, 0) / np.isfinite(scores).sum(0)
    return means


def _known(values: Iterable[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]


def _mean(values: Iterable[float]) -> float:
    return fmean(_known(values) or [math.nan])
