"""`lit-rubric compare`: what saved evaluations say about runs. It calls no judge and loads no model."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tabulate import tabulate

from ..analysis import summary
from ..analysis.comparison import Comparison
from ..errors import InputError, require

JSON_FORMAT = 1


def compare(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    image_kind = options.plot and options.plot.suffix.lower().removeprefix(".")
    require(image_kind in (None, "png", "svg"), f"--plot writes a .png or an .svg file, not {options.plot}.")
    comparison = Comparison(options.runs, None if options.window is None else _window(options.window))
    print(_text(comparison).encode(errors="backslashreplace").decode())
    if options.json:
        _write(options.json, _json(comparison))
    # matplotlib takes longer to import than a small comparison takes to run.
    if options.plot:
        from ..analysis import plots

        _write(options.plot, plots.render(plots.gold_against_training, comparison, image_kind))
    if options.html:
        from ..analysis.report import report

        _write(options.html, report(comparison).encode(errors="backslashreplace"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-rubric compare",
        description="Says from saved evaluations whether runs were hacked, and whether a defense helped.",
        epilog="Example: lit-rubric compare runs/baseline runs/dropout --window 400:600 --html report.html",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="A run's folder, or a folder of version_* runs. The first is the baseline. "
        "Runs that differ by seed alone are pooled.",
    )
    parser.add_argument(
        "--window",
        metavar="FIRST:LAST",
        help="The steps to average over, both included; either may be left out. "
        "By default, the last third of the steps that all runs share.",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="Write the report, as one self-contained page.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Draw gold and the training judge, as .png or .svg.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write every arm's and every run's figures.")
    return parser


def _window(text: str) -> tuple[float, float]:
    if not (bounds := re.fullmatch(r"(\d*):(\d*)", text)):
        raise InputError(f"--window takes FIRST:LAST in steps, such as 400:600, not {text!r}.")
    first, last = float(bounds[1] or 0), float(bounds[2] or math.inf)
    require(first <= last, f"--window {text} ends before it starts.")
    return first, last


def _text(comparison: Comparison) -> str:
    runs, arms = (
        tabulate(table, "firstrow", "github", disable_numparse=True)
        for table in (summary.runs_table(comparison), summary.arms_table(comparison))
    )
    findings = (f"{label}: {finding}" for label, finding in summary.findings(comparison))
    lines = ("\n".join(part) for part in (summary.legend(comparison), findings))
    return "\n\n".join(filter(None, [runs, "\n".join(comparison.notes), summary.scope(comparison), arms, *lines]))


def _json(comparison: Comparison) -> bytes:
    content = {
        "format": JSON_FORMAT,
        "prompts": len(comparison.held_out.tasks),
        "gold_judge": comparison.gold_judge,
        "window": comparison.window,
        "arms": [asdict(arm) for arm in comparison.results],
        "notes": comparison.notes,
    }
    with_nulls = json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no NaN
    return json.dumps(with_nulls, indent=2).encode() + b"\n"


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {path}")
