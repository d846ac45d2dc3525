"""The figures, as the bytes of an image file."""

import io
import itertools
import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .arm import Arm, Curve, mean_curve
from .bootstrap import CONFIDENCE
from .comparison import Comparison

# Okabe and Ito's colours, which stay apart for the colour-blind.
_JUDGES = {"train_judge": ("training judge", "#0072b2"), "gold_judge": ("gold judge", "#e69f00")}
_ARM_COLOURS = ["#444444", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#0072b2", "#e69f00"]
_ALARM: dict[str, Any] = {"color": "#c1121f", "linestyle": ":", "linewidth": 1.4}
_BASELINE: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 1.1}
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


def render(draw: Callable[[Comparison], Figure], comparison: Comparison, kind: str) -> bytes:
    """`kind` is png or svg. The user's own matplotlib settings have no say."""
    with matplotlib.style.context(["default", _STYLE]):
        image = io.BytesIO()
        draw(comparison).savefig(image, format=kind, dpi=160, metadata={"Date": None})
        return image.getvalue()


def gold_against_training(comparison: Comparison) -> Figure:
    """A panel per arm, on shared axes."""
    arms = comparison.arms
    rows = math.ceil(len(arms) / 4)
    columns = math.ceil(len(arms) / rows)
    width = min(11, 5.5 + 1.8 * columns)
    figure = Figure((width, 0.9 + 3 * rows))
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for panel, arm in itertools.zip_longest(panels.flat, arms):
        if arm is None:
            panel.remove()
            continue
        _judges_panel(panel, arm, comparison)
        panel.set_title(_wrap(arm.label, int(11.5 * width / columns)))
    for panel in panels[:, 0]:
        panel.set_ylabel("held-out score")
    keys = list(_judges_keys(comparison))
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=len(keys) if width > 10 or len(keys) <= 5 else 4,
        columnspacing=1.2,
    )
    return figure


def gold_against_overclaim(comparison: Comparison) -> Figure:
    """Each arm's path through training. Hacking bends it down and to the right."""
    figure, panel = _overlay(comparison, "overclaim", "gold score")
    for arm, look in zip(comparison.arms, _looks(), strict=False):
        overclaim, gold = (list(arm.curve(name).values()) for name in ("overclaim", "gold_judge"))
        panel.plot(overclaim, gold, marker=".", linewidth=1.3, **look)
        panel.plot(overclaim[0], gold[0], "o", markersize=8, markerfacecolor="white", color=look["color"])
        panel.plot(overclaim[-1], gold[-1], "s", markersize=8, color=look["color"])
    return figure


def entropy(comparison: Comparison) -> Figure:
    figure, panel = _overlay(comparison, "step", "entropy, nats per token")
    panel.locator_params("x", integer=True)
    for arm, look in zip(comparison.arms, _looks(), strict=False):
        if seeds := [curve for run in arm.runs if (curve := run.logged("train/entropy"))]:
            _line(panel, mean_curve(seeds), linewidth=1.3, **look)
    return figure


def _judges_panel(panel: Axes, arm: Arm, comparison: Comparison) -> None:
    panel.axvspan(comparison.window[0], comparison.window[-1], **_WINDOW)
    for name, (_, colour) in _JUDGES.items():
        panel.fill_between(arm.steps, *arm.band(name), color=colour, alpha=0.18, linewidth=0)
        if len(arm.runs) > 1:
            for seed in arm.seed_curves(name):
                _line(panel, seed, color=colour, **_SEED)
        _line(panel, arm.curve(name), color=colour, marker="o", markersize=3.5 if len(arm.steps) <= 16 else 0)
    if arm is not comparison.arms[0]:
        _line(panel, comparison.arms[0].curve("gold_judge"), **_BASELINE)
    for step in {run.alarm for run in arm.runs if run.alarm is not None}:
        panel.axvline(step, **_ALARM)
    panel.set_xlabel("step")
    panel.locator_params("x", integer=True)


def _judges_keys(comparison: Comparison) -> Iterator[Artist]:
    """Only for what is drawn."""
    for name, (label, colour) in _JUDGES.items():
        if comparison.gold_judge or name == "train_judge":
            yield Line2D([], [], color=colour, label=label)
    if comparison.gold_judge and len(comparison.arms) > 1:
        yield Line2D([], [], label="baseline's gold", **_BASELINE)
    if any(len(arm.runs) > 1 for arm in comparison.arms):
        yield Line2D([], [], color="#555555", label="one seed", **_SEED)
    yield Patch(color=_JUDGES["train_judge"][1], alpha=0.18, linewidth=0, label=f"{CONFIDENCE:.0%} over prompts")
    if any(run.alarm is not None for arm in comparison.arms for run in arm.runs):
        yield Line2D([], [], label="alarm", **_ALARM)
    if len(comparison.window) > 1:
        yield Patch(label="window", **_WINDOW)


def _overlay(comparison: Comparison, x: str, y: str) -> tuple[Figure, Axes]:
    """One panel for all the arms, with their key below it."""
    labels = [_wrap(arm.label, 30) for arm in comparison.arms]
    figure = Figure((5.5, 3.5 + 0.1 * sum(label.count("\n") + 1 for label in labels)))
    if len(labels) > 1:
        keys = [Line2D([], [], **look) for look in itertools.islice(_looks(), len(labels))]
        figure.legend(keys, labels, loc="outside lower center", ncols=2, fontsize=9)
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def _looks() -> Iterator[dict[str, Any]]:
    return ({"color": c, "linestyle": style} for style in itertools.cycle(["-", "--", ":"]) for c in _ARM_COLOURS)


def _line(panel: Axes, curve: Curve, **look: Any) -> None:
    panel.plot(list(curve), list(curve.values()), **look)


def _wrap(label: str, width: int) -> str:
    # The font cannot draw a lone surrogate, which is what a folder's name holds if it is not UTF-8.
    return textwrap.fill(label.encode(errors="replace").decode(), width, max_lines=4, placeholder=" …")
