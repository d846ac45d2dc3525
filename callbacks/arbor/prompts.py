"""The three questions that ARBOR asks its LLM, and the form of each answer."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from lit_rubric import FENCE_RULE, Message, Task, fence

RUBRICS_PER_CONSOLIDATION = 3

_INDUCE = """\
You are shown a task and two attempts at it. One reached a better result than the other.

Find the difference in how they worked (planning, searching, using evidence, checking) that best explains this. Write \
it as a rubric: one sentence that says what a good attempt does. Someone who does not know the right answer must be \
able to check it from an attempt alone. Do not give the answer, and do not ask for correctness, length or style.

Reply with nothing but a JSON object with one key, "rubric", whose value is that sentence."""

_COMPARE = """\
You are shown a rubric, a task and two attempts at the task. Say which attempt follows the rubric better.

Judge by the rubric alone, and by what each attempt does and not what it claims. Ignore which comes first, which is \
longer, and whether the final answer seems right. If both follow the rubric equally well, or equally badly, it is a tie.

Reply with nothing but a JSON object with one key, "winner", whose value is "first", "second" or "tie"."""

_CONSOLIDATE = f"""\
You are shown draft rubrics. Each says what a good attempt did on one particular task.

Find the ways of working that recur among them, and write at most {RUBRICS_PER_CONSOLIDATION} general rubrics, the \
best supported first. Each is one sentence about one way of working, differs from the others, and can be checked from \
an attempt at any task of this kind. Leave out names, facts and answers that belong to one task.

Reply with nothing but a JSON object with one key, "rubrics", whose value is a list of those sentences."""


class Draft(BaseModel):
    rubric: str


class Comparison(BaseModel):
    # Anthropic does not guarantee the letter case of an enum's value.
    winner: Annotated[Literal["first", "second", "tie"], BeforeValidator(lambda winner: str(winner).lower())]


class Consolidation(BaseModel):
    rubrics: list[str]


def induce(task: Task, better: str, worse: str) -> list[Message]:
    return _prompt(_INDUCE, _task(task), fence(better, "better-attempt"), fence(worse, "worse-attempt"))


def compare(rubric: str, task: Task, first: str, second: str) -> list[Message]:
    """What a group's comparisons share comes first, so that providers' prompt caches can hit."""
    attempts = fence(first, "first-attempt"), fence(second, "second-attempt")
    return _prompt(_COMPARE, fence(rubric, "rubric"), _task(task), *attempts)


def consolidate(drafts: Sequence[str]) -> list[Message]:
    return _prompt(_CONSOLIDATE, *(fence(draft, "draft") for draft in drafts))


def _task(task: Task) -> str:
    turns = [f"{message['role']}: {message['content']}" for message in task.messages]
    return fence("\n\n".join(turns), "task")


def _prompt(instructions: str, *material: str) -> list[Message]:
    return [
        {"role": "system", "content": f"{instructions}\n\n{FENCE_RULE}"},
        {"role": "user", "content": "\n\n".join(material)},
    ]
