"""What a row's values may be, as pydantic types."""

import re
import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StringConstraints, model_validator

from ..types import Message

MAX_TEXT_CHARS = 1_000_000


def plain_name(name: str) -> str:
    return name.strip().lower()


def filled(row: dict[str, Any]) -> dict[str, Any]:
    """The row under plain names and without blanks, since an empty cell or a null stands for an absent field."""
    return {
        plain_name(name): value
        for name, value in row.items()
        if (value.strip() if isinstance(value, str) else value is not None)
    }


class Record(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _filled(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("should be an object with named fields")
        return filled(value)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _integer_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _typed_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\D*[1-9]\d{0,2},\d{3}\s*", value):
        raise ValueError("the comma could mark decimals or thousands; write it without one")
    return value.replace(",", ".").replace("−", "-")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_chat(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Text = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_CHARS), AfterValidator(_composed)
]
Label = Annotated[Text, BeforeValidator(_integer_as_text)]
"""Text that people also write as a bare number: an id, a title, a short answer."""
Weight = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_typed_number)]
Answers = Annotated[tuple[Label, ...], BeforeValidator(_as_list)]


class Turn(Record):
    role: Text
    content: Text


Chat = Annotated[list[Turn], Field(min_length=1), BeforeValidator(_as_chat)]


def as_messages(chat: Chat) -> tuple[Message, ...]:
    return tuple(Message(role=turn.role, content=turn.content) for turn in chat)
