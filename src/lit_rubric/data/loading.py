"""Tasks and passages from a file, the hub or the package."""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError
from ..types import Passage, Task
from . import questions, rubrics
from .fields import plain_name
from .sources import read_rows

_SCHEMAS: list[tuple[set[str], Any]] = [
    ({"prompt", "criterion"}, rubrics.TableRow),
    ({"prompt", "rubric"}, rubrics.Own),
    ({"prompt", "reward_model", "rubrics"}, rubrics.RubricHub),
    ({"prompt", "rubrics"}, rubrics.HealthBench),
    ({"prompt", "reward_model"}, questions.SearchR1),
    ({"prompt", "answers"}, rubrics.Own),
    ({"query", "rubric"}, rubrics.ResearchQA),
    ({"question", "rubric"}, rubrics.RaR),
    ({"question", "context"}, questions.HotpotQA),
    ({"question", "paragraphs"}, questions.MuSiQue),
    ({"question"}, questions.Question),
]


def _schema(names: Collection[str]) -> Any:
    return next((schema for columns, schema in _SCHEMAS if columns <= set(names)), None)


def load_tasks(source: str | Path) -> list[Task]:
    """Every task of a source, in its order."""
    tasks = []
    for place, row in read_rows(str(source), _schema):
        if not (schema := _schema([plain_name(name) for name in row])):
            raise InputError(f"{source}, {place}: unknown columns")
        try:
            task = schema.model_validate(row).task()
        except ValidationError as error:
            raise InputError(f"{source}, {place}: {error.errors()[0]['loc']}: {error.errors()[0]['msg']}") from error
        key = task.id or hashlib.sha256(json.dumps(task.messages).encode()).hexdigest()[:16]
        tasks.append(replace(task, id=key, rubric=tuple(item for item in task.rubric if not item.by_rule)))
    return tasks


def load_passages(source: str | Path) -> Iterator[Passage]:
    """A corpus's passages, read as they are asked for."""
    for _, row in read_rows(str(source), lambda names: "text" in names or "contents" in names):
        yield (questions.Contents if "contents" in row else questions.TitledText).model_validate(row).passage()
