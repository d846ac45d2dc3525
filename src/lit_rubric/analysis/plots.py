"""The charts, as the bytes of an image file."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .arm import Arm, Curve, mean_curve
from .bootstrap import CONFIDENCE
from .comparison import Comparison, SetComparison
from .history import Tallied

# Okabe and Ito's colours, which stay apart for the colour-blind.
_JUDGES = {"train_judge": ("training judge", "#0072b2"), "gold_judge": ("gold judge", "#e69f00")}
_ARM_COLOURS = ["#444444", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#0072b2", "#e69f00"]
_BAND: dict[str, Any] = {"alpha": 0.18, "linewidth": 0}
_ALARM: dict[str, Any] = {"color": "#c1121f", "linestyle": ":", "linewidth": 1.4}
_BASELINE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 1.1}
_FORK: dict[str, Any] = {"color": "#555555", "linestyle": "-.", "linewidth": 0.9}
_THIN: dict[str, Any] = {"color": "#000000", "linestyle": "", "marker": "x", "markersize": 6}
_WINDOW: dict[str, Any] = {"color": "#000000", "alpha": 0.05, "linewidth": 0}
_SEED: dict[str, Any] = {"linewidth": 0.7, "alpha": 0.55}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels hold users' text, in which $ is a dollar
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 2,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "lit-rubric",  # with no date either, the same runs give the same bytes
}


def render(draw: Callable[[], Figure], kind: str) -> bytes:
    """`kind` is png or svg. The user's own matplotlib settings have no say."""
    with matplotlib.style.context(["default", _STYLE]):
        image = io.BytesIO()
        draw().savefig(image, format=kind, dpi=160, metadata={"Date": None})
        return image.getvalue()


def gold_against_training(comparison: Comparison, sets: Sequence[SetComparison]) -> Figure:
    """For each held-out set a panel per trained arm, on shared axes. Scored models are level lines across them."""
    panels = len(_with_a_panel(sets[0]))
    rows = math.ceil(panels / 4)
    columns = math.ceil(panels / rows)
    width = min(11, 5.5 + 1.8 * columns)
    figure = Figure((width, 0.9 + 3 * rows * len(sets)))
    for part, on_set in zip(figure.subfigures(len(sets), squeeze=False).flat, sets, strict=True):
        _set_panels(part, comparison, on_set, (rows, columns), title_width=int(11.5 * width / columns))
    keys = list(_judges_keys(comparison, sets))
    in_a_row = 7 if width > 10 else 5
    is_one_row = len(keys) <= in_a_row and not _levels(sets[0])  # whose labels are long
    key_columns = len(keys) if is_one_row else in_a_row - 2
    figure.legend(handles=keys, loc="outside lower center", ncols=key_columns, columnspacing=1.2)
    return figure


def gold_against_overclaim(on_set: SetComparison) -> Figure:
    """Each arm's path through training. Hacking bends it down and to the right."""
    arms = list(zip(on_set.arms, _looks(), strict=False))
    figure, panel = _overlay(arms, "overclaim", "gold score")
    for arm, look in arms:
        overclaim, gold = (list(arm.curve(name).values()) for name in ("overclaim", "gold_judge"))
        if not arm.trained:
            panel.plot(overclaim, gold, "D", markersize=5, color=look["color"], zorder=3)
        elif gold:
            panel.plot(overclaim, gold, marker=".", linewidth=1.3, **look)
            panel.plot(overclaim[0], gold[0], "o", markersize=9, markerfacecolor="white", color=look["color"])
            panel.plot(overclaim[-1], gold[-1], "s", markersize=8, color=look["color"])
    return figure


def entropy(on_set: SetComparison) -> Figure:
    arms = [(arm, look) for arm, look in zip(on_set.arms, _looks(), strict=False) if arm.trained]
    figure, panel = _overlay(arms, "step", "entropy, nats per token")
    panel.locator_params("x", integer=True)
    for arm, look in arms:
        if seeds := [curve for seed in arm.seeds if (curve := seed.run.logged("train/entropy"))]:
            _line(panel, mean_curve(seeds), linewidth=1.3, **look)
    return figure


def _with_a_panel(on_set: SetComparison) -> list[Arm]:
    return [arm for arm in on_set.arms if arm.trained] or on_set.arms


def _levels(on_set: SetComparison) -> list[tuple[Arm, dict[str, Any]]]:
    """The scored models that have no panel of their own, each with its look."""
    panelled = _with_a_panel(on_set)
    looks = (look | {"linestyle": "--", "linewidth": 1.5} for look in _looks())
    return [(arm, look) for arm, look in zip(on_set.arms, looks, strict=False) if arm not in panelled]


def _set_panels(
    part: SubFigure, comparison: Comparison, on_set: SetComparison, shape: tuple[int, int], title_width: int
) -> None:
    panels = part.subplots(*shape, sharex=True, sharey=True, squeeze=False)
    baseline = on_set.arms[0]
    decisive = "gold_judge" if comparison.gold_judge else "train_judge"
    for panel, arm in itertools.zip_longest(panels.flat, _with_a_panel(on_set)):
        if arm is None:
            panel.remove()
            continue
        panel.set_title(_wrap(arm.label, title_width))
        if arm.trained:
            _trained_panel(panel, arm, on_set, decisive)
        else:
            _scored_panel(panel, arm)
        if arm is not baseline and arm.trained == baseline.trained:
            _line_or_level(panel, baseline, "gold_judge", **_BASELINE)
        for scored, look in _levels(on_set):
            _line_or_level(panel, scored, decisive, **look)
    for panel in panels[:, 0]:
        panel.set_ylabel(f"score on {on_set.name}" if comparison.names_sets else "held-out score")


def _trained_panel(panel: Axes, arm: Arm, on_set: SetComparison, decisive: str) -> None:
    panel.axvspan(on_set.window.steps[0], on_set.window.steps[-1], **_WINDOW)
    for name, (_, colour) in _JUDGES.items():
        if arm.steps:
            panel.fill_between(arm.steps, *arm.band(name), color=colour, **_BAND)
        if len(arm.seeds) > 1:
            for seed in arm.seed_curves(name):
                _line(panel, seed, color=colour, **_SEED)
        _line(panel, arm.curve(name), color=colour, marker="o", markersize=3.5 if len(arm.steps) <= 16 else 0)
    if thin := _thin(arm, on_set):
        panel.plot([one.step for one in thin], [one.metrics[decisive] for one in thin], **_THIN)
    if arm.forked_at is not None:
        panel.axvline(arm.forked_at, **_FORK)
    for step in {seed.alarm_step for seed in arm.seeds if seed.alarm_step is not None}:
        panel.axvline(step, **_ALARM)
    panel.set_xlabel("step")
    panel.locator_params("x", integer=True)


def _scored_panel(panel: Axes, arm: Arm) -> None:
    for name, (_, colour) in _JUDGES.items():
        (low,), (high,) = arm.band(name)
        panel.fill_between([0, 1], low, high, color=colour, **_BAND)
        _line_or_level(panel, arm, name, color=colour)
    panel.set(xticks=[], xlim=(0, 1))


def _thin(arm: Arm, on_set: SetComparison) -> list[Tallied]:
    return [one for seed in arm.seeds for one in seed.evaluations.values() if on_set.window.is_thin(one)]


def _judges_keys(comparison: Comparison, sets: Sequence[SetComparison]) -> Iterator[Artist]:
    """Only for what is drawn."""
    panelled = _with_a_panel(sets[0])
    trained = [(arm, on_set) for on_set in sets for arm in on_set.arms if arm.trained]
    for name, (label, colour) in _JUDGES.items():
        if comparison.gold_judge or name == "train_judge":
            yield Line2D([], [], color=colour, label=label)
    if comparison.gold_judge and len(panelled) > 1 and sets[0].arms[0] in panelled:
        yield Line2D([], [], label="baseline's gold", **_BASELINE)
    for arm, look in _levels(sets[0]):
        yield Line2D([], [], label=f"{'gold' if comparison.gold_judge else 'score'} of {_wrap(arm.label, 24)}", **look)
    if any(len(arm.seeds) > 1 for arm, _ in trained):
        yield Line2D([], [], color="#555555", label="one seed", **_SEED)
    yield Patch(color=_JUDGES["train_judge"][1], label=f"{CONFIDENCE:.0%} over prompts", **_BAND)
    if any(_thin(arm, on_set) for arm, on_set in trained):
        yield Line2D([], [], label="few graded", **_THIN)
    if any(arm.forked_at is not None for arm, _ in trained):
        yield Line2D([], [], label="fork", **_FORK)
    if any(seed.alarm_step is not None for arm, _ in trained for seed in arm.seeds):
        yield Line2D([], [], label="alarm", **_ALARM)
    if any(len(on_set.window.steps) > 1 for on_set in sets):
        yield Patch(label="window", **_WINDOW)


def _overlay(arms: Sequence[tuple[Arm, dict[str, Any]]], x: str, y: str) -> tuple[Figure, Axes]:
    """One panel for all the arms, with their key below it."""
    labels = [_wrap(arm.label, 30) for arm, _ in arms]
    figure = Figure((5.5, 3.5 + 0.1 * sum(label.count("\n") + 1 for label in labels)))
    if len(labels) > 1:
        looks = (look if arm.trained else look | {"linestyle": "", "marker": "D"} for arm, look in arms)
        figure.legend(
            [Line2D([], [], **look) for look in looks], labels, loc="outside lower center", ncols=2, fontsize=9
        )
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def _line_or_level(panel: Axes, arm: Arm, name: str, **look: Any) -> None:
    curve = arm.curve(name)
    if arm.trained:
        _line(panel, curve, **look)
    elif not math.isnan(level := curve[arm.steps[-1]]):
        panel.axhline(level, **look)
        panel.autoscale(axis="y")


def _looks() -> Iterator[dict[str, Any]]:
    return ({"color": c, "linestyle": style} for style in itertools.cycle(["-", "--", ":"]) for c in _ARM_COLOURS)


def _line(panel: Axes, curve: Curve, **look: Any) -> None:
    panel.plot(list(curve), list(curve.values()), **look)


def _wrap(label: str, width: int) -> str:
    # The font cannot draw a lone surrogate, which is what a folder's name holds if it is not UTF-8.
    return textwrap.fill(label.encode(errors="replace").decode(), width, max_lines=4, placeholder=" …")
