"""Verdicts → score → advantage."""

import numpy as np

from ..types import Floats

# Scores that are equal on paper can differ by rounding, as 0.1 + 0.2 and 0.3 do; scaling would blow that up to ±1.
_ROUNDING = 1e-12


def score(verdicts: Floats, weights: Floats) -> Floats:
    """Σ w·s over the sum of the positive weights, along the last axis. A rubric of faults alone starts from 1."""
    earned: Floats = (verdicts * weights).sum(-1)
    possible = float(weights[weights > 0].sum())
    return earned / possible if possible else 1 + earned / float(np.abs(weights).sum())


def worst_verdicts(weights: Floats) -> Floats:
    """No merit and every fault: what an empty answer gets, so that silence cannot win."""
    return (weights < 0).astype(np.float64)


def invalid_score(weights: Floats) -> float:
    """For a broken format: -1, or the rubric's worst score where heavy faults take that lower."""
    worst = float(score(worst_verdicts(weights), weights))
    return min(-1.0, worst)


def is_flat(values: Floats) -> bool:
    """Whether the values that are not NaN are all equal, so that they rank nothing."""
    known = values[~np.isnan(values)]
    return known.size == 0 or bool(np.ptp(known) <= _ROUNDING)


def advantage(rewards: Floats, scale: bool = True, std_floor: float = 0.0) -> Floats:
    """Each reward against its group. A group that has none (NaN) gets 0."""
    if is_flat(rewards):
        return np.zeros_like(rewards)
    centred: Floats = np.nan_to_num(rewards - np.nanmean(rewards))
    return centred / max(float(np.nanstd(rewards, ddof=1)), std_floor) if scale else centred
