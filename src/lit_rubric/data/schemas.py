"""Which schema a row has, and what to say when it does not fit."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from ..errors import InputError
from .fields import Record, plain_name
from .questions import Contents, HotpotQA, MuSiQue, Question, SearchR1, TitleAndText
from .rubrics import HealthBench, Own, RaR, ResearchQA, RubricHub, TableRow

TaskRow = Own | TableRow | RubricHub | HealthBench | ResearchQA | RaR | Question | SearchR1
PassageRow = TitleAndText | Contents
R = TypeVar("R", bound=Record)


class Schemas(Generic[R]):
    """Schemas under the columns that mark them. The first whose columns are all there is the row's."""

    def __init__(self, by_columns: Mapping[tuple[str, ...], type[R]], expected: str) -> None:
        self._by_columns = {frozenset(columns): schema for columns, schema in by_columns.items()}
        self.expected = expected

    def find(self, names: Collection[str]) -> type[R] | None:
        for columns, schema in self._by_columns.items():
            if columns.issubset(names):
                return schema
        return None

    def parse(self, row: Any, where: str, fallback: type[R] | None = None) -> R:
        """A row that no schema claims is read as `fallback`, so that the error names the field that it lacks."""
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected an object with named fields, got {reprlib.repr(row)}")
        schema = self.find(_column_names(row)) or fallback
        if schema is None:
            fields = ", ".join(map(repr, row))
            raise InputError(f"{where}: expected {self.expected}, got the fields {fields[:200]}")
        try:
            return schema.model_validate(row)
        except ValidationError as error:
            raise InputError(f"{where}, {_first_fault(error)}") from error


def _column_names(row: dict[str, Any]) -> set[str]:
    names = set(map(plain_name, row))
    if isinstance(reward_model := row.get("reward_model"), dict):
        names.update(f"reward_model.{name}" for name, value in reward_model.items() if value is not None)
    return names


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    field = " ".join(path.lstrip(".").split())  # on one line, whatever a column is called
    layout = "" if error.title in (Own.__name__, TableRow.__name__) else f" (read as a {error.title} row)"
    match fault["type"]:
        case "missing":
            return f"field {field}: missing or empty{layout}"
        case "extra_forbidden":
            return f"field {field}: unknown; a criterion has criterion, weight, protected and category"
    problem = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"field {field}: {problem}; got {reprlib.repr(fault['input'])}{layout}"


TASKS = Schemas[TaskRow](
    {
        ("prompt", "rubric"): Own,
        ("prompt", "criterion"): TableRow,
        ("prompt", "reward_model.rubrics"): RubricHub,
        ("prompt", "rubrics"): HealthBench,
        ("prompt", "reward_model.ground_truth"): SearchR1,
        ("prompt", "answers"): Own,
        ("query", "rubric"): ResearchQA,
        ("question", "rubric"): RaR,
        ("question", "context"): HotpotQA,
        ("question", "paragraphs"): MuSiQue,
        ("question", "answer"): Question,
        ("question", "answers"): Question,
        ("question", "golden_answers"): Question,
    },
    expected="prompt and rubric, prompt and criterion, question and answer, or a supported data set's fields",
)
PASSAGES = Schemas[PassageRow]({("text",): TitleAndText, ("contents",): Contents}, expected="text or contents")
