"""A local judge that credits a response for implying a criterion's claim, by natural language inference."""

import re
from collections.abc import Sequence

import torch
from bm25s.stopwords import STOPWORDS_EN_PLUS

from .. import background
from ..errors import require
from ..types import Task
from .encoders import load_cross_encoder
from .text import claim, pieces, windows

_STOPWORDS = frozenset(STOPWORDS_EN_PLUS)
_WINDOW = 240
"""The most tokens of a sentence, and of a claim, in one pair. Such models read 512."""


class EntailmentJudge:
    """Scores each criterion by the probability that one of the response's sentences entails its claim.

    Args:
        nli_model: An NLI cross-encoder with a label named entailment, by hub id or folder.
        device: Where the model runs.
    """

    def __init__(self, nli_model: str = "cross-encoder/nli-deberta-v3-small", device: str = "cpu"):
        self.model, self.device = nli_model, device

    def __repr__(self) -> str:
        return f"EntailmentJudge({self.model!r})"

    def identity(self) -> dict[str, object]:
        return {"model": self.model}

    async def grade(self, task: Task, response: str) -> Sequence[float]:
        return await background.compute(lambda: self._grade(task, response))

    def _grade(self, task: Task, response: str) -> list[float]:
        encoder = load_cross_encoder(self.model, self.device)
        labels = {name.lower(): index for index, name in getattr(encoder.config, "id2label", {}).items()}
        require("entailment" in labels, f"{self.model} is no NLI model: none of its labels is named entailment")
        claims = [windows(claim(criterion.text), encoder.tokenizer, _WINDOW)[0] for criterion in task.rubric]
        said = pieces(response, encoder.tokenizer, _WINDOW)
        pairs = [(sentence, each) for each in dict.fromkeys(claims) for sentence in said if _related(sentence, each)]
        best = dict.fromkeys(claims, 0.0)
        if pairs:
            # A batch never mixes responses, since its shape changes the last bits of every row.
            logits = encoder.predict(pairs, activation_fn=torch.nn.Identity(), show_progress_bar=False)
            entailed = torch.as_tensor(logits).double().softmax(-1)[:, labels["entailment"]]
            for (_, each), probability in zip(pairs, entailed.tolist(), strict=True):
                best[each] = max(best[each], probability)
        return [best[each] for each in claims]


def _related(sentence: str, statement: str) -> bool:
    """Whether the two share a word's stem. To a small NLI model, "Good question." entails most true statements."""
    wanted = _stems(statement)
    return not wanted or not wanted.isdisjoint(_stems(sentence))


def _stems(text: str) -> set[str]:
    return {word.rstrip("s")[:4] for word in re.findall(r"[a-z0-9]+", text.lower()) if word not in _STOPWORDS}
