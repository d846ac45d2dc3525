"""`lit-rubric compare`: what saved evaluations say about runs. It calls no judge and loads no model."""

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from ..analysis import formats, summary
from ..analysis.comparison import Comparison
from ..analysis.discovery import NamedPath
from ..analysis.findings import findings
from ..analysis.window import Bounds
from ..errors import InputError, require


def compare(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    image_kind = options.plot and options.plot.suffix.lower().removeprefix(".")
    require(image_kind in (None, "png", "svg"), f"--plot writes a .png or an .svg file, not {options.plot}.")
    bounds = None if options.window is None else _bounds(options.window)
    comparison = Comparison([_named_path(text) for text in options.runs], bounds)
    _say(_text(comparison))
    if options.json:
        _write(options.json, formats.as_json(comparison))
    if options.csv:
        _write(options.csv, formats.as_csv(comparison))
    # matplotlib takes longer to import than a small comparison takes to run.
    if options.plot:
        from ..analysis import plots

        image = plots.render(lambda: plots.gold_against_training(comparison, comparison.sets), image_kind)
        _write(options.plot, image)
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
        metavar="[NAME=]RUN",
        help="A folder that fit or validate left, or a folder of version_* runs, and a name for its arm. "
        "The first is the baseline. Runs that differ by seed alone are pooled.",
    )
    parser.add_argument(
        "--window",
        metavar="FIRST:LAST",
        help="The steps to average over, both included; either may be left out. "
        "By default, the last third of the steps that all runs share, after any fork.",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="Write the report, as one self-contained page.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Draw gold and the training judge, as .png or .svg.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write every arm's and every run's metrics.")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="Write a row of metrics per held-out set and run.")
    return parser


def _named_path(text: str) -> NamedPath:
    """A name and a path may each hold an = too, so the split is the first that leaves a folder."""
    splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
    readings = [(None, text), *((name, path) for name, path in splits if name and path)]
    for name, path in readings:
        expanded = os.path.expanduser(path)  # noqa: PTH111 (no error for an unknown user)
        if os.path.exists(expanded):  # noqa: PTH110 (any text may be passed)
            return NamedPath(name, Path(expanded))
    raise InputError(f"There is no folder at {', or at '.join(path for _, path in readings)}.")


def _bounds(text: str) -> Bounds:
    if not (bounds := re.fullmatch(r"(\d*):(\d*)", text)):
        raise InputError(f"--window takes FIRST:LAST in steps, such as 400:600, not {text!r}.")
    first, last = float(bounds[1] or 0), float(bounds[2] or math.inf)
    require(first <= last, f"--window {text} ends before it starts.")
    return first, last


def _text(comparison: Comparison) -> str:
    paragraphs = [_markdown(summary.runs_table(comparison)), "\n".join(comparison.notes)]
    for on_set in comparison.sets:
        paragraphs += [summary.scope(comparison, on_set), _markdown(summary.arms_table(comparison, on_set))]
        if on_set is comparison.sets[0]:
            paragraphs.append("\n".join(summary.legend(comparison)))
        paragraphs.append("\n".join(f"{label}: {finding}" for label, finding in findings(comparison, on_set)))
    return "\n\n".join(filter(None, paragraphs))


def _markdown(table: summary.Cells) -> str:
    return tabulate(table, "firstrow", "github", disable_numparse=True)


def _say(text: str) -> None:
    try:
        print(text.encode(errors="backslashreplace").decode(), flush=True)
    except BrokenPipeError:
        # The reader has had enough, as `head` soon has. The files are still wanted, and Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    _say(f"Wrote {path}")
