"""How the training judge and the gold judge compare on the same responses."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ..types import Floats, Group
from .tally import BY_BOTH, metrics, prompt_scores, standard_errors, tally


class JudgeAgreement(Metric):
    """Both scores, their gap, overclaim and underclaim, each with a standard error over prompts.

    Each judge's score covers all that it graded. The others count the responses that both did.
    """

    full_state_update = False
    totals: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("totals", default=[], dist_reduce_fx="cat")

    def update(self, train: Group, gold: Group) -> None:
        responses = tally((train.outcome, train.verdicts), (gold.outcome, gold.verdicts), train.task.weights)
        self.totals.append(torch.from_numpy(responses.sum(0, keepdims=True)))

    def compute(self) -> dict[str, Tensor]:
        totals = np.asarray(dim_zero_cat(self.totals))
        errors = {f"{name}_se": error for name, error in standard_errors(totals).items()}
        values = {**metrics(totals.sum(0)), **errors, "responses": totals[:, BY_BOTH].sum()}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}

    def by_prompt(self) -> Floats:
        """[2, prompts]: the training judge's and gold's mean score, NaN where that judge graded nothing."""
        return prompt_scores(np.asarray(dim_zero_cat(self.totals)))
