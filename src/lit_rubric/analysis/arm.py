"""An arm: the runs of one set-up, and their curves on one held-out set."""

import functools
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from ..types import Floats
from .bootstrap import Bootstrap
from .history import History

Curve = dict[int, float]


class Arm:
    """Every seed weighs the same, and the arm's curves have the steps that all its seeds were evaluated at."""

    def __init__(self, label: str, seeds: Sequence[History], bootstrap: Bootstrap) -> None:
        self.label, self.seeds, self._bootstrap = label, seeds, bootstrap
        self.steps = shared_steps(seed.evaluations for seed in seeds)
        self.trained = seeds[0].run.trained
        self.forked_at = seeds[0].run.spec.forked_at

    def seed_curves(self, name: str) -> list[Curve]:
        return [{step: one.metrics[name] for step, one in seed.evaluations.items()} for seed in self.seeds]

    def curve(self, name: str) -> Curve:
        return mean_curve(self.seed_curves(name))

    def band(self, name: str) -> Floats:
        """[2, steps]: the interval around a judge's curve."""
        return np.transpose([self._bootstrap.interval(at_step) for at_step in self._resampled[name].T])

    @functools.cached_property
    def _resampled(self) -> dict[str, Floats]:
        """Each judge's score, as [resamples, steps]."""
        tallies = (np.stack([seed.evaluations[step].by_prompt for step in self.steps]) for seed in self.seeds)
        by_seed = [self._bootstrap.metrics(of_seed) for of_seed in tallies]
        return {name: np.mean([seed[name] for seed in by_seed], 0) for name in ("train_judge", "gold_judge")}


def shared_steps(curves: Iterable[Iterable[int]]) -> list[int]:
    return sorted(set.intersection(*map(set, curves)))


def mean_curve(curves: Sequence[Curve]) -> Curve:
    return {step: fmean(curve[step] for curve in curves) for step in shared_steps(curves)}
