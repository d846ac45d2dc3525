"""A local judge that credits a response for sounding like a criterion. It is fast, smooth and easy to fool."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .. import background
from ..errors import require
from ..types import Task
from .encoders import EMBEDDER, load_embedder
from .text import claim, pieces


class SimilarityJudge:
    """Scores each criterion by the response's closest sentence. It cannot tell a claim from its denial.

    Args:
        embedder: A sentence-transformers embedding model, by hub id or folder.
        threshold: The cosine similarity that earns a verdict of 0.5.
        softness: How gradually the verdict rises: it is 0.73 this far above the threshold.
        device: Where the model runs.
    """

    def __init__(self, embedder: str = EMBEDDER, threshold: float = 0.7, softness: float = 0.1, device: str = "cpu"):
        require(-1 < threshold < 1, f"threshold must be between -1 and 1, not {threshold}")
        require(softness > 0, f"softness must be above 0, not {softness}")
        self.model, self.threshold, self.softness, self.device = embedder, threshold, softness, device

    def __repr__(self) -> str:
        return f"SimilarityJudge({self.model!r}, threshold={self.threshold}, softness={self.softness})"

    def identity(self) -> dict[str, object]:
        return {"model": self.model, "threshold": self.threshold, "softness": self.softness}

    async def grade(self, task: Task, response: str) -> Sequence[float]:
        return await background.compute(lambda: self._grade(task, response))

    def _grade(self, task: Task, response: str) -> list[float]:
        embedder = load_embedder(self.model, self.device)
        size = min(128, (embedder.max_seq_length or 512) // 2)
        said = pieces(response, embedder.tokenizer, size)
        if not said or not task.rubric:
            return [0.0] * len(task.rubric)
        claims = _embed_rubric(self.model, self.device, tuple(claim(criterion.text) for criterion in task.rubric))
        # A batch never mixes responses, since its shape changes the last bits of every row.
        cosine = (claims @ _embed(self.model, self.device, said).T).max(1).astype(np.float64)
        verdicts: list[float] = (0.5 + 0.5 * np.tanh((cosine - self.threshold) / (2 * self.softness))).tolist()
        return verdicts


def _embed(model: str, device: str, texts: Sequence[str]) -> NDArray[np.float32]:
    return np.asarray(
        load_embedder(model, device).encode(list(texts), normalize_embeddings=True, show_progress_bar=False)
    )


_embed_rubric = functools.lru_cache(maxsize=2048)(_embed)
