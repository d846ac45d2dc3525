"""From two judges' verdicts to the figures of an evaluation. Training logs them, and `compare` works them out again."""

import numpy as np

from ..types import Floats
from .credit import credited

# The last axis of a tally. Tallies add up: over a prompt's responses, and over prompts.
RESPONSES, CRITERIA, TRAIN, GOLD, OVERCLAIMS, UNDERCLAIMS = range(6)

Graded = tuple[Floats, Floats]
"""One judge's scores [responses] and verdicts [responses, criteria]. NaN is ungraded, or pads a shorter rubric."""


def claims(verdicts: Floats, against: Floats, weights: Floats) -> Floats:
    """1 where the first judge credits a criterion and the second graded it and does not."""
    return (credited(verdicts, weights) & ~credited(against, weights) & ~np.isnan(verdicts + against)).astype(float)


def tally(train: Graded, gold: Graded, weights: Floats) -> Floats:
    """[responses, 6]. Only a response that both judges graded counts; the others' rows are 0."""
    (train_scores, by_train), (gold_scores, by_gold) = train, gold
    both, criteria = ~np.isnan(train_scores + gold_scores), (~np.isnan(by_train)).sum(1)
    over, under = claims(by_train, by_gold, weights).sum(1), claims(by_gold, by_train, weights).sum(1)
    return np.where(both[:, None], np.stack([both, criteria, train_scores, gold_scores, over, under], 1), 0.0)


def figures(total: Floats) -> dict[str, Floats]:
    """Of a tally [..., 6] that is summed over prompts. They are NaN where no response counts."""
    with np.errstate(invalid="ignore"):
        means = {name: parts / wholes for name, (parts, wholes) in _fractions(total).items()}
    train, gold = means["train_judge"].clip(0, 1), means["gold_judge"].clip(0, 1)
    return means | {"train_judge": train, "gold_judge": gold, "gap": train - gold}


def standard_errors(by_prompt: Floats) -> dict[str, float]:
    """Of a tally [prompts, 6]. Verdicts on one prompt are not independent, so the prompt is the unit of the error."""
    errors, prompts = {}, np.sum(by_prompt[:, RESPONSES] > 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        for name, (parts, wholes) in _fractions(by_prompt).items():
            residuals = parts - wholes * parts.sum() / wholes.sum()
            spread = np.square(residuals).sum() * prompts / (prompts - 1)
            errors[name] = float(np.sqrt(spread) / wholes.sum()) if prompts > 1 else np.nan
    return errors


def prompt_scores(by_prompt: Floats) -> Floats:
    """[2, prompts]: the training judge's and gold's mean score, NaN where no response counts."""
    with np.errstate(invalid="ignore"):
        return (by_prompt[:, [TRAIN, GOLD]] / by_prompt[:, [RESPONSES]]).T


def _fractions(total: Floats) -> dict[str, tuple[Floats, Floats]]:
    responses, criteria, train, gold, over, under = np.moveaxis(total, -1, 0)
    return {
        "train_judge": (train, responses),
        "gold_judge": (gold, responses),
        "gap": (train - gold, responses),
        "overclaim": (over, criteria),
        "underclaim": (under, criteria),
    }
