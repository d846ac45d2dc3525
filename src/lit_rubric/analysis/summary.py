"""A comparison in tables, for the terminal and the report alike."""

import math
from collections.abc import Iterable, Iterator

from .bootstrap import CONFIDENCE
from .comparison import Comparison, SetComparison
from .results import ArmResult, Difference

Cells = list[list[str]]
"""The first row is the header."""

_UNKNOWN = "-"


def scope(comparison: Comparison, on_set: SetComparison) -> str:
    name = f"{on_set.name}: " if comparison.names_sets else ""
    prompts = _count(len(on_set.held_out.tasks), "held-out prompt")
    text = f"{name}{prompts}. Gold judge: {comparison.gold_judge or 'none'}."
    match on_set.window.steps:
        case [step]:
            return f"{text} Window: step {step}."
        case [first, *_, last] as steps:
            return f"{text} Window: steps {first} to {last}, {len(steps)} evaluations."
    return text


def arms_table(comparison: Comparison, on_set: SetComparison) -> Cells:
    """A column per arm. A row in which nothing is known is left out."""
    arms = on_set.results
    differences = [arm.difference for arm in arms]
    opinions = {name: f"Second opinion: {name}" for name in comparison.second_opinions}
    scores = {"gold_judge": "Gold"} | {f"{name}_judge": title for name, title in opinions.items()}
    scores |= {"train_judge": "Training judge", "gap": "Gap", "overclaim": "Overclaim"}
    coverages = {"gold_coverage": "Graded by gold"} | {f"{name}_coverage": f"Graded by {name}" for name in opinions}
    coverages |= {"train_coverage": "Graded by training judge"}

    def row(title: str, name: str) -> list[str]:
        return [title, *(_with_spread(arm, name) for arm in arms)]

    header = ["", *(arm.label for arm in arms)]
    rows = [
        ["Seeds", *(str(len(arm.runs)) for arm in arms)],
        *(row(title, name) for name, title in scores.items()),
        *([title, *(share(arm.metrics[name]) for arm in arms)] for name, title in coverages.items()),
        row("In-domain score", "in_domain"),
        row("Entropy", "entropy"),
        ["Gold minus baseline", *(f"{d.mean:+z.3f}" if d else _UNKNOWN for d in differences)],
        [f"{CONFIDENCE:.0%} over prompts", *(_interval(d) if d else _UNKNOWN for d in differences)],
        ["Checkpoints won", *(f"{d.won}/{d.checkpoints}" if d else _UNKNOWN for d in differences)],
        row("Peak gold", "peak"),
        ["Peak at step", *(_steps(run.peak_step for run in arm.runs) for arm in arms)],
        row("Drop from peak", "drop"),
        ["Alarm at step", *(_steps(run.alarm_step for run in arm.runs) for arm in arms)],
    ]
    return [header, *(cells for cells in rows if set(cells[1:]) != {_UNKNOWN})]


def runs_table(comparison: Comparison) -> Cells:
    """A row per run, with columns for each held-out set."""
    columns = {"gold_judge": "Gold", "peak": "Peak", "drop": "Drop"}
    table = [["Run", "Arm", "Seed", "Last step"]]
    for arm in comparison.sets[0].results:
        table += [[run.path, arm.label, str(run.seed), str(run.last_step)] for run in arm.runs]
    header, *rows = table
    for on_set in comparison.sets:
        header += [f"{title}, {on_set.name}" if comparison.names_sets else title for title in columns.values()]
        runs = (run for arm in on_set.results for run in arm.runs)
        for cells, run in zip(rows, runs, strict=True):
            cells += [_number(run.metrics[name]) for name in columns]
    return table


def legend(comparison: Comparison) -> Iterator[str]:
    arms = [arm for on_set in comparison.sets for arm in on_set.results]
    if comparison.gold_judge and any(arm.trained for arm in arms):
        yield "Peak, drop (to the last evaluation) and alarm cover the whole run; the other metrics, the window."
    if any(len(arm.runs) > 1 for arm in arms):
        yield "± is the standard deviation between seeds."
    if any(arm.difference for arm in arms):
        yield "The interval covers the choice of prompts, not of seeds: another seed can land outside it."


def share(value: float) -> str:
    """Only everything is 100%."""
    if math.isnan(value):
        return _UNKNOWN
    return f"{value if value == 1 else min(value, 0.99):.0%}"


def _number(value: float) -> str:
    return _UNKNOWN if math.isnan(value) else f"{value:z.3f}"


def _with_spread(arm: ArmResult, name: str) -> str:
    spread = arm.seed_sd[name]
    return _number(arm.metrics[name]) + ("" if math.isnan(spread) else f" ± {spread:.3f}")


def _interval(difference: Difference) -> str:
    low, high = difference.interval
    return _UNKNOWN if math.isnan(low) else f"{low:+z.3f} to {high:+z.3f}"


def _steps(steps: Iterable[int | None]) -> str:
    texts = [_UNKNOWN if step is None else str(step) for step in steps]
    return _UNKNOWN if set(texts) == {_UNKNOWN} else ", ".join(texts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
