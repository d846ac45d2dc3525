"""The schemas of questions with short answers, and of the corpora that are searched for them."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from ..types import Message, Passage, Task
from .fields import Answers, Conversation, Flag, Label, Record, Text, as_messages


class Question(Record):
    """Bamboogle and FlashRAG."""

    id: Label = Field("", validation_alias=AliasChoices("id", "_id"))
    question: Conversation
    answers: Answers = Field(validation_alias=AliasChoices("golden_answers", "answers", "answer"))

    def task(self) -> Task:
        return Task(self.id, as_messages(self.question), answers=self.answers)


def _as_pairs(context: Any) -> Any:
    """The hub's copy holds two parallel lists where the original holds pairs."""
    match context:
        case {"title": list(titles), "sentences": list(sentences)} if len(titles) == len(sentences):
            return list(zip(titles, sentences, strict=True))
    return context


class HotpotQA(Question):
    """2WikiMultiHopQA too."""

    context: Annotated[list[tuple[Label, list[Text]]], BeforeValidator(_as_pairs)]

    def task(self) -> Task:
        passages = (Passage(title, " ".join(filter(None, sentences))) for title, sentences in self.context)
        return replace(super().task(), passages=tuple(passages))


class _Paragraph(Record):
    title: Label = ""
    paragraph_text: Text


class MuSiQue(Question):
    answer_aliases: Answers = ()
    answerable: Flag = True
    paragraphs: list[_Paragraph]

    def task(self) -> Task:
        # An unanswerable row keeps its twin's answer, though its paragraphs no longer hold it.
        answers = self.answers + self.answer_aliases if self.answerable else ()
        passages = (Passage(item.title, item.paragraph_text) for item in self.paragraphs)
        return replace(super().task(), answers=answers, passages=tuple(passages))


class SearchR1(Record):
    prompt: Conversation
    answers: Answers = Field(
        validation_alias=AliasChoices(
            AliasPath("reward_model", "ground_truth", "target"), AliasPath("reward_model", "ground_truth")
        )
    )

    def task(self) -> Task:
        request = [turn.content for turn in self.prompt if turn.role == "user"][-1]
        instructions, marker, question = request.partition("Question:")
        has_instructions = marker and "<answer>" in instructions  # the environment brings its own
        content = question.strip() if has_instructions else request
        return Task("", (Message(role="user", content=content),), answers=self.answers)


class TitleAndText(Record):
    title: Label = ""
    text: Text = ""

    def passage(self) -> Passage:
        return Passage(self.title, self.text)


class Contents(Record):
    title: Label = ""
    contents: Text = ""

    def passage(self) -> Passage:
        heading, newline, text = self.contents.partition("\n")
        if heading.startswith('"') and heading.endswith('"'):
            heading = heading[1:-1]
        has_heading = newline and self.title in ("", heading)
        return Passage(heading, text.lstrip()) if has_heading else Passage(self.title, self.contents)
