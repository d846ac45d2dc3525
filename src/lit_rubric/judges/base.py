"""The protocol that every judge follows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..types import Task


class Judge(ABC):
    """Any class with a `grade` method. With a typing.Protocol, configs would demand these exact annotations too."""

    @abstractmethod
    async def grade(self, task: Task, response: str) -> Sequence[float] | None:
        """One verdict in [0, 1] for each criterion of `task.rubric`, or None if the response could not be graded.

        For a negative weight, 1 means that the fault is present. Raise `RunStopped` to end the run with a checkpoint.
        """

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "grade") if cls is Judge else NotImplemented
