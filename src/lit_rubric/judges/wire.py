"""What passes between the client and the process that runs litellm."""

from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from typing import Any

from ..types import Message


@dataclass(frozen=True, slots=True, repr=False)  # a repr would show the key
class Call:
    model: str
    api_base: str | None
    api_key: str | None
    messages: tuple[Message, ...]
    schema: dict[str, Any] | None
    params: dict[str, Any]
    timeout: float
    secrets: set[str]
    """The texts in `api_base` and `params` that no message may quote."""


class Fault(Enum):
    """Why a call gave nothing usable, by what should happen next."""

    MALFORMED = auto()
    """Try again."""
    UNAVAILABLE = auto()
    """A server error, a time-out or no connection: wait, and try again."""
    THROTTLED = auto()
    """Wait for as long as it takes, while other calls get through."""
    REFUSED = auto()
    """This request is too long or is filtered: give it up."""
    REJECTED = auto()
    """Every request is invalid, or this one, or just its schema: find out which."""
    FATAL = auto()
    """The key, the account or the model: stop."""


@dataclass(frozen=True, slots=True)
class Result:
    text: str
    """The reply, or one line that explains the fault."""
    fault: Fault | None = None
    retry_after: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Retirement:
    day: date
    """When the provider stops serving the model."""
    successor: str | None
