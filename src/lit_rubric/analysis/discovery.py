"""Which runs the user means."""

import filecmp
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import require
from ..run.folder import RunFolder
from .logged import LoggedRun
from .pooling import BESIDE_THE_SET_UP, same_set_up


class NamedPath(NamedTuple):
    name: str | None
    path: Path


def find_runs(paths: Sequence[Path | NamedPath]) -> tuple[list[LoggedRun], list[str]]:
    """Each path is a run, or holds version_* runs. Also gives a note for each of those that is left out."""
    runs: dict[Path, LoggedRun] = {}
    left_out: dict[Path, str] = {}
    for given in paths:
        name, path = given if isinstance(given, NamedPath) else (None, given)
        require(path.is_dir(), f"There is no folder at {path}.")
        if RunFolder(path).manifest.is_file():
            found = [LoggedRun(RunFolder(path), name)]
        else:
            versions = [LoggedRun(folder, name) for folder in _versions(path)]
            require(versions, f"{path} is not a run's folder, and holds no version_* runs.")
            reasons = {run: reason for run in versions if (reason := _why_not(run, versions))}
            left_out |= {run.folder.path.resolve(): f"{run} is left out: {why}." for run, why in reasons.items()}
            found = [run for run in versions if run not in reasons]
        require(any(run.steps for run in found), f"{path} has no saved evaluation: see data.val and data.val_size.")
        for run in found:
            first_mention = runs.setdefault(run.folder.path.resolve(), run)
            first_mention.name = first_mention.name or name
    return list(runs.values()), [note for place, note in left_out.items() if place not in runs]


def _versions(root: Path) -> Iterator[RunFolder]:
    in_numeric_order = sorted(root.glob("version_*"), key=lambda path: (len(path.name), path.name))
    return (RunFolder(path) for path in in_numeric_order if RunFolder(path).manifest.is_file())


def _why_not(run: LoggedRun, versions: Sequence[LoggedRun]) -> str | None:
    """Crashes and second tries leave folders beside the runs that count."""
    if not run.steps:
        return "it has no saved evaluation"
    evaluated = [other for other in versions if other.steps]
    if _never_got_going(run) and not all(map(_never_got_going, evaluated)):
        return "it made no update"
    tries = [other for other in evaluated if _repeats(other, run)]
    best = max(reversed(tries), key=lambda other: (not _never_got_going(other), other.steps[-1]))
    return None if best is run else f"{best.folder.path.name} has the same settings and seed, and got at least as far"


def _never_got_going(run: LoggedRun) -> bool:
    """A fit saves a checkpoint before its first update, and `validate` saves none."""
    return not run.trained and run.folder.checkpoint.exists()


def _repeats(run: LoggedRun, other: LoggedRun) -> bool:
    if not same_set_up(run, other) or run.spec.changes(other.spec).keys() & BESIDE_THE_SET_UP:
        return False
    is_the_base = not run.spec.policy["adapter"] and run.spec.forked_at is None
    if run.trained or is_the_base:
        return True
    # An adapter's path, or a checkpoint's set-up and step, may stand for other weights the next time.
    ours, theirs = (one.folder.samples("eval", one.steps[-1]) for one in (run, other))
    return filecmp.cmp(ours, theirs, shallow=False)
