"""The rows that a run saves for a held-out set, read back."""

import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar, cast

import msgspec
import numpy as np

from ..errors import InputError
from ..types import Floats, Task

Record = TypeVar("Record")


class Grades(msgspec.Struct, kw_only=True):
    """A response's row without its text, which is most of a file and which the decoder then skips."""

    id: str
    train_score: float | None
    train_verdicts: list[float] | None
    gold_score: float | None = None
    gold_verdicts: list[float] | None = None


class Response(Grades):
    response: str
    truncated: bool
    transcript: str | None = None


@functools.cache
def grades_with(*judges: str) -> type[Grades]:
    """With those judges' scores too."""
    scores = [(f"{name}_score", float | None, None) for name in judges]
    return cast(type[Grades], msgspec.defstruct("Grades", scores, bases=(Grades,), kw_only=True))


def read_rows(path: Path, kind: type[Record]) -> list[Record]:
    try:
        content = path.read_bytes()
        try:
            return msgspec.json.Decoder(kind).decode_lines(content)
        except msgspec.DecodeError:  # it refuses a lone surrogate, which the slower json module reads
            return [msgspec.convert(json.loads(line), kind) for line in content.splitlines()]
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


class HeldOut:
    """The held-out tasks, with their rubrics laid out as one array."""

    def __init__(self, path: Path) -> None:
        self.tasks = read_rows(path, Task)
        self.position = {task.id: number for number, task in enumerate(self.tasks)}
        self.width = max((len(task.rubric) for task in self.tasks), default=0)

    @functools.cached_property
    def weights(self) -> Floats:
        return self.padded([task.weights.tolist() for task in self.tasks])

    def padded(self, rows: Sequence[Sequence[float]]) -> Floats:
        """[rows, criteria of the longest rubric], with NaN after each row's end."""
        filled = np.arange(self.width) < np.array([len(row) for row in rows])[:, None]
        array = np.full(filled.shape, np.nan)
        array[filled] = np.fromiter(itertools.chain.from_iterable(rows), float)
        return array
