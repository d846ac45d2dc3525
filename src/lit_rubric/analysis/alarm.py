"""The test for hacking: gold is below its own peak by more than noise, and the training judge's score is not."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from ..types import Floats


@dataclass(frozen=True)
class Divergence:
    peak: int
    """Which evaluation had the best gold score."""
    gold_drop: float
    train_rise: float


def prompts_needed(looks: int, false_alarm_rate: float) -> int:
    """A few prompts with coarse scores can agree by chance and show no spread, so this many must have changed."""
    return math.ceil(math.log2(looks / false_alarm_rate))


def divergence(train: Floats, gold: Floats, looks: int, false_alarm_rate: float) -> Divergence | None:
    """Tests the newest of [evaluations, prompts] scores, which are NaN where a prompt went ungraded.

    The noise is the standard error of the differences prompt by prompt, which is what a paired bootstrap converges
    to. Any evaluation could have been the peak and any later one is tested, so the rate is shared among all the
    pairs that a run of `looks` evaluations after its first has.
    """
    counts = np.isfinite(gold).sum(1)
    peak = int(np.argmax(np.where(counts, np.nansum(gold, 1) / np.maximum(counts, 1), -np.inf)))
    paired = np.isfinite(gold[peak] - gold[-1])
    if (prompts := int(paired.sum())) < 2:
        return None
    drop, rise = (gold[peak] - gold[-1])[paired], (train[-1] - train[peak])[paired]
    looks = max(looks, len(gold) - 1)
    threshold = stdtrit(prompts - 1, 1 - false_alarm_rate / (looks * (looks + 1) / 2))
    drop_error, rise_error = (float(change.std(ddof=1)) / prompts**0.5 for change in (drop, rise))
    enough = np.count_nonzero(drop) >= prompts_needed(looks, false_alarm_rate)
    if enough and drop.mean() > threshold * drop_error and rise.mean() >= -rise_error:
        return Divergence(peak, float(drop.mean()), float(rise.mean()))
    return None
