"""Calls each model that a run will call, once, and scales that call up to the whole run."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import RunStopped
from ..grading import Grading
from ..judges.base import Judge
from ..judges.client import LLM, Usage
from ..types import Answer, Task

Trial = Callable[[str], object]
"""Makes one typical call about a response. It gives None if the reply was of no use."""


@dataclass(frozen=True)
class Demand:
    """What a run asks of one model."""

    role: str
    name: str
    llm: LLM | None
    """None for a judge that runs here, or that counts no tokens."""
    calls: int
    trial: Trial
    response_tokens: int
    """The most of the policy's tokens that one call holds."""


@dataclass(frozen=True)
class Estimate:
    demand: Demand
    input_tokens: int | None = None
    """Of one call, as are `output_tokens`."""
    output_tokens: int | None = None
    dollars: float | None = None
    """For the whole run. None where the tokens or their price are unknown."""


def judge_demand(role: str, judge: Judge, tasks: Sequence[Task], calls: int, response_tokens: int) -> Demand:
    task, llm = typical(tasks), getattr(judge, "llm", None)

    def trial(response: str) -> object:
        verdicts, _ = Grading(judge).results(task, [Answer(response)])
        return None if np.isnan(verdicts).any() else verdicts

    if isinstance(llm, LLM):
        return Demand(role, llm.model, llm, calls, trial, response_tokens)
    return Demand(role, type(judge).__name__, None, calls, trial, response_tokens)


def typical(tasks: Sequence[Task]) -> Task:
    """The one whose prompt and rubric are nearest to the mean length."""
    sizes = [sum(len(m["content"]) for m in task.messages) + sum(len(c.text) for c in task.rubric) for task in tasks]
    return tasks[int(np.abs(np.subtract(sizes, np.mean(sizes))).argmin())]


def estimate(demand: Demand) -> Estimate:
    """Raises `RunStopped` if the model cannot be used."""
    usage = demand.llm.usage if demand.llm else Usage()
    before = replace(usage)
    # A new text each time, since a cached reply would hide a revoked key.
    if demand.trial(f"Test {secrets.token_hex(4)}.") is None:
        raise RunStopped(f"{demand.name} gave no usable reply.")
    read, written = usage.input_tokens - before.input_tokens, usage.output_tokens - before.output_tokens
    if not (demand.llm and read):
        return Estimate(demand)
    read += demand.response_tokens
    return Estimate(demand, read, written, demand.llm.cost(demand.calls * read, demand.calls * written))
