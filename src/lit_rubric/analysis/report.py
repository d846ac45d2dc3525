"""The report: one HTML file that needs no other."""

import base64
from collections.abc import Callable

import jinja2
from matplotlib.figure import Figure

from . import exploits, plots, summary
from .comparison import Comparison


def report(comparison: Comparison) -> str:
    def image(draw: Callable[[Comparison], Figure]) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(plots.render(draw, comparison, "svg")).decode()

    arms, held_out = comparison.arms, comparison.held_out
    has_entropy = any(run.logged("train/entropy") for arm in arms for run in arm.runs)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        scope=summary.scope(comparison),
        findings=summary.findings(comparison),
        arms_table=summary.arms_table(comparison),
        legend=summary.legend(comparison),
        runs_table=summary.runs_table(comparison),
        notes=comparison.notes,
        has_gold=comparison.gold_judge is not None,
        judges_plot=image(plots.gold_against_training),
        overclaim_plot=image(plots.gold_against_overclaim) if comparison.gold_judge else None,
        entropy_plot=image(plots.entropy) if has_entropy else None,
        arms=[
            {
                "label": arm.label,
                "overclaimed": exploits.most_overclaimed(arm, held_out, comparison.window),
                "example": exploits.example(arm, result, held_out),
            }
            for arm, result in zip(arms, comparison.results, strict=True)
        ],
    )
