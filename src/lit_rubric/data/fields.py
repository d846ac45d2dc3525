"""What a row's values may be, as pydantic types."""

import re
import unicodedata
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StringConstraints, model_validator

from ..types import Message

MAX_TEXT_CHARS = 1_000_000
MAX_WEIGHT = 1_000_000
WEIGHT_NAMES = ("weight", "points")
AMBIGUOUS_NUMBER = "the mark could set off decimals or thousands, so add a 0 after decimals or drop a thousands mark"
_THREE_DIGITS_AFTER_A_COMMA = re.compile(r"\s*[-−+]?[1-9]\d{0,2},\d{3}\s*")
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*""", re.DOTALL)


def plain_name(name: str) -> str:
    return name.strip().lower()


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class Record(BaseModel):
    """Named fields in any letter case, where a null or an empty cell stands for an absent field."""

    @model_validator(mode="before")
    @classmethod
    def _filled(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("should be an object with named fields")
        return {plain_name(name): value for name, value in fields.items() if not _is_blank(value)}


def _integer_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_word(value: Any) -> Any:
    return plain_name(value) if isinstance(value, str) else value


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if not isinstance(value, str):
        return value
    if _THREE_DIGITS_AFTER_A_COMMA.fullmatch(value):
        raise ValueError(AMBIGUOUS_NUMBER)
    return value.replace(",", ".").replace("−", "-")


def _as_answers(value: Any) -> Any:
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
        raise ValueError("is a list saved as text; use JSONL or Parquet, which keep lists")
    answers = value if isinstance(value, list) else [value]
    return [answer for answer in answers if not _is_blank(answer)]


def _as_turns(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, max_length=MAX_TEXT_CHARS),
    AfterValidator(partial(unicodedata.normalize, "NFC")),
]
Label = Annotated[Text, BeforeValidator(_integer_as_text)]
"""Text that people also write as a bare number: an id, a title, a short answer."""
Flag = Annotated[bool, BeforeValidator(_as_word)]
Weight = Annotated[float, Field(allow_inf_nan=False, ge=-MAX_WEIGHT, le=MAX_WEIGHT), BeforeValidator(_as_number)]
Answers = Annotated[tuple[Label, ...], BeforeValidator(_as_answers)]


class Turn(Record):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_as_word)]
    content: Text = ""


def _with_a_request(turns: list[Turn]) -> list[Turn]:
    if not any(turn.role == "user" and turn.content for turn in turns):
        raise ValueError("needs a user message with text in `content`")
    return turns


Conversation = Annotated[list[Turn], BeforeValidator(_as_turns), AfterValidator(_with_a_request)]
"""Chat messages, or the text of one user message."""


def as_messages(conversation: Conversation) -> tuple[Message, ...]:
    return tuple(Message(role=turn.role, content=turn.content) for turn in conversation)
