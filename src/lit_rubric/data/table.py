"""Rows of one criterion each → tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..errors import InputError
from ..types import Criterion, Message, Task
from .fields import as_messages
from .rubrics import TableRow


@dataclass(slots=True)
class _TaskRows:
    where: str
    messages: tuple[Message, ...]
    ids: set[str] = field(default_factory=set)
    rubric: list[Criterion] = field(default_factory=list)


class CriterionTable:
    """Rows with one prompt are one task. A row with none continues the task above, as merged cells are saved."""

    def __init__(self) -> None:
        self._by_prompt: dict[tuple[tuple[str, str], ...], _TaskRows] = {}
        self._above: _TaskRows | None = None

    def add(self, row: TableRow, where: str) -> None:
        if prompt := tuple((turn.role, turn.content) for turn in row.prompt):
            if prompt not in self._by_prompt:
                self._by_prompt[prompt] = _TaskRows(where, as_messages(row.prompt))
            self._above = self._by_prompt[prompt]
        if self._above is None:
            raise InputError(f"{where}, field prompt: missing or empty, with no task above to continue")
        self._above.ids.add(row.id)
        self._above.rubric.append(row.build())

    def tasks(self) -> Iterator[tuple[str, Task]]:
        """Each task after the place of its first row."""
        for rows in self._by_prompt.values():
            ids = rows.ids - {""}
            task_id = ids.pop() if len(ids) == 1 else ""  # several ids number the rows, and not the tasks
            yield rows.where, Task(task_id, rows.messages, tuple(rows.rubric))
