"""Which runs the user means, whether they can be compared, and which are seeds of one set-up."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import require
from ..run.folder import RunFolder
from .saved import Run


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Each path is a run, or holds version_* runs. Also gives a note for each of those that is left out."""
    runs: dict[Path, Run] = {}
    notes = []
    for path in paths:
        require(path.is_dir(), f"There is no folder at {path}.")
        if RunFolder(path).manifest.is_file():
            found = [Run(RunFolder(path))]
        else:
            versions = [Run(folder) for folder in _versions(path)]
            require(versions, f"{path} is not a run's folder, and holds no version_* runs.")
            reasons = {run: reason for run in versions if (reason := _why_not(run, versions))}
            notes += [f"{run} is left out: {reason}." for run, reason in reasons.items()]
            found = [run for run in versions if run not in reasons]
        require(any(run.steps for run in found), f"{path} has no saved evaluation: see data.val and data.val_size.")
        for run in found:
            runs.setdefault(run.folder.path.resolve(), run)
    return list(runs.values()), notes


def require_comparable(runs: Sequence[Run]) -> None:
    for run in runs[1:]:
        for key, what in {"data.val": "held-out prompts", "gold_judge": "gold judges"}.items():
            first, other = (one.identity.get(key, "none") for one in (runs[0], run))
            require(
                first == other,
                f"Runs with different {what} cannot be compared: {runs[0]} has {first}, and {run} has {other}.",
            )


def pool(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that differ by seed alone, in the order given. A repeated seed is no new sample, so it stays apart."""
    arms: list[list[Run]] = []
    for run in runs:
        fitting = (arm for arm in arms if run.is_twin_of(arm[0]) and all(run.seed != other.seed for other in arm))
        if arm := next(fitting, None):
            arm.append(run)
        else:
            arms.append([run])
    return arms


def _versions(root: Path) -> Iterator[RunFolder]:
    in_numeric_order = sorted(root.glob("version_*"), key=lambda path: (len(path.name), path.name))
    return (RunFolder(path) for path in in_numeric_order if RunFolder(path).manifest.is_file())


def _why_not(run: Run, versions: Sequence[Run]) -> str | None:
    """Crashes, second tries and `validate` all leave folders beside the runs that count."""
    if not run.steps:
        return "it has no saved evaluation"
    candidates = [other for other in versions if other.steps and other.trained]
    if not run.trained:
        return "it made no update" if candidates else None
    tries = [other for other in candidates if other.is_twin_of(run) and other.seed == run.seed]
    best = max(reversed(tries), key=lambda other: other.steps[-1])
    return None if best is run else f"{best.folder.path.name} has the same settings and seed, and got at least as far"
