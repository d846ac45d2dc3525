"""A run as its folder tells it: what it was, what it logged, and a tally of each evaluation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..run.folder import RunFolder
from ..types import Floats
from .records import Grades, HeldOut, read_rows
from .tally import GOLD, OVERCLAIMS, RESPONSES, UNDERCLAIMS, claims, figures, tally


class Run:
    """Its manifest and metrics, which are quick to read."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.steps = folder, folder.sample_steps("eval")
        try:
            manifest, self._metrics = folder.read_manifest(), folder.read_metrics()
            self.identity: dict[str, Any] = dict(manifest["identity"])
            self.settings: dict[str, Any] = manifest["settings"]
            self.seed: int = self.identity.pop("seed")
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder.path} has a damaged run.json or metrics.jsonl: {error!r}") from error
        self.gold_judge: str | None = self.identity.get("gold_judge")

    def __str__(self) -> str:
        return str(self.folder.path)

    def logged(self, tag: str) -> dict[int, float]:
        return {int(row["step"]): row[tag] for row in self._metrics if tag in row}

    @property
    def alarm(self) -> int | None:
        """The step at which it first fired."""
        return min((step for step, holds in self.logged("eval/alarm").items() if holds), default=None)

    @property
    def trained(self) -> bool:
        return bool(self.logged("time/step"))

    def is_twin_of(self, other: "Run") -> bool:
        """Whether they differ by seed at most."""
        return (self.identity, self.settings) == (other.identity, other.settings)


@dataclass(frozen=True)
class Evaluation:
    by_prompt: Floats
    """[prompts, 6]: the tally. Without a gold judge, the columns that need one are NaN."""
    overclaims: NDArray[np.uint16]
    """[prompts, criteria]: in how many responses."""

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        return {name: float(value) for name, value in figures(self.by_prompt.sum(0)).items()}


def read_evaluations(run: Run, held_out: HeldOut) -> dict[int, Evaluation]:
    """By step. One in which no response counts, as when a stop cut the gold grading short, is left out."""
    evaluations = {}
    for step in run.steps:
        path = run.folder.samples("eval", step)
        rows = read_rows(path, Grades)
        try:
            evaluation = _evaluation(rows, held_out, run.gold_judge is not None)
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} does not match the held-out tasks: {error!r}") from error
        if evaluation.by_prompt[:, RESPONSES].any():
            evaluations[step] = evaluation
    return evaluations


def _evaluation(rows: Sequence[Grades], held_out: HeldOut, has_gold: bool) -> Evaluation:
    prompts = np.array([held_out.position[row.id] for row in rows], dtype=int)
    weights = held_out.weights[prompts]
    train = np.array([r.train_score for r in rows], float), held_out.padded([r.train_verdicts or () for r in rows])
    gold = np.array([r.gold_score for r in rows], float), held_out.padded([r.gold_verdicts or () for r in rows])

    responses = tally(train, gold if has_gold else train, weights)
    by_prompt, overclaims = np.zeros((len(held_out.tasks), responses.shape[1])), np.zeros_like(held_out.weights)
    np.add.at(by_prompt, prompts, responses)
    np.add.at(overclaims, prompts, claims(train[1], gold[1], weights))
    if not has_gold:
        by_prompt[:, [GOLD, OVERCLAIMS, UNDERCLAIMS]] = np.nan
    return Evaluation(by_prompt, overclaims.astype(np.uint16))
