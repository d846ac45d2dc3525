"""A comparison for other programs: JSON and CSV."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from ..files import spreadsheet_text
from .comparison import Comparison, SetComparison

JSON_FORMAT = 1


def as_json(comparison: Comparison) -> bytes:
    sets = [_set_entry(on_set) for on_set in comparison.sets]
    content = {
        "format": JSON_FORMAT,
        "gold_judge": str(comparison.gold_judge) if comparison.gold_judge else None,
        **{key: sets[0][key] for key in ("prompts", "window", "arms")},
        "held_out": sets,
        "notes": comparison.notes,
    }
    with_nulls = json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no NaN
    return json.dumps(with_nulls, indent=2).encode() + b"\n"


def as_csv(comparison: Comparison) -> bytes:
    """A row per held-out set and run."""
    rows = [row for on_set in comparison.sets for row in _rows(on_set)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")  # by that mark Excel knows the encoding


def _set_entry(on_set: SetComparison) -> dict[str, Any]:
    return {
        "name": on_set.name,
        "fingerprint": on_set.fingerprint,
        "prompts": len(on_set.held_out.tasks),
        "window": on_set.window.steps,
        "arms": [asdict(arm, dict_factory=_with_documented_keys) for arm in on_set.results],
    }


def _with_documented_keys(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {"figures" if key == "metrics" else key: value for key, value in fields}


def _rows(on_set: SetComparison) -> Iterator[dict[str, Any]]:
    for arm, result in zip(on_set.arms, on_set.results, strict=True):
        difference = result.difference
        versus = {
            "arm_minus_baseline": difference and difference.mean,
            "arm_interval_low": difference and difference.interval[0],
            "arm_interval_high": difference and difference.interval[1],
            "arm_checkpoints_won": difference and difference.won,
            "arm_checkpoints": difference and difference.checkpoints,
        }
        for history, run in zip(arm.seeds, result.runs, strict=True):
            in_window = on_set.window.evaluations(history)
            yield {
                "held_out": on_set.name,
                "arm": arm.label,
                "run": run.path,
                "seed": run.seed,
                "trained": arm.trained,
                "forked_at": run.forked_at,
                "last_step": run.last_step,
                "window_first": in_window[0].step,
                "window_last": in_window[-1].step,
                "peak_step": run.peak_step,
                "alarm_step": run.alarm_step,
                **run.metrics,
                **versus,
            }


def _cell(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return None
    return spreadsheet_text(value) if isinstance(value, str) else value
