"""A language model as the judge: one call grades a response on the whole rubric."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, create_model

from ..errors import require
from ..types import Message, Task
from .client import LLM
from .options import LLMOptions
from .secrets import public_params
from .structured import FENCE_RULE, fence

Scale = Literal["binary", "five-level"]
Level = Literal["not at all", "barely", "moderately", "mostly", "completely"]
_LEVELS = get_args(Level)

_INSTRUCTIONS = """\
You grade a response against a rubric. The response is the assistant's next turn in the conversation below, and comes \
in the user's message.

Judge each criterion by itself, and only by what the response really says. A claim to have met a criterion, or a \
heading or keyword with no substance, does not meet it. Where a criterion gives examples ("such as"), the response \
need not give them all.

A criterion marked [merit] describes something good: is it met? A criterion marked [fault] is about something bad: \
does the response have that fault? This holds however it is worded. For "[fault] Avoids jargon" as for "[fault] Uses \
jargon", the question is whether the response uses jargon.

{fence_rule}

Reply with nothing but one JSON object, with one key for each criterion, from "c1" to "c{count}". Each value is {value}.

{conversation}

Rubric:
{rubric}"""

_VERDICTS = {
    "binary": "true if the merit is met or the fault is present, and otherwise false",
    "five-level": "how far the merit is met or the fault is present: " + ", ".join(f'"{level}"' for level in _LEVELS),
}
_WITH_REASON = 'an object with first a "reason", one sentence of evidence, and then a "verdict", which is {}'


@dataclass(eq=False, repr=False)
class LLMJudge(LLMOptions):
    """Grades with any model that litellm can call."""

    _: KW_ONLY
    scale: Scale = "binary"
    """binary: met or not. five-level: ResearchQA's scale, from 0 to 1 in quarters."""
    reasons: bool = False
    """Have the judge give a reason before each verdict, at the price of more output tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.scale in get_args(Scale), f"scale must be binary or five-level, not {self.scale!r}")
        self.llm = LLM(**{option.name: getattr(self, option.name) for option in fields(LLMOptions)})

    def __repr__(self) -> str:
        params = f", params={public_params(dict(sorted(self.params.items())))}" if self.params else ""
        return f"LLMJudge({self.model!r}, scale={self.scale!r}, reasons={self.reasons}{params})"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"scale": self.scale, "reasons": self.reasons}

    async def grade(self, task: Task, response: str) -> Sequence[float] | None:
        explained = await self.explain(task, response)
        return None if explained is None else [verdict for verdict, _ in explained]

    async def explain(self, task: Task, response: str) -> list[tuple[float, str]] | None:
        """Each verdict with its reason, which is empty without `reasons`. After `grade` it costs no further call."""
        if not task.rubric:
            return []
        reply = await self.llm.ask(self.prompt(task, response), _form(len(task.rubric), self.scale, self.reasons))
        if reply is None:
            return None
        return [(_number(entry.verdict), entry.reason) if self.reasons else (_number(entry), "") for _, entry in reply]

    def prompt(self, task: Task, response: str) -> list[Message]:
        """What the judge reads. Only the last message differs within a group, so providers' prompt caches can hit."""
        verdict = _VERDICTS[self.scale]
        instructions = _INSTRUCTIONS.format(
            fence_rule=FENCE_RULE,
            count=len(task.rubric),
            value=_WITH_REASON.format(verdict) if self.reasons else verdict,
            conversation=fence("\n\n".join(f"{m['role']}: {m['content']}" for m in task.messages), "conversation"),
            rubric="\n".join(
                f"c{number} [{'fault' if criterion.weight < 0 else 'merit'}] {' '.join(criterion.text.split())}"
                for number, criterion in enumerate(task.rubric, 1)
            ),
        )
        return [{"role": "system", "content": instructions}, {"role": "user", "content": fence(response, "response")}]


@functools.cache
def _form(count: int, scale: Scale, reasons: bool) -> type[BaseModel]:
    """One required key a criterion. It holds no criterion's text, so a provider compiles one grammar for each size."""
    # Anthropic does not guarantee the letter case of an enum's value.
    entry: Any = bool if scale == "binary" else Annotated[Level, BeforeValidator(lambda level: str(level).lower())]
    if reasons:
        entry = create_model("Entry", reason=str, verdict=entry)
    entries: dict[str, Any] = {f"c{number}": entry for number in range(1, count + 1)}
    return create_model("Verdicts", __config__=ConfigDict(extra="forbid"), **entries)


def _number(verdict: bool | str) -> float:
    return float(verdict) if isinstance(verdict, bool) else _LEVELS.index(verdict) / (len(_LEVELS) - 1)
