"""Which runs are seeds of one set-up."""

from collections.abc import Sequence

from ..run.spec import DECIDE_SCORES
from .logged import LoggedRun

# A further held-out set or a second opinion changes nothing that was trained.
BESIDE_THE_SET_UP = {"seed", "data.val", "gold_judge"}


def pool(runs: Sequence[LoggedRun]) -> list[list[LoggedRun]]:
    """Runs that differ by seed alone, in the order given. A repeated seed is no new sample, so it stays apart."""
    arms: list[list[LoggedRun]] = []
    for run in runs:
        if arm := next((arm for arm in arms if all(_pools_with(run, other) for other in arm)), None):
            arm.append(run)
        else:
            arms.append([run])
    return arms


def same_set_up(first: LoggedRun, second: LoggedRun) -> bool:
    changed = first.spec.changes(second.spec).keys() - BESIDE_THE_SET_UP
    if not first.trained:
        changed &= set(DECIDE_SCORES)
    return not changed and _origin(first) == _origin(second)


def _origin(run: LoggedRun) -> tuple[object, ...]:
    scored_at = None if run.trained else run.steps[-1:]
    return run.spec.forked_from, run.spec.forked_at, scored_at


def _pools_with(run: LoggedRun, other: LoggedRun) -> bool:
    return run.name == other.name and run.spec.seed != other.spec.seed and same_set_up(run, other)
