"""The window: which of each run's evaluations are averaged, and set against the other runs'."""

from collections.abc import Iterator, Sequence

from ..errors import InputError, require
from .alarm import LEAST_COVERAGE
from .arm import shared_steps
from .history import History, Tallied

Bounds = tuple[float, float]
"""The first step and the last."""


class Window:
    """By default, the last third of the steps that the trained runs share since the last fork among them.

    A run that has no part in the choice is level: its last evaluation stands at every step. Scored models are, and
    so is a run that ended before a fork could be compared with it.
    """

    def __init__(self, histories: Sequence[History], bounds: Bounds | None) -> None:
        self._trained = [history for history in histories if history.run.trained]
        coverages = (one.coverage for history in histories for one in history.evaluations.values())
        self._enough = LEAST_COVERAGE * max(coverages)
        self._matched, in_bounds = _match(self._trained, bounds) if self._trained else ([], [])
        self._left_out = self._thin_ones(in_bounds)
        thin_steps = {evaluation.step for _, evaluation in self._left_out}
        self.steps = [step for step in in_bounds if step not in thin_steps]
        """Empty if only scored models are compared."""
        if not self.steps:
            self.steps, self._left_out = in_bounds, []

    def is_level(self, history: History) -> bool:
        return history not in self._matched

    def is_thin(self, evaluation: Tallied) -> bool:
        """So much less was graded than at another evaluation that its score may be luck."""
        return evaluation.coverage < self._enough

    def evaluations(self, history: History) -> list[Tallied]:
        """As many for every run."""
        if self.is_level(history):
            return [history.last] * max(1, len(self.steps))
        return [history.evaluations[step] for step in self.steps]

    def notes(self) -> Iterator[str]:
        if len({tuple(history.evaluations) for history in self._matched}) > 1:
            yield (
                "The runs were not all evaluated at the same steps. The window holds only the steps that they share, "
                "while peak, drop and alarm cover each whole run."
            )
        if any(history.run.spec.forked_at is not None for history in self._matched[1:]):
            first_end, last_end = self._matched[0].last.step, self._matched[-1].last.step
            if first_end < last_end:
                yield f"To set the later steps against how {self._matched[0].run} ended, add --window {first_end + 1}:"
        for history in filter(self.is_level, self._trained):
            yield f"{history.run} ends at step {history.last.step}, and that evaluation stands for it in the window."
        for history, thin in self._left_out:
            graded = f"only {thin.coverage:.0%} of the responses of {history.run} were graded there"
            yield f"Step {thin.step} is left out of the window: {graded}."

    def _thin_ones(self, steps: Sequence[int]) -> list[tuple[History, Tallied]]:
        found = []
        for history in self._matched:
            thin = [one for step in steps if self.is_thin(one := history.evaluations[step])]
            if len(thin) < len(steps):  # a run that is thin throughout gets no verdict, and costs the others no step
                found += [(history, one) for one in thin]
        return found


def _match(trained: Sequence[History], bounds: Bounds | None) -> tuple[list[History], list[int]]:
    """The runs that are compared step by step, in the order in which they end, and those steps."""
    forks = [history.run.spec.forked_at for history in trained if history.run.spec.forked_at is not None]
    by_end = sorted(trained, key=lambda history: history.last.step)
    # A fork may begin where its parent ended. Then the runs that end first are let go, until the rest share a step.
    for ended in range(len(by_end) if forks else 1):
        matched = by_end[ended:]
        shared = shared_steps(history.evaluations for history in matched)
        steps = _within(shared, bounds) if bounds else _last_third(shared, max(forks, default=None))
        if steps and all(history.last.step <= steps[-1] for history in by_end[:ended]):
            return matched, steps

    shared = shared_steps(history.evaluations for history in trained)
    ranges = "; ".join(f"{one.run} has {min(one.evaluations)} to {one.last.step}" for one in trained)
    require(shared, f"There is no step at which all the runs were evaluated: {ranges}.")
    if bounds:
        raise InputError(f"The window holds none of the steps that all the runs share: {', '.join(map(str, shared))}.")
    return by_end, shared[-1:]  # a fork that has not been evaluated since it left


def _within(steps: Sequence[int], bounds: Bounds) -> list[int]:
    first, last = bounds
    return [step for step in steps if first <= step <= last]


def _last_third(steps: Sequence[int], forked_at: int | None) -> list[int]:
    # Up to its own step a fork has its parent's weights, so the two cannot differ there.
    later = [step for step in steps if forked_at is None or step > forked_at]
    if not later:
        return []
    first, last = max(steps[0], forked_at or 0), later[-1]
    return _within(later, (last - (last - first) / 3, last))
