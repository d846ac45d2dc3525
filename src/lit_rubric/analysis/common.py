"""What runs must have in common to be compared: held-out sets, and the judges that graded them."""

from collections.abc import Sequence

from ..errors import InputError, require
from ..identity import Identity
from ..run.spec import same, told_apart
from .logged import LoggedRun


def common_sets(runs: Sequence[LoggedRun]) -> tuple[dict[str, str], list[str]]:
    """The first run's name for each set that all have, by its fingerprint. Also gives a note for each other set."""
    names: dict[str, str] = {}
    for run in runs:
        for name, fingerprint in run.spec.held_out.items():
            names.setdefault(fingerprint, name)
    lacking = {fingerprint: [run for run in runs if fingerprint not in run.prefixes] for fingerprint in names}
    common = {fingerprint: name for fingerprint, name in names.items() if not lacking[fingerprint]}

    an_owner = {" and ".join(run.spec.held_out.values()) or "none": run for run in runs}
    owned = "; ".join(f"{run} has {sets}" for sets, run in an_owner.items())
    require(common, f"Runs with different held-out prompts cannot be compared: {owned}.")
    notes = [
        f"The held-out set {names[fingerprint]}, of {fingerprint}, is left out: {others[0]} does not have it."
        for fingerprint, others in lacking.items()
        if others
    ]
    return common, notes


def common_gold_judge(runs: Sequence[LoggedRun]) -> Identity | None:
    for number, run in enumerate(runs):
        for earlier in runs[:number]:
            if not same(earlier.gold_judge, run.gold_judge):
                first, second = told_apart(earlier.gold_judge, run.gold_judge)
                owned = f"{earlier} has {first}, and {run} has {second}"
                raise InputError(f"Runs with different gold judges cannot be compared: {owned}.")
    return runs[0].gold_judge


def common_second_opinions(runs: Sequence[LoggedRun]) -> tuple[list[str], list[str]]:
    """The names that mean one judge in all the runs that have them. Also gives a note for each other name."""
    judges: dict[str, list[Identity]] = {}
    for run in runs:
        for name, judge in run.spec.gold_judges.items():
            judges.setdefault(name, []).append(judge)
    judges.pop("gold", None)
    common = [name for name, (first, *others) in judges.items() if all(map(first.matches, others))]
    ambiguous = (name for name in judges if name not in common)
    return common, [f"The second opinion {name} is left out: it is not one judge in all runs." for name in ambiguous]
