"""Has each judge and defense make one typical call, and scales what the ledger then shows up to the whole run."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .. import background
from ..errors import InputError, RunStopped
from ..grpo.grading import Grading
from ..judges.base import Judge
from ..judges.client import LLM
from ..judges.ledger import Ledger, Usage
from ..run.interface import ExpectedCalls
from ..types import Answer, Task


@dataclass(frozen=True)
class Estimate:
    role: str
    name: str
    calls: int
    clients: Sequence[LLM]
    """Those that the one call reached. A judge that runs here has none."""
    failure: Exception | None = None
    input_tokens: int | None = None
    """Of one call, as are `output_tokens`."""
    output_tokens: int | None = None
    dollars: float | None = None
    """For the whole run. None where the tokens or their price are unknown."""


def calls_of(judge: Judge, tasks: Sequence[Task], count: int, response_tokens: int) -> ExpectedCalls:
    task = typical_task(tasks)

    async def grade(response: str) -> object:
        verdicts = await Grading(judge).verdicts(task, Answer(response))
        return None if np.isnan(verdicts).any() else verdicts

    return ExpectedCalls(count, grade, response_tokens)


def typical_task(tasks: Sequence[Task]) -> Task:
    """The one whose prompt and rubric are nearest to the mean length."""
    sizes = [sum(len(m["content"]) for m in task.messages) + sum(len(c.text) for c in task.rubric) for task in tasks]
    return tasks[int(np.abs(np.subtract(sizes, np.mean(sizes))).argmin())]


def estimate(role: str, caller: object, expected: ExpectedCalls, needs_prices: bool) -> Estimate:
    ledger, failure = Ledger(budget=math.inf if needs_prices else None), None

    async def make_one() -> object:
        return await expected.make_one(f"Test {secrets.token_hex(4)}.")  # a cached reply would hide a revoked key

    ledger.open()
    try:
        reply = background.run(make_one())
    except (RunStopped, InputError) as error:
        reply, failure = None, error
    finally:
        ledger.close()

    clients, usage = list(ledger.clients), Usage()
    name = ", ".join(dict.fromkeys(llm.model for llm in clients)) or type(caller).__name__
    for amounts in ledger.totals().values():
        usage.add(amounts)
    if reply is None:
        return Estimate(role, name, expected.count, clients, failure or RunStopped(f"{name} gave no usable reply."))
    if not usage.input_tokens:
        return Estimate(role, name, expected.count, clients)

    # The call held next to no response, and a judge that asks several times sends the response each time.
    response_tokens = expected.response_tokens * max(1, usage.calls - usage.retries)
    prices = [llm.cost(response_tokens, 0) for llm in clients]
    dollars = None if None in prices else expected.count * (usage.dollars + max(price or 0.0 for price in prices))
    read = usage.input_tokens + response_tokens
    return Estimate(role, name, expected.count, clients, None, read, usage.output_tokens, dollars)
