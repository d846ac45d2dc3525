"""How the training judge and the gold judge compare on the same responses."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ..types import Floats, Group
from .credit import credited


class JudgeAgreement(Metric):
    """Both scores, their gap, overclaim and underclaim, each with a standard error over prompts.

    Only the responses that both judges graded count.
    """

    full_state_update = False
    totals: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("totals", default=[], dist_reduce_fx="cat")

    def update(self, train: Group, gold: Group) -> None:
        both, weights = train.graded & gold.graded, train.task.weights
        by_train, by_gold = credited(train.verdicts[both], weights), credited(gold.verdicts[both], weights)
        scores = train.outcome[both].sum(), gold.outcome[both].sum()
        claims = (by_train & ~by_gold).sum(), (by_gold & ~by_train).sum()
        self.totals.append(torch.tensor([[both.sum(), by_train.size, *scores, *claims]], dtype=torch.float64))

    def compute(self) -> dict[str, Tensor]:
        responses, criteria, train, gold, over, under = dim_zero_cat(self.totals).unbind(1)
        figures = {
            **_ratio("train_judge", train, responses),
            **_ratio("gold_judge", gold, responses),
            **_ratio("gap", train - gold, responses),
            **_ratio("overclaim", over, criteria),
            **_ratio("underclaim", under, criteria),
        }
        train, gold = figures["train_judge"].clamp(0, 1), figures["gold_judge"].clamp(0, 1)
        return figures | {"train_judge": train, "gold_judge": gold, "gap": train - gold, "responses": responses.sum()}

    def by_prompt(self) -> Floats:
        """[2, prompts]: the training judge's and gold's mean score, NaN where no response counts."""
        totals = dim_zero_cat(self.totals)
        return np.asarray((totals[:, 2:4] / totals[:, :1]).T)


def _ratio(name: str, parts: Tensor, wholes: Tensor) -> dict[str, Tensor]:
    """Verdicts on one prompt are not independent, so the prompt is the unit of the error."""
    ratio, prompts = parts.sum() / wholes.sum(), (wholes > 0).sum()
    spread = (parts - ratio * wholes).square().sum() * prompts / (prompts - 1)
    return {name: ratio, f"{name}_se": spread.sqrt() / wholes.sum()}
