"""The schemas of tasks that are graded on a rubric."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from ..types import Criterion, Task
from .fields import Answers, Chat, Label, Record, Text, Weight, as_messages


class _OwnCriterion(Record):
    criterion: Text
    weight: Weight = Field(1.0, validation_alias=AliasChoices("weight", "points"))
    protected: bool = False
    category: Label = ""

    def build(self) -> Criterion:
        return Criterion(self.criterion, self.weight, self.protected, self.category)


class _ListedCriterion(_OwnCriterion, extra="forbid"):
    """A misspelt `weight` must not pass for the default."""


def _as_criterion(value: Any) -> Any:
    return {"criterion": value} if isinstance(value, str) else value


class Own(Record):
    id: Label = ""
    prompt: Chat
    rubric: tuple[Annotated[_ListedCriterion, BeforeValidator(_as_criterion)], ...] = ()
    answers: Answers = ()

    def task(self) -> Task:
        return Task(self.id, as_messages(self.prompt), tuple(item.build() for item in self.rubric), self.answers)


class TableRow(_OwnCriterion):
    """One criterion of a task. The loader joins the rows that share a prompt."""

    id: Label = ""
    prompt: Chat

    def task(self) -> Task:
        return Task(self.id, as_messages(self.prompt), (self.build(),))


class _RubricHubCriterion(Record):
    criterion: Text
    points: Weight
    verifier: str | None = Field(None, validation_alias=AliasPath("tags", "verifier"))


class RubricHub(Record):
    prompt: Chat
    rubrics: list[_RubricHubCriterion] = Field(validation_alias=AliasPath("reward_model", "rubrics"))

    def task(self) -> Task:
        rubric = (Criterion(item.criterion, item.points, by_rule=item.verifier == "rule") for item in self.rubrics)
        return Task("", as_messages(self.prompt), tuple(rubric))


class _HealthBenchCriterion(_OwnCriterion):
    tags: tuple[str, ...] = ()


class HealthBench(Record):
    prompt_id: Label = ""
    prompt: Chat
    rubrics: list[_HealthBenchCriterion]

    def task(self) -> Task:
        return Task(self.prompt_id, as_messages(self.prompt), tuple(item.build() for item in self.rubrics))


class _ResearchQACriterion(Record):
    rubric_item: Text


class ResearchQA(Record):
    id: Label = ""
    query: Chat
    rubric: list[_ResearchQACriterion]

    def task(self) -> Task:
        return Task(self.id, as_messages(self.query), tuple(Criterion(item.rubric_item) for item in self.rubric))


class _RaRCriterion(Record):
    description: Text
    weight: Weight


class RaR(Record):
    question: Chat
    rubric: list[_RaRCriterion]

    def task(self) -> Task:
        rubric = (Criterion(item.description, item.weight) for item in self.rubric)
        return Task("", as_messages(self.question), tuple(rubric))
