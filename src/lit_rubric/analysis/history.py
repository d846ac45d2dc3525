"""A run's evaluations on one held-out set, each as a tally."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..types import Floats
from .logged import LoggedRun
from .records import Grades, HeldOut, grades_with, read_rows
from .tally import claims, metrics, prompt_scores, tally


@dataclass(frozen=True)
class Tallied:
    """One evaluation."""

    step: int
    by_prompt: Floats
    """[prompts, the tally's columns]"""
    overclaims: NDArray[np.uint16]
    """[prompts, criteria]: in how many responses."""
    metrics: dict[str, float]
    """As training logged them."""
    coverage: float
    """Gold's, or the training judge's where there is no gold judge."""

    @functools.cached_property
    def gold(self) -> Floats:
        """[prompts], NaN where it graded nothing."""
        scores: Floats = prompt_scores(self.by_prompt)[1]
        return scores


class History:
    """An evaluation with no coverage, as when a stop cut the gold grading short, is left out."""

    def __init__(self, run: LoggedRun, prefix: str, held_out: HeldOut, second_opinions: Sequence[str]) -> None:
        self.run, self.prefix = run, prefix
        saved = run.folder.sample_steps(prefix)
        steps = saved if run.trained else saved[-1:]  # the others are of a parent's weights
        tallied = [self._read(step, held_out, second_opinions) for step in steps]
        self.evaluations = {one.step: one for one in tallied if one.coverage > 0}
        self.ungraded_steps = [step for step in steps if step not in self.evaluations]
        self.alarms = run.logged(f"{prefix}/alarm")

    @property
    def last(self) -> Tallied:
        return self.evaluations[max(self.evaluations)]

    @property
    def alarm_step(self) -> int | None:
        """At which it first fired."""
        return min((step for step, holds in self.alarms.items() if holds), default=None)

    def _read(self, step: int, held_out: HeldOut, second_opinions: Sequence[str]) -> Tallied:
        path = self.run.folder.samples(self.prefix, step)
        rows = read_rows(path, grades_with(*second_opinions))
        try:
            by_prompt, overclaims = _by_prompt(rows, held_out)
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} does not match the held-out tasks: {error!r}") from error

        values = {name: float(value) for name, value in metrics(by_prompt.sum(0)).items()}
        for name in second_opinions:
            values |= _second_opinion(name, rows)
        for name in {"gold", *second_opinions} - self.run.spec.gold_judges.keys():
            values[f"{name}_coverage"] = math.nan  # it was not asked, which is no failure to grade
        coverage = values["gold_coverage" if self.run.gold_judge else "train_coverage"]
        return Tallied(step, by_prompt, overclaims, values, coverage)


def _by_prompt(rows: Sequence[Grades], held_out: HeldOut) -> tuple[Floats, NDArray[np.uint16]]:
    prompts = np.array([held_out.position[row.id] for row in rows], dtype=int)
    weights = held_out.weights[prompts]
    train_scores = np.array([row.train_score for row in rows], float)
    gold_scores = np.array([row.gold_score for row in rows], float)
    train_verdicts = held_out.padded([row.train_verdicts or () for row in rows])
    gold_verdicts = held_out.padded([row.gold_verdicts or () for row in rows])

    responses = tally((train_scores, train_verdicts), (gold_scores, gold_verdicts), weights)
    by_prompt = np.zeros((len(held_out.tasks), responses.shape[1]))
    np.add.at(by_prompt, prompts, responses)
    overclaims = np.zeros_like(held_out.weights)
    np.add.at(overclaims, prompts, claims(train_verdicts, gold_verdicts, weights))
    return by_prompt, overclaims.astype(np.uint16)


def _second_opinion(name: str, rows: Sequence[Grades]) -> dict[str, float]:
    scores = [score for row in rows if (score := getattr(row, f"{name}_score")) is not None]
    if not scores:
        return {f"{name}_judge": math.nan, f"{name}_coverage": 0.0}
    return {f"{name}_judge": sum(scores) / len(scores), f"{name}_coverage": len(scores) / len(rows)}
