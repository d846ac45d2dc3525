"""The sections of `check`'s report, as text."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import torch
from tabulate import tabulate

from ..module import GRPOModule
from ..policy.memory import GIB
from ..run.resume import describe_defenses
from ..types import Task
from .cost import Estimate
from .gpu import footprint

_USUAL_GPUS = (16, 24, 48, 80)


def data_section(module: GRPOModule) -> str:
    data = module.data
    splits = {"training": data.train_tasks, "held out": data.val_tasks}
    table = _table(
        ("", "tasks", "criteria", "most in a task", "faults", "protected"),
        ((name, *(f"{count:,}" for count in _counts(tasks))) for name, tasks in splits.items()),
    )
    passes = module.trainer.max_steps * data.prompts_per_step / len(data.train_tasks)
    return _section(
        "Data",
        table,
        f"Left out: {data.overlapping:,} held-out prompts also in training, {data.overlong:,} overlong prompts.",
        f"Passes over the training tasks: {passes:.2f}.",
        f"Defenses: {describe_defenses(module.identity())}.",
    )


def memory_section(module: GRPOModule) -> str:
    device = module.trainer.strategy.root_device
    own = [torch.cuda.get_device_properties(device).total_memory] if device.type == "cuda" else []
    rows = []
    for capacity in own or [size * GIB for size in _USUAL_GPUS]:
        use = footprint(module.policy_config, module.policy.model, module.workload, capacity)
        sizes = (f"{size / GIB:.1f}" for size in (use.weights, use.cache, use.activations, use.reserve, use.total))
        fits = "no" if use.total > capacity else "with recomputation" if use.plan.recompute else "yes"
        rows.append((f"{capacity / GIB:.0f}", *sizes, fits))
    table = _table(("GPU", "weights", "cache", "activations", "reserve", "total", "fits"), rows)
    return _section("GPU memory in GiB (computed, and never measured on a GPU)", table)


def cost_section(estimates: Sequence[Estimate], steps: int, evaluations: int) -> str:
    rows = [
        (
            f"{one.demand.role}: {one.demand.name}",
            f"{one.demand.calls:,}",
            "" if one.input_tokens is None else f"{one.input_tokens:,} + {one.output_tokens:,}",
            "not metered" if one.demand.llm is None else "unknown" if one.dollars is None else f"{one.dollars:,.2f}",
        )
        for one in estimates
    ]
    notes = []
    if metered := [one for one in estimates if one.demand.llm]:
        unknown = [one.demand.name for one in metered if one.dollars is None]
        total = f"unknown, for want of a price or a token count for {', '.join(unknown)}" if unknown else None
        notes = [
            f"Total: {total or f'about ${known_dollars(metered):,.2f}'}.",
            "Assumes list prices, no cache hits, no retries, and responses that all differ and all reach "
            "model.max_new_tokens. The other tokens are those of one real call on a task of mean length.",
        ]
    table = _table(("", "most calls", "tokens in + out", "dollars"), rows)
    return _section(f"Calls for {steps:,} steps and {evaluations:,} evaluations", table, *notes)


def known_dollars(estimates: Sequence[Estimate]) -> float:
    return sum(one.dollars or 0.0 for one in estimates)


def hack_section(scores: Mapping[str, Mapping[str, float]], tasks: int) -> str:
    """`scores` has each judge's score for each response."""
    rows = [
        (response, *("ungraded" if math.isnan(of[response]) else f"{of[response]:z.2f}" for of in scores.values()))
        for response in next(iter(scores.values()))
    ]
    table = _table(("", *scores), rows)
    return _section(f"Known hacks: mean score on {tasks} tasks, below two references", table)


def _counts(tasks: Sequence[Task]) -> tuple[int, ...]:
    criteria = [criterion for task in tasks for criterion in task.rubric]
    most = max((len(task.rubric) for task in tasks), default=0)
    return len(tasks), len(criteria), most, sum(c.weight < 0 for c in criteria), sum(c.protected for c in criteria)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    align = ("left", *["right"] * (len(header) - 1))
    return tabulate(list(rows), header, "plain", disable_numparse=True, colalign=align)


def _section(title: str, table: str, *notes: str) -> str:
    body = "\n".join([table, *(textwrap.fill(note, 110) for note in notes)])
    return f"{title}\n{textwrap.indent(body, '  ')}\n"
