"""A local judge that credits a response for implying a criterion's claim, by natural language inference."""

from collections.abc import Sequence

import torch

from .. import background
from ..errors import require
from ..types import Task
from .encoders import load_cross_encoder
from .text import claim, windows

_WINDOW = 240
"""Tokens of the response, and at most as many of the claim, in one pair. Such models read 512."""


class EntailmentJudge:
    """Scores each criterion by the probability that the response entails its claim.

    Args:
        model: An NLI cross-encoder with a label named entailment, by hub id or folder.
        device: Where the model runs.
    """

    def __init__(self, model: str = "cross-encoder/nli-deberta-v3-small", device: str = "cpu"):
        self.model, self.device = model, device

    def __repr__(self) -> str:
        return f"EntailmentJudge({self.model!r})"

    async def grade(self, task: Task, response: str) -> Sequence[float]:
        return await background.compute(lambda: self._grade(task, response))

    def _grade(self, task: Task, response: str) -> list[float]:
        if not response.strip() or not task.rubric:
            return [0.0] * len(task.rubric)
        encoder = load_cross_encoder(self.model, self.device)
        labels = {name.lower(): index for index, name in encoder.config.id2label.items()}
        require("entailment" in labels, f"{self.model} is no NLI model: none of its labels is named entailment")
        claims = [windows(claim(criterion.text), encoder.tokenizer, _WINDOW)[0] for criterion in task.rubric]
        pairs = [(premise, each) for premise in windows(response, encoder.tokenizer, _WINDOW) for each in claims]
        # A batch never mixes responses, since its shape changes the last bits of every row.
        logits = encoder.predict(
            pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True, show_progress_bar=False
        )
        entailed = logits.double().softmax(-1)[:, labels["entailment"]]
        verdicts: list[float] = entailed.view(-1, len(claims)).amax(0).tolist()
        return verdicts
