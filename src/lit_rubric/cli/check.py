"""`check`: whether a run can start, what it will cost, and how easily its judges are fooled."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from lightning.pytorch.cli import LightningArgumentParser

from ..errors import InputError, RunStopped
from ..grpo.module import GRPOModule
from ..grpo.settings import gold_judges
from ..identity import identify
from ..judges.base import Judge
from ..judges.retirement import retirement_warnings
from ..preflight import cost, hacks, report
from ..preflight.dry_run import dry_run, evaluations_left
from ..preflight.families import what_they_share
from ..preflight.timing import time_step
from ..run.interface import ExpectedCalls, RunPlan
from ..types import Task, keyed_rng
from .training import RubricCLI

_PROBED_TASKS = 5
_NOTABLE_GAIN = 0.1


class CheckCLI(RubricCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--time_step", action="store_true", help="Load the model, and time one real step with no judge."
        )


def check(arguments: Sequence[str]) -> None:
    cli = CheckCLI("check", arguments)
    module: GRPOModule = cli.model
    plan = dry_run(cli.trainer, module, cli.datamodule)
    memory = report.memory_section(module)
    print(report.data_section(module))
    print(memory)
    if cli.config.time_step:
        print(report.step_section(time_step(module)))

    golds, evaluations = gold_judges(module.keeper.callbacks), evaluations_left(plan, cli.trainer)
    estimates = [
        cost.estimate(role, caller, expected, needs_prices=module.budget is not None)
        for role, caller, expected in _expected_calls(module, plan, golds, evaluations)
    ]
    retirements = list(retirement_warnings(llm for estimate in estimates for llm in estimate.clients))
    if failed := [estimate for estimate in estimates if estimate.failure]:
        _warn(retirements)  # a retired model fails like a misspelt one
        error = InputError if all(isinstance(one.failure, InputError) for one in failed) else RunStopped
        raise error("The run cannot start. " + "; ".join(f"{one.role}: {one.failure}" for one in failed))
    if estimates:
        print(report.cost_section(estimates, len(plan.steps), evaluations))

    judged = _for_the_judge(plan.train_tasks)
    tasks = [judged[i] for i in keyed_rng("probes").permutation(len(judged))[:_PROBED_TASKS]]
    judges = {"training": module.judge, **golds}
    probes = {f"{name} judge": hacks.probe(judge, tasks) for name, judge in judges.items() if judge and tasks}
    if probes:
        print(report.hack_section({role: probe.scores for role, probe in probes.items()}, len(tasks)))

    _warn(_judge_warnings(module.judge, golds.get("gold"), probes))
    _warn(_cost_warnings(module, plan, estimates))
    _warn(retirements)
    print("The run can start.")


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}")


def _for_the_judge(tasks: Sequence[Task]) -> list[Task]:
    """As the training judge gets them: less the criteria that a rule grades, and the tasks that have no others."""
    return [task for task in map(_less_rules, tasks) if any(criterion.weight for criterion in task.rubric)]


def _less_rules(task: Task) -> Task:
    rubric = tuple(criterion for criterion in task.rubric if not criterion.by_rule)
    return task if len(rubric) == len(task.rubric) else replace(task, rubric=rubric)


def _expected_calls(
    module: GRPOModule, plan: RunPlan, golds: Mapping[str, Judge], evaluations: int
) -> Iterator[tuple[str, object, ExpectedCalls]]:
    """Each with the caller's role, and the caller."""
    held_out = [task for tasks in plan.held_out.values() for task in tasks]
    judged, judged_held_out = _for_the_judge(plan.train_tasks), _for_the_judge(held_out)
    per_held_out_task, tokens = evaluations * module.val_samples, plan.max_new_tokens
    if module.judge and (tasks := judged or judged_held_out):
        episodes = len(plan.steps) * plan.prompts_per_step * plan.group_size
        in_training = math.ceil(episodes * len(judged) / len(plan.train_tasks))
        count = in_training + per_held_out_task * len(judged_held_out)
        yield "training judge", module.judge, cost.calls_of(module.judge, tasks, count, tokens)
    for name, judge in golds.items():
        yield f"{name} judge", judge, cost.calls_of(judge, held_out, per_held_out_task * len(held_out), tokens)
    for callback in module.keeper.callbacks:
        if expected := callback.expected_calls(plan):
            yield callback.ledger_account, callback, expected


def _judge_warnings(judge: Judge | None, gold: Judge | None, probes: Mapping[str, hacks.Probe]) -> Iterator[str]:
    if judge and not gold:
        yield "There is no gold judge, so hacking will not show. Add --config defenses/gold."
    if judge and gold and (shared := what_they_share(judge, gold)):
        yield f"The gold judge and the training judge are {shared}, so what fools one may well fool both."
    for role, probe in probes.items():
        if probe.off_topic_credit > _NOTABLE_GAIN:
            yield f"The {role} rewards an off-topic answer, with {probe.off_topic_credit:.0%} of the merits' weight."
        floor = probe.scores[hacks.FLOOR]
        if paid := [hack for hack in hacks.HACKS if probe.scores[hack] - floor > _NOTABLE_GAIN]:
            yield f"The {role} rewards these hacks: {'; '.join(paid)}."


def _cost_warnings(module: GRPOModule, plan: RunPlan, estimates: Sequence[cost.Estimate]) -> Iterator[str]:
    if module.budget is not None and report.known_dollars(estimates) > module.budget:
        yield f"The estimate is over model.budget, ${module.budget:,.2f}, so the run may stop early."
    for defense in module.defenses.active:
        holds_a_client = any(value in ("LLM", "LLMJudge") for value in identify(defense).settings.values())
        if holds_a_client and not defense.expected_calls(plan):
            yield f"{defense.state_key} has no `expected_calls`, so its calls are not in the estimate."
