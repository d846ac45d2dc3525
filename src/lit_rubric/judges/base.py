"""The protocol that every judge follows."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ..types import Task


@runtime_checkable
class Judge(Protocol):
    async def grade(self, task: Task, response: str) -> Sequence[float] | None:
        """One verdict in [0, 1] for each criterion of `task.rubric`, or None if the response could not be graded.

        For a negative weight, 1 means that the fault is present. Raise `RunStopped` to end the run with a checkpoint.
        """
