"""The sections of `check`'s report, as text."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import torch
from tabulate import tabulate

from ..grpo.module import GRPOModule
from ..grpo.settings import workload
from ..policy.loading import dtype_name
from ..policy.memory import GIB
from ..policy.path import AMPERE, capability_of
from ..policy.skeleton import skeleton
from ..types import Task
from .cost import Estimate
from .gpu import Card, footprint

_USUAL_GPUS = {
    "T4, 15": Card(15 * GIB, (7, 5)),
    **{str(size): Card(size * GIB, AMPERE) for size in (16, 24, 48, 80)},
}


def data_section(module: GRPOModule) -> str:
    data = module.data
    named = {f"held out: {name}": tasks for name, tasks in data.held_out.items()}
    splits = {"training": data.train_tasks} | (named if len(named) > 1 else {"held out": data.val_tasks})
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
        f"Defenses: {module.spec().describe_defenses()}.",
    )


def memory_section(module: GRPOModule) -> str:
    device, work = module.trainer.strategy.root_device, workload(module)
    model, cards = skeleton(module.policy_config), _USUAL_GPUS
    if capability := capability_of(device):
        own = torch.cuda.get_device_properties(device)
        cards = {own.name: Card(own.total_memory, capability)}
    rows = []
    for name, card in cards.items():
        use = footprint(module.policy_config, model, work, card)
        sizes = (f"{size / GIB:.1f}" for size in (use.weights, use.reserve, use.sampling, use.updating, use.peak))
        fits = "no" if not use.fits else "with recomputation" if use.plan.recompute else "yes"
        rows.append((name, dtype_name(use.dtype), *sizes, f"{use.plan.full_rows(work)} of {work.rows}", fits))
    table = _table(("GPU", "dtype", "weights", "reserve", "sampling", "update", "peak", "rows at once", "fits"), rows)
    return _section("GPU memory in GiB, by the plan", table, "More rows decode at once while they are short.")


def step_section(facts: Mapping[str, str]) -> str:
    return _section("One real step", tabulate(facts.items(), tablefmt="plain", disable_numparse=True))


def cost_section(estimates: Sequence[Estimate], steps: int, evaluations: int) -> str:
    rows = [
        (
            f"{one.role}: {one.name}",
            f"{one.calls:,}",
            "" if one.input_tokens is None else f"{one.input_tokens:,} + {one.output_tokens:,}",
            "not metered" if not one.clients else "unknown" if one.dollars is None else f"{one.dollars:,.2f}",
        )
        for one in estimates
    ]
    notes = []
    if metered := [one for one in estimates if one.clients]:
        unknown = [one.name for one in metered if one.dollars is None]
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
