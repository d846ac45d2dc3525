"""Sends answers to a judge, and gathers the verdicts into groups."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from .. import background
from ..errors import require
from ..judges.base import Judge
from ..judges.ledger import charged_to, current_account
from ..types import Answer, Criterion, Floats, Group, Task
from .reward import score, worst_verdicts

Verify = Callable[[Task, Criterion, str], float]
_ROUNDING = 1e-5


class Grading:
    """One batch's grading, under way in the background. Identical answers to a task are graded once.

    Without `verify`, the judge grades the criteria that are marked `by_rule` too.
    """

    def __init__(self, judge: Judge | None, verify: Verify | None = None, account: str | None = "train") -> None:
        self._judge, self._verify = judge, verify
        self._account = account or current_account().name
        self._verdicts: dict[tuple[str, str], Future[Floats]] = {}

    def submit(self, task: Task, answer: Answer) -> Future[Floats]:
        key = task.id, answer.text if answer.valid else ""
        if key not in self._verdicts:
            with charged_to(self._account):
                self._verdicts[key] = background.submit(self._grade(task, key[1]))
        return self._verdicts[key]

    async def verdicts(self, task: Task, answer: Answer) -> Floats:
        return await asyncio.wrap_future(self.submit(task, answer))

    def results(self, task: Task, answers: Sequence[Answer]) -> tuple[Floats, Floats]:
        """Waits for the verdicts, and gives them with their scores on the full rubric."""
        try:
            verdicts = np.stack([background.wait(self.submit(task, answer)) for answer in answers])
        except BaseException:
            self.cancel()  # or a local judge would work through the rest when the thread next waits
            raise
        return verdicts, score(verdicts, task.weights)

    def all_results(self, tasks: Sequence[Task], answers: Sequence[Sequence[Answer]]) -> list[tuple[Floats, Floats]]:
        """Of several tasks, whose answers are all sent before any is waited for."""
        for task, of_task in zip(tasks, answers, strict=True):
            for answer in of_task:
                self.submit(task, answer)
        return [self.results(task, of_task) for task, of_task in zip(tasks, answers, strict=True)]

    def cancel(self) -> None:
        for future in self._verdicts.values():
            future.cancel()

    def arrived(self) -> list[tuple[str, str, list[float]]]:
        """The verdicts so far, for a checkpoint."""
        arrived = []
        for (task_id, text), future in self._verdicts.items():
            has_a_result = future.done() and not future.cancelled() and not future.exception()
            if has_a_result and not np.isnan(future.result()).any():
                arrived.append((task_id, text, future.result().tolist()))
        return arrived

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
            reply = await _ask(self._judge, replace(task, rubric=tuple(task.rubric[i] for i in judged)), text)
            if reply is None:
                return verdicts
            require(
                np.shape(reply) == (len(judged),),
                f"{type(self._judge).__name__} must give {len(judged)} verdicts, one per criterion, not {reply!r:.80}.",
            )
            verdicts[judged] = reply
        for i, criterion in enumerate(task.rubric):
            if criterion.by_rule and self._verify:
                verdicts[i] = self._verify(task, criterion, text)
        in_range = verdicts.clip(0, 1)
        is_rounding = np.abs(verdicts - in_range) <= _ROUNDING
        require(is_rounding.all(), f"Task {task.id} got verdicts outside [0, 1]: {verdicts}.")
        return in_range


async def _ask(judge: Judge, task: Task, text: str) -> Sequence[float] | None:
    if inspect.iscoroutinefunction(judge.grade):
        return await judge.grade(task, text)
    # A plain function would hold up the event loop, and every other judge with it.
    reply: Any = await background.compute(lambda: judge.grade(task, text))
    verdicts: Sequence[float] | None = await reply if inspect.isawaitable(reply) else reply
    return verdicts


def regrade(groups: Sequence[Group], judge: Judge, account: str | None = None) -> tuple[Group, ...]:
    """The same episodes as another judge sees them. Its API calls are charged to `account`, by default the caller's."""
    answers = [[episode.answer for episode in group.episodes] for group in groups]
    results = Grading(judge, account=account).all_results([group.task for group in groups], answers)
    return tuple(replace(group, verdicts=v, outcome=o) for group, (v, o) in zip(groups, results, strict=True))
