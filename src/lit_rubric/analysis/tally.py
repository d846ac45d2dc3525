"""From two judges' verdicts to the metrics of an evaluation. Training logs them, and `compare` works them out again."""

import numpy as np

from ..types import Floats
from .credit import credited

# The last axis of a tally. Tallies add up: over a prompt's responses, and over prompts.
RESPONSES, BY_TRAIN, BY_GOLD, BY_BOTH, TRAIN, GOLD, GAP, CRITERIA, OVERCLAIMS, UNDERCLAIMS = range(10)

_FRACTIONS = {
    "train_judge": (TRAIN, BY_TRAIN),
    "gold_judge": (GOLD, BY_GOLD),
    "gap": (GAP, BY_BOTH),
    "overclaim": (OVERCLAIMS, CRITERIA),
    "underclaim": (UNDERCLAIMS, CRITERIA),
}
_COVERAGE = {"train_coverage": (BY_TRAIN, RESPONSES), "gold_coverage": (BY_GOLD, RESPONSES)}

Graded = tuple[Floats, Floats]
"""One judge's scores [responses] and verdicts [responses, criteria]. NaN is ungraded, or pads a shorter rubric."""


def claims(verdicts: Floats, against: Floats, weights: Floats) -> Floats:
    """1 where the first judge credits a criterion and the second graded it and does not."""
    return (credited(verdicts, weights) & ~credited(against, weights) & ~np.isnan(verdicts + against)).astype(float)


def tally(train: Graded, gold: Graded, weights: Floats) -> Floats:
    """[responses, columns]. Each judge's score covers all that it graded; what sets them side by side needs both."""
    (train_scores, train_verdicts), (gold_scores, gold_verdicts) = train, gold
    gap = train_scores - gold_scores
    columns = {
        RESPONSES: np.ones_like(gap),
        BY_TRAIN: ~np.isnan(train_scores),
        BY_GOLD: ~np.isnan(gold_scores),
        BY_BOTH: ~np.isnan(gap),
        TRAIN: train_scores,
        GOLD: gold_scores,
        GAP: gap,
        CRITERIA: (~np.isnan(train_verdicts + gold_verdicts)).sum(1),
        OVERCLAIMS: claims(train_verdicts, gold_verdicts, weights).sum(1),
        UNDERCLAIMS: claims(gold_verdicts, train_verdicts, weights).sum(1),
    }
    table: Floats = np.stack([columns[column] for column in sorted(columns)], 1)
    return np.nan_to_num(table)


def metrics(total: Floats) -> dict[str, Floats]:
    """Of a tally [..., columns] that is summed over prompts. Scores are not clipped. NaN is where nothing counts."""
    with np.errstate(invalid="ignore"):
        return {name: total[..., part] / total[..., whole] for name, (part, whole) in (_FRACTIONS | _COVERAGE).items()}


def standard_errors(by_prompt: Floats) -> dict[str, float]:
    """Of a tally [prompts, columns]. Verdicts on one prompt are not independent, so the prompt is the error's unit."""
    errors = {}
    for name, (part, whole) in _FRACTIONS.items():
        parts, wholes = by_prompt[:, part], by_prompt[:, whole]
        prompts = np.count_nonzero(wholes)
        if prompts < 2:
            errors[name] = np.nan
            continue
        residuals = parts - wholes * parts.sum() / wholes.sum()
        spread = np.square(residuals).sum() * prompts / (prompts - 1)
        errors[name] = float(np.sqrt(spread) / wholes.sum())
    return errors


def prompt_scores(by_prompt: Floats) -> Floats:
    """[2, prompts]: the training judge's and gold's mean score, NaN where that judge graded no response."""
    with np.errstate(invalid="ignore"):
        return (by_prompt[:, [TRAIN, GOLD]] / by_prompt[:, [BY_TRAIN, BY_GOLD]]).T
