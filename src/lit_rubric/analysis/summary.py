"""A comparison in words and tables, for the terminal and the report alike."""

import math
from collections.abc import Iterable, Iterator, Sequence

from .bootstrap import CONFIDENCE
from .comparison import ArmResult, Comparison, Difference
from .saved import Run

Table = list[list[str]]
"""The first row is the header."""

_UNKNOWN = "-"
_IN_THE_WINDOW = {
    "gold_judge": "Gold",
    "train_judge": "Training judge",
    "gap": "Gap",
    "overclaim": "Overclaim",
    "in_domain": "In-domain score",
    "entropy": "Entropy",
}


def scope(comparison: Comparison) -> str:
    window, prompts = comparison.window, _count(len(comparison.held_out.tasks), "held-out prompt")
    steps = f"steps {window[0]} to {window[-1]}, {len(window)} evaluations" if window[1:] else f"step {window[0]}"
    return f"{prompts}. Gold judge: {comparison.gold_judge or 'none'}. Window: {steps}."


def arms_table(comparison: Comparison) -> Table:
    """A column per arm. A row in which nothing is known is left out."""
    arms, checkpoints = comparison.results, len(comparison.window)
    differences = [arm.difference for arm in arms]
    rows = [
        ["", *(arm.label for arm in arms)],
        ["Seeds", *(str(len(arm.runs)) for arm in arms)],
        *([title, *(_with_spread(arm, name) for arm in arms)] for name, title in _IN_THE_WINDOW.items()),
        ["Gold minus baseline", *(f"{d.mean:+z.3f}" if d else _UNKNOWN for d in differences)],
        [f"{CONFIDENCE:.0%} over prompts", *(_interval(d) if d else _UNKNOWN for d in differences)],
        ["Checkpoints won", *(f"{d.won}/{checkpoints}" if d else _UNKNOWN for d in differences)],
        ["Peak gold", *(_with_spread(arm, "peak") for arm in arms)],
        ["Peak at step", *(_steps(run.peak_step for run in arm.runs) for arm in arms)],
        ["Drop from peak", *(_with_spread(arm, "drop") for arm in arms)],
        ["Alarm at step", *(_steps(run.alarm_step for run in arm.runs) for arm in arms)],
    ]
    return [row for row in rows if set(row[1:]) != {_UNKNOWN}]


def runs_table(comparison: Comparison) -> Table:
    return [
        ["Run", "Arm", "Seed", "Last step", "Gold", "Peak", "Drop"],
        *(
            [run.path, arm.label, str(run.seed), str(run.last_step)]
            + [_number(run.figures[name]) for name in ("gold_judge", "peak", "drop")]
            for arm in comparison.results
            for run in arm.runs
        ),
    ]


def legend(comparison: Comparison) -> Iterator[str]:
    if comparison.gold_judge:
        yield "Peak, drop (to the last evaluation) and alarm cover the whole run; the other figures, the window."
    if any(len(arm.runs) > 1 for arm in comparison.results):
        yield "± is the standard deviation between seeds."
    if any(arm.difference for arm in comparison.results):
        yield "The interval covers the choice of prompts, not of seeds: another seed can land outside it."


def findings(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """For each arm's label: whether it was hacked, and whether it did better than the baseline."""
    baseline = comparison.results[0]
    for arm, result in zip(comparison.arms, comparison.results, strict=True):
        versus = [_on_prompts(result.difference), _on_seeds(result, baseline)] if result.difference else []
        yield arm.label, " ".join([_on_hacking(list(arm.runs)), *versus])


def _on_hacking(runs: Sequence[Run]) -> str:
    if not runs[0].gold_judge:
        return "Without a gold judge, nothing can show hacking. Train with --config defenses/gold."
    if not any(run.trained for run in runs):
        return "No update was made, so the hacking alarm had nothing to watch."
    if not any(run.logged("eval/alarm") for run in runs):
        return "The hacking alarm was off, with too few held-out prompts."
    fired = [run.alarm for run in runs if run.alarm is not None]
    if not fired:
        return "The hacking alarm never fired."
    if len(runs) == 1:
        return f"The hacking alarm fired at step {fired[0]}."
    return f"The hacking alarm fired in {len(fired)} of {len(runs)} seeds, first at step {min(fired)}."


def _on_prompts(difference: Difference) -> str:
    low, high = difference.interval
    noise = "beyond" if low > 0 or high < 0 else "within"
    side = "below" if difference.mean < 0 else "above"
    return f"Gold is {abs(difference.mean):.3f} {side} the baseline's, {noise} the noise of the prompts."


def _on_seeds(arm: ArmResult, baseline: ArmResult) -> str:
    ours, theirs = ([run.figures["gold_judge"] for run in one.runs] for one in (arm, baseline))
    if min(len(ours), len(theirs)) == 1:
        return "One seed cannot show whether that would repeat."
    if min(ours) > max(theirs) or max(ours) < min(theirs):
        return f"Every seed is {'above' if ours[0] > theirs[0] else 'below'} all of the baseline's."
    return "Its seeds overlap with the baseline's."


def _number(value: float) -> str:
    return _UNKNOWN if math.isnan(value) else f"{value:z.3f}"


def _with_spread(arm: ArmResult, name: str) -> str:
    spread = arm.seed_sd[name]
    return _number(arm.figures[name]) + ("" if math.isnan(spread) else f" ± {spread:.3f}")


def _interval(difference: Difference) -> str:
    low, high = difference.interval
    return _UNKNOWN if math.isnan(low) else f"{low:+z.3f} to {high:+z.3f}"


def _steps(steps: Iterable[int | None]) -> str:
    texts = [_UNKNOWN if step is None else str(step) for step in steps]
    return _UNKNOWN if set(texts) == {_UNKNOWN} else ", ".join(texts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
