"""Tasks and passages from a file, the hub or the package."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from ..errors import require
from ..types import Criterion, Passage, Task
from .rubrics import Own, TableRow
from .schemas import PASSAGES, TASKS, TaskRow
from .sources import Rows, numbered, read_rows
from .table import CriterionTable

MAX_CRITERIA = 500

log = logging.getLogger(__name__)


def load_tasks(source: str | Path) -> list[Task]:
    """Every gradable task of a source, in its order, each under an id that no other has.

    A source is a JSONL, JSON, Parquet or CSV file, `hf://datasets/OWNER/NAME/FILE`, `OWNER/NAME[/config]:split` or
    `builtin:NAME`. Its columns say which schema it has.
    """
    return _tasks(read_rows(str(source), TASKS), str(source))


def tasks_from_rows(rows: Iterable[Any], source: str) -> list[Task]:
    """The same from rows in memory. `source` names them in messages."""
    return _tasks(numbered(map(dict, rows), source), source)


def _tasks(rows: Rows, source: str) -> list[Task]:
    left_out: Counter[str] = Counter()
    tasks = _distinct([task for read in _read_tasks(rows, source) if (task := _gradable(read, left_out))], left_out)
    counts = ", ".join(f"{what}: {count:,}" for what, count in left_out.items() if count)
    require(tasks, f"{source}: holds no tasks" + (f" after leaving out {counts}" if counts else ""))
    if counts:
        log.info("%s: kept %s tasks; left out %s", source, f"{len(tasks):,}", counts)
    return tasks


def load_passages(source: str | Path) -> Iterator[Passage]:
    """A corpus's passages that have any text, read as they are asked for."""
    found = False
    for where, row in read_rows(str(source), PASSAGES):
        passage = PASSAGES.parse(row, where).passage()
        if passage.title or passage.text:
            found = True
            yield passage
    require(found, f"{source}: holds no passages")


def _read_tasks(rows: Rows, source: str) -> Iterator[Task]:
    table = CriterionTable()
    ignored: set[str] = set()
    record: TaskRow | None = None
    for where, row in rows:
        record = TASKS.parse(row, where, fallback=type(record) if record else None)
        ignored.update(record.model_extra or ())
        if isinstance(record, TableRow):
            table.add(record, where)
        else:
            yield _checked(record.task(), where, own=isinstance(record, Own))
    for where, task in table.tasks():
        yield _checked(task, where, own=True)
    if ignored := ignored - {""}:
        log.warning("%s: ignored the unknown columns %s", source, ", ".join(sorted(ignored)))


def _checked(task: Task, where: str, own: bool) -> Task:
    """Users can mend their own task if it has nothing to grade. A published one is left out instead."""
    size = len(task.rubric)
    require(size <= MAX_CRITERIA, f"{where}, field rubric: {size:,} criteria are over the limit of {MAX_CRITERIA}")
    if own:
        require(task.rubric or task.answers, f"{where}, field rubric: missing or empty, and there are no answers")
        require(not task.rubric or _has_weight(task.rubric), f"{where}, field weight: the task's weights are all 0")
    return task


def _has_weight(rubric: tuple[Criterion, ...]) -> bool:
    return any(criterion.weight for criterion in rubric)


def _gradable(task: Task, left_out: Counter[str]) -> Task | None:
    left_out["criteria that only a rule can grade"] += sum(item.by_rule for item in task.rubric)
    left_out["blank criteria"] += sum(not (item.text or item.by_rule) for item in task.rubric)
    rubric = tuple(item for item in task.rubric if item.text and not item.by_rule)
    if not (_has_weight(rubric) or task.answers):
        left_out["tasks with nothing to grade"] += 1
        return None
    return replace(task, id=task.id or _digest(task.messages), rubric=rubric)


def _distinct(tasks: list[Task], left_out: Counter[str]) -> list[Task]:
    """Tasks that share an id all get a suffix from their content, so that none depends on which came first."""
    uses = Counter(task.id for task in tasks)
    contents = [_content_digest(task) if uses[task.id] > 1 else "" for task in tasks]
    distinct = {(task.id, content): task for task, content in zip(tasks, contents, strict=True)}
    left_out["repeated tasks"] += len(tasks) - len(distinct)
    uses = Counter(task.id for task in distinct.values())
    return [
        replace(task, id=f"{task.id}-{content}") if uses[task.id] > 1 else task
        for (_, content), task in distinct.items()
    ]


def _content_digest(task: Task) -> str:
    rubric, passages = sorted(map(astuple, task.rubric)), sorted(map(astuple, task.passages))
    return _digest([task.messages, rubric, sorted(task.answers), passages])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
