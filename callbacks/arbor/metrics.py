"""What ARBOR shows in TensorBoard."""

import numpy as np

from lit_rubric import StepOutput, is_flat

from .memory import Memory

TABLE_HEADER = ("rubric", "uses", "correlation", "groups of evidence", "low-variance streak")


def memory_metrics(memory: Memory) -> dict[str, float]:
    reasons = [retirement.reason for retirement in memory.retired]
    return {
        "arbor/drafts": len(memory.drafts),
        "arbor/common": len(memory.common),
        "arbor/admitted": memory.admitted,
        "arbor/refused": memory.refused,
        "arbor/promoted": memory.promoted,
        "arbor/merged": memory.merged,
        "arbor/retired_low_variance": reasons.count("low_variance"),
        "arbor/retired_low_correlation": reasons.count("low_correlation"),
    }


def signal_metrics(step: StepOutput) -> dict[str, float]:
    """How many groups taught nothing before the bonus and after it, and how much of the update they now drive."""
    scored = step["scored"]
    flat = [one for one in scored if is_flat(one.base)]
    all_wrong = [one for one in flat if one.group.graded.any() and np.nanmax(one.group.outcome) <= 0]
    total = sum(np.abs(one.advantage).sum() for one in step["kept"])
    rescued = sum(np.abs(one.advantage).sum() for one in step["kept"] if is_flat(one.base))
    return {
        "arbor/flat_before": len(flat) / len(scored),
        "arbor/flat_after": sum(is_flat(one.reward) for one in scored) / len(scored),
        "arbor/all_wrong_flat_before": len(all_wrong) / len(scored),
        "arbor/all_wrong_flat_after": sum(is_flat(one.reward) for one in all_wrong) / len(scored),
        "arbor/flat_advantage_share": float(rescued / total) if total else 0.0,
    }


def table_rows(memory: Memory) -> list[tuple[str, ...]]:
    """The common pool under `TABLE_HEADER`, highest correlation first."""
    return [
        (
            rubric.text,
            str(rubric.uses),
            f"{rubric.evidence.correlation:+.2f}" if rubric.evidence.groups else "untested",
            str(rubric.evidence.groups),
            str(rubric.low_variance_streak),
        )
        for rubric in sorted(memory.common, key=lambda rubric: -rubric.evidence.correlation)
    ]
