"""The single-turn environment, which is also the base of every other."""

from collections.abc import Sequence
from dataclasses import replace

from ..types import Answer, Criterion, Observation, Task
from .answers import answer_criterion, token_f1


class Environment:
    """The policy answers once. Override `step` to give it tools.

    One instance serves all episodes at once, so it keeps no state of any: `step` is given the episode's history.
    """

    stops: tuple[str, ...] = ()
    """Text that ends a turn, beside the model's own end-of-turn tokens."""
    max_new_tokens: int = 512
    """The length of an episode, unless `model.max_new_tokens` sets it."""
    remote: bool = False
    """Whether `step` waits on a network. Other rows then decode on, at the price of bit-for-bit repeatability."""

    def setup(self, tasks: Sequence[Task]) -> None:
        """Called once before the model loads, with the training and the held-out tasks."""

    def pose(self, task: Task) -> Task:
        """The task as the policy sees it and the judges grade it."""
        return task if task.rubric else replace(task, rubric=(answer_criterion(task),))

    def step(self, task: Task, turns: Sequence[str], last: bool) -> Observation | Answer:
        """Replies to the newest of the policy's `turns`, which come without their thinking.

        `last` says that the policy cannot write on, as it has ended its message or run out of tokens.
        """
        return Answer(turns[-1].strip())

    def verify(self, task: Task, criterion: Criterion, answer: str) -> float:
        """The verdict on a criterion that is marked `by_rule`."""
        return token_f1(answer, task.answers)
