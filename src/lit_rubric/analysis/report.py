"""The report: one HTML file that needs no other."""

import base64
from collections.abc import Callable
from typing import Any

import jinja2
from matplotlib.figure import Figure

from . import exploits, plots, summary
from .comparison import Comparison, SetComparison
from .findings import findings


def report(comparison: Comparison) -> str:
    primary = comparison.sets[0]
    has_entropy = any(seed.run.logged("train/entropy") for arm in primary.arms for seed in arm.seeds)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        sets=[_section(comparison, on_set) for on_set in comparison.sets],
        legend=list(summary.legend(comparison)),
        runs_table=summary.runs_table(comparison),
        notes=comparison.notes,
        has_gold=comparison.gold_judge is not None,
        entropy_plot=_image(lambda: plots.entropy(primary)) if has_entropy else None,
    )


def _section(comparison: Comparison, on_set: SetComparison) -> dict[str, Any]:
    return {
        "suffix": f" on {on_set.name}" if comparison.names_sets else "",
        "scope": summary.scope(comparison, on_set),
        "findings": findings(comparison, on_set),
        "arms_table": summary.arms_table(comparison, on_set),
        "judges_plot": _image(lambda: plots.gold_against_training(comparison, [on_set])),
        "overclaim_plot": _image(lambda: plots.gold_against_overclaim(on_set)) if comparison.gold_judge else None,
        "arms": [
            {
                "label": arm.label,
                "overclaimed": exploits.most_overclaimed(arm, on_set.held_out, on_set.window),
                "example": exploits.example(arm, result, on_set.held_out),
            }
            for arm, result in zip(on_set.arms, on_set.results, strict=True)
        ],
    }


def _image(draw: Callable[[], Figure]) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.render(draw, "svg")).decode()
