"""The schemas of questions with short answers, and of the passages to search for them."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from ..types import Message, Passage, Task
from .fields import Answers, Chat, Label, Record, Text, as_messages


class Question(Record):
    """Bamboogle and FlashRAG."""

    id: Label = Field("", validation_alias=AliasChoices("id", "_id"))
    question: Chat
    answers: Answers = Field(validation_alias=AliasChoices("answer", "golden_answers", "answers"))

    def task(self) -> Task:
        return Task(self.id, as_messages(self.question), answers=self.answers)


def _as_pairs(context: Any) -> Any:
    if isinstance(context, dict):
        return list(zip(context["title"], context["sentences"], strict=True))
    return context


class HotpotQA(Question):
    context: Annotated[list[tuple[str, list[str]]], BeforeValidator(_as_pairs)]

    def task(self) -> Task:
        passages = (Passage(title, " ".join(" ".join(sentences).split())) for title, sentences in self.context)
        return Task(self.id, as_messages(self.question), answers=self.answers, passages=tuple(passages))


class _Paragraph(Record):
    title: Label = ""
    paragraph_text: str = ""


class MuSiQue(Question):
    answer_aliases: Answers = ()
    answerable: bool = True
    paragraphs: list[_Paragraph]

    def task(self) -> Task:
        passages = tuple(Passage(item.title, item.paragraph_text) for item in self.paragraphs)
        return Task(self.id, as_messages(self.question), answers=self.answers + self.answer_aliases, passages=passages)


class SearchR1(Record):
    prompt: Chat
    answers: Answers = Field(
        validation_alias=AliasChoices(
            AliasPath("reward_model", "ground_truth", "target"), AliasPath("reward_model", "ground_truth")
        )
    )

    def task(self) -> Task:
        question = self.prompt[-1].content.split("Question:", 1)[-1].strip()
        return Task("", (Message(role="user", content=question),), answers=self.answers)


class TitledText(Record):
    title: Label = ""
    text: Text

    def passage(self) -> Passage:
        return Passage(self.title, self.text)


class Contents(Record):
    contents: Text

    def passage(self) -> Passage:
        title, newline, text = self.contents.partition("\n")
        return Passage(title.strip('"'), text) if newline else Passage("", title)
