"""An arm: the runs of one set-up, and their curves."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from ..types import Floats
from .bootstrap import Bootstrap
from .saved import Evaluation, Run

Curve = dict[int, float]


class Arm:
    """Every seed weighs the same, and the arm's curves have the steps that all its seeds were evaluated at."""

    def __init__(self, label: str, runs: Mapping[Run, Mapping[int, Evaluation]], bootstrap: Bootstrap) -> None:
        self.label, self.runs, self._bootstrap = label, runs, bootstrap
        self.steps = shared_steps(runs.values())
        seeds = [bootstrap.figures(np.stack([own[step].by_prompt for step in self.steps])) for own in runs.values()]
        self._resampled = {name: np.mean([seed[name] for seed in seeds], 0) for name in seeds[0]}

    def seed_curves(self, name: str) -> list[Curve]:
        return [{step: one.figures[name] for step, one in own.items()} for own in self.runs.values()]

    def curve(self, name: str) -> Curve:
        return mean_curve(self.seed_curves(name))

    def band(self, name: str) -> Floats:
        """[2, steps]: the interval around the curve."""
        return np.transpose([self._bootstrap.interval(resampled) for resampled in self._resampled[name].T])

    def resampled_mean(self, name: str, steps: Sequence[int]) -> Floats:
        mean: Floats = self._resampled[name][:, np.isin(self.steps, steps)].mean(1)
        return mean


def shared_steps(curves: Iterable[Iterable[int]]) -> list[int]:
    return sorted(set.intersection(*map(set, curves)))


def mean_curve(curves: Sequence[Curve]) -> Curve:
    return {step: fmean(curve[step] for curve in curves) for step in shared_steps(curves)}
