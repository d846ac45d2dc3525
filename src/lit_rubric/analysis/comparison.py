"""The Rubric Dropout paper's protocol on saved evaluations: matched steps, the same prompts, a window."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from .arm import Arm
from .bootstrap import Bootstrap
from .common import common_gold_judge, common_second_opinions, common_sets
from .discovery import NamedPath, find_runs
from .history import History
from .labels import labels
from .logged import LoggedRun
from .pooling import pool
from .records import HeldOut
from .results import arm_result
from .window import Bounds, Window

Pools = Sequence[tuple[str, Sequence[LoggedRun]]]
"""Each arm's label and runs. The first is the baseline."""


class _NothingGraded(InputError):
    """One held-out set has nothing to compare, though another may."""


class SetComparison:
    """On one held-out set."""

    def __init__(
        self, name: str, fingerprint: str, pools: Pools, second_opinions: Sequence[str], bounds: Bounds | None
    ) -> None:
        self.name, self.fingerprint = name, fingerprint
        runs = [run for _, seeds in pools for run in seeds]
        prefixes = {run: run.prefixes[fingerprint] for run in runs}
        self.held_out = HeldOut(runs[0].folder.held_out(prefixes[runs[0]]))
        self._judge = "the gold judge" if runs[0].gold_judge else "the judge"
        self._histories = {run: History(run, prefixes[run], self.held_out, second_opinions) for run in runs}
        for run, history in self._histories.items():
            if not history.evaluations:
                raise _NothingGraded(f"{run} has no held-out response that {self._judge} graded.")

        self.window = Window(list(self._histories.values()), bounds)
        bootstrap = Bootstrap(len(self.held_out.tasks))
        self.arms = [Arm(label, [self._histories[run] for run in seeds], bootstrap) for label, seeds in pools]
        self.results = [arm_result(arm, self.arms[0], self.window, bootstrap) for arm in self.arms]

    def notes(self) -> Iterator[str]:
        for run, history in self._histories.items():
            if steps := ", ".join(map(str, history.ungraded_steps)):
                yield f"{run} has no response that {self._judge} graded at step {steps}, which is left out."
        yield from self.window.notes()


class Comparison:
    """On every held-out set that all the runs have, in the first run's order."""

    def __init__(self, paths: Sequence[Path | NamedPath], bounds: Bounds | None = None) -> None:
        runs, notes_on_runs = find_runs(paths)
        set_names, notes_on_sets = common_sets(runs)
        self.gold_judge = common_gold_judge(runs)
        self.second_opinions, notes_on_opinions = common_second_opinions(runs)
        self.notes = [*notes_on_runs, *notes_on_sets, *notes_on_opinions]
        self.names_sets = any(len(run.spec.held_out) > 1 for run in runs)
        """Whether the reader must be told which set a result is of."""

        seeds = pool(runs)
        pools = list(zip(labels([first for first, *_ in seeds]), seeds, strict=True))
        self.sets: list[SetComparison] = []
        failures: dict[str, InputError] = {}
        for fingerprint, name in set_names.items():
            try:
                self.sets.append(SetComparison(name, fingerprint, pools, self.second_opinions, bounds))
            except _NothingGraded as failure:
                failures[name] = failure
        if not self.sets:
            raise next(iter(failures.values()))
        self.notes += [f"The held-out set {name} is left out: {failure}" for name, failure in failures.items()]
        self.notes += self._notes_of_sets()

    def _notes_of_sets(self) -> Iterator[str]:
        by_set = {one.name: list(one.notes()) for one in self.sets}
        for note in dict.fromkeys(note for notes in by_set.values() for note in notes):
            names = [name for name, notes in by_set.items() if note in notes]
            yield note if len(names) == len(by_set) else f"On {', '.join(names)}: {note}"
