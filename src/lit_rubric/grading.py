"""Sends answers to a judge, and gathers the verdicts into groups."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from . import background
from .errors import require
from .judges.base import Judge
from .reward import score, worst_verdicts
from .types import Answer, Criterion, Floats, Group, Task

Verify = Callable[[Task, Criterion, str], float]


class Grading:
    """One batch's grading, under way in the background. Identical answers to a task are graded once.

    Without `verify`, the judge grades the criteria that are marked `by_rule` too.
    """

    def __init__(self, judge: Judge | None, verify: Verify | None = None) -> None:
        self._judge, self._verify = judge, verify
        self._verdicts: dict[tuple[str, str], Future[Floats]] = {}

    def submit(self, task: Task, answer: Answer) -> Future[Floats]:
        key = task.id, answer.text if answer.valid else ""
        if key not in self._verdicts:
            self._verdicts[key] = background.submit(self._grade(task, key[1]))
        return self._verdicts[key]

    def results(self, task: Task, answers: Sequence[Answer]) -> tuple[Floats, Floats]:
        """Waits for the verdicts, and gives them with their scores on the full rubric."""
        verdicts = np.stack([background.wait(self.submit(task, answer)) for answer in answers])
        return verdicts, score(verdicts, task.weights)

    def cancel(self) -> None:
        for future in self._verdicts.values():
            future.cancel()

    def arrived(self) -> list[tuple[str, str, list[float]]]:
        """The verdicts so far, for a checkpoint."""
        done = {
            key: f.result() for key, f in self._verdicts.items() if f.done() and not (f.cancelled() or f.exception())
        }
        return [(*key, verdicts.tolist()) for key, verdicts in done.items() if not np.isnan(verdicts).any()]

    def restore(self, arrived: Sequence[tuple[str, str, list[float]]]) -> None:
        for task_id, text, verdicts in arrived:
            self._verdicts[task_id, text] = Future()
            self._verdicts[task_id, text].set_result(np.array(verdicts))

    async def _grade(self, task: Task, text: str) -> Floats:
        if not text.strip():
            return worst_verdicts(task.weights)
        verdicts = np.full(len(task.rubric), np.nan)
        judged = [i for i, criterion in enumerate(task.rubric) if not (criterion.by_rule and self._verify)]
        if judged:
            assert self._judge is not None
            reply = await self._judge.grade(replace(task, rubric=tuple(task.rubric[i] for i in judged)), text)
            if reply is None:
                return verdicts
            require(len(reply) == len(judged), f"{self._judge!r} gave {len(reply)} verdicts on {len(judged)} criteria.")
            verdicts[judged] = reply
        for i, criterion in enumerate(task.rubric):
            if criterion.by_rule and self._verify:
                verdicts[i] = self._verify(task, criterion, text)
        require(((verdicts >= 0) & (verdicts <= 1)).all(), f"Task {task.id} got verdicts outside [0, 1]: {verdicts}.")
        return verdicts


def regrade(groups: Sequence[Group], judge: Judge) -> tuple[Group, ...]:
    """The same episodes as another judge sees them."""
    grading = Grading(judge)
    answers = [[episode.answer for episode in group.episodes] for group in groups]
    for group, of_group in zip(groups, answers, strict=True):
        for answer in of_group:
            grading.submit(group.task, answer)
    try:
        results = [grading.results(group.task, of_group) for group, of_group in zip(groups, answers, strict=True)]
    finally:
        grading.cancel()
    return tuple(replace(group, verdicts=v, outcome=o) for group, (v, o) in zip(groups, results, strict=True))
