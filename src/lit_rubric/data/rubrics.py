"""The schemas of tasks that are graded on a rubric. A task with no id of its own gets one from the loader."""

from functools import partial
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from ..types import Criterion, Task
from .fields import WEIGHT_NAMES, Answers, Conversation, Flag, Label, Record, Text, Weight, as_messages
from .questions import TitleAndText


class _OwnCriterion(Record):
    criterion: Text
    weight: Weight = Field(1.0, validation_alias=AliasChoices(*WEIGHT_NAMES))
    protected: Flag = False
    category: Label = ""

    def build(self) -> Criterion:
        return Criterion(self.criterion, self.weight, self.protected, self.category)


class _ListedCriterion(_OwnCriterion, extra="forbid"):
    """Refuses unknown fields, or a misspelt `weight` would pass for the default."""


class _ListedPassage(TitleAndText):
    text: Text


def _named(field: str, value: Any) -> Any:
    return {field: value} if isinstance(value, str) else value


_CriterionOrText = Annotated[_ListedCriterion, BeforeValidator(partial(_named, "criterion"))]
_PassageOrText = Annotated[_ListedPassage, BeforeValidator(partial(_named, "text"))]


class Own(Record, extra="allow"):
    id: Label = ""
    prompt: Conversation
    rubric: list[_CriterionOrText] = Field(default_factory=list)
    answers: Answers = ()
    passages: list[_PassageOrText] = Field(default_factory=list)

    def task(self) -> Task:
        rubric = tuple(item.build() for item in self.rubric)
        passages = tuple(item.passage() for item in self.passages)
        return Task(self.id, as_messages(self.prompt), rubric, self.answers, passages)


class TableRow(_OwnCriterion, extra="allow"):
    id: Label = ""
    prompt: Conversation = Field(default_factory=list)


class _RubricHubCriterion(Record):
    criterion: Text = ""
    points: Weight
    verifier: str | None = Field(None, validation_alias=AliasPath("tags", "verifier"))


class RubricHub(Record):
    prompt: Conversation
    rubrics: list[_RubricHubCriterion] = Field(validation_alias=AliasPath("reward_model", "rubrics"))

    def task(self) -> Task:
        rubric = (Criterion(item.criterion, item.points, by_rule=item.verifier == "rule") for item in self.rubrics)
        return Task("", as_messages(self.prompt), tuple(rubric))


class _HealthBenchCriterion(Record):
    criterion: Text
    points: Weight
    tags: tuple[str, ...] = ()

    @property
    def axis(self) -> str:
        return next((tag.removeprefix("axis:") for tag in self.tags if tag.startswith("axis:")), "")


class HealthBench(Record):
    prompt_id: Label = ""
    prompt: Conversation
    rubrics: list[_HealthBenchCriterion]

    def task(self) -> Task:
        rubric = (Criterion(item.criterion, item.points, category=item.axis) for item in self.rubrics)
        return Task(self.prompt_id, as_messages(self.prompt), tuple(rubric))


class _ResearchQACriterion(Record):
    rubric_item: Text


class ResearchQA(Record):
    id: Label = ""
    query: Conversation
    rubric: list[_ResearchQACriterion]

    def task(self) -> Task:
        return Task(self.id, as_messages(self.query), tuple(Criterion(item.rubric_item) for item in self.rubric))


class _RaRCriterion(Record):
    description: Text
    weight: Weight


class RaR(Record):
    """Its `reference_answer` is a worked answer, which token F1 could not use."""

    question: Conversation
    rubric: list[_RaRCriterion]

    def task(self) -> Task:
        rubric = (Criterion(item.description, item.weight) for item in self.rubric)
        return Task("", as_messages(self.question), tuple(rubric))
