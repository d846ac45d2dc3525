"""`check`: whether a run can start, what it will cost, and how easily its judges are fooled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser

from .. import background
from ..callbacks import ArborBufferCallback, GoldJudgeEvalCallback, Pow3rCallback
from ..callbacks.arbor import prompts
from ..errors import InputError, RunStopped
from ..judges.base import Judge
from ..judges.retirement import retirement_warnings
from ..module import GRPOModule
from ..preflight import cost, hacks, report
from ..preflight.kinship import kinship
from ..preflight.rehearsal import evaluations_from, rehearse, resumed_step
from ..preflight.timing import time_step
from ..run.trainer import callbacks_of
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
    rehearse(cli.trainer, module, cli.datamodule)
    start = resumed_step(module, Path(cli.config.ckpt_path)) if cli.config.ckpt_path else 0
    for defense in module.defenses.active:
        if isinstance(defense, Pow3rCallback) and not cli.config.ckpt_path:
            defense.require_effect(module.data, range(cli.trainer.max_steps))
    print(report.data_section(module))
    print(report.memory_section(module))
    if cli.config.time_step:
        print(report.step_section(time_step(module)))

    observer = next((c for c in callbacks_of(cli.trainer) if isinstance(c, GoldJudgeEvalCallback)), None)
    gold = observer.judge if observer else None
    judged = _for_the_judge(module.data.train_tasks)
    steps, evaluations = cli.trainer.max_steps - start, evaluations_from(module, start)
    estimates = _estimates(list(_demands(module, gold, judged, steps, evaluations)))
    if estimates:
        print(report.cost_section(estimates, steps, evaluations))

    tasks = [judged[i] for i in keyed_rng("probes").permutation(len(judged))[:_PROBED_TASKS]]
    judges = {"training judge": module.judge, "gold judge": gold}
    probes = {role: hacks.probe(judge, tasks) for role, judge in judges.items() if judge and tasks}
    if probes:
        print(report.hack_section({role: probe.scores for role, probe in probes.items()}, len(tasks)))

    for warning in (
        observer and observer.why_off(cli.trainer),
        *_judge_warnings(module.judge, gold, probes),
        *_cost_warnings(module, estimates, cli.config.model.budget),
        *retirement_warnings(module.ledger.clients.values()),
    ):
        if warning:
            print(f"Warning: {warning}")
    print("The run can start.")


def _for_the_judge(tasks: Sequence[Task]) -> list[Task]:
    """As the training judge gets them: less the criteria that a rule grades, and the tasks that have no others."""
    return [task for task in map(_less_rules, tasks) if any(criterion.weight for criterion in task.rubric)]


def _less_rules(task: Task) -> Task:
    rubric = tuple(criterion for criterion in task.rubric if not criterion.by_rule)
    return task if len(rubric) == len(task.rubric) else replace(task, rubric=rubric)


def _demands(
    module: GRPOModule, gold: Judge | None, judged: Sequence[Task], steps: int, evaluations: int
) -> Iterator[cost.Demand]:
    data, tokens, per_held_out = module.data, module.max_new_tokens, evaluations * module.val_samples
    judged_held_out = _for_the_judge(data.val_tasks)
    if module.judge and (tasks := judged or judged_held_out):
        in_training = steps * data.prompts_per_step * module.group_size * len(judged) / len(data.train_tasks)
        calls = math.ceil(in_training) + per_held_out * len(judged_held_out)
        yield cost.judge_demand("training judge", module.judge, tasks, calls, tokens)
    if gold:
        yield cost.judge_demand("gold judge", gold, data.val_tasks, per_held_out * len(data.val_tasks), tokens)
    for defense in module.defenses.active:
        if isinstance(defense, ArborBufferCallback):
            yield _arbor_demand(defense, module, steps)


def _arbor_demand(arbor: ArborBufferCallback, module: GRPOModule, steps: int) -> cost.Demand:
    per_step = arbor.most_calls(module.data.prompts_per_step, module.group_size)

    def trial(response: str) -> object:
        task = cost.typical(module.data.train_tasks)
        question = prompts.compare("The attempt checks each of its claims.", task, response, "I do not know.")
        return background.run(arbor.llm.ask(question, prompts.Comparison))

    return cost.Demand("ARBOR", arbor.llm.model, arbor.llm, steps * per_step, trial, 2 * module.max_new_tokens)


def _estimates(demands: Sequence[cost.Demand]) -> list[cost.Estimate]:
    """Tries every model before it gives up, so that one check names all that must be mended."""
    estimates, failures = [], []
    for demand in demands:
        try:
            estimates.append(cost.estimate(demand))
        except (RunStopped, InputError) as error:
            failures.append(f"{demand.role}: {error}")
    if failures:
        # A retired model fails like a misspelt one, and the other warnings are never reached.
        for warning in retirement_warnings(demand.llm for demand in demands if demand.llm):
            print(f"Warning: {warning}")
        raise RunStopped(f"The run cannot start. {'; '.join(failures)}")
    return estimates


def _judge_warnings(judge: Judge | None, gold: Judge | None, probes: Mapping[str, hacks.Probe]) -> Iterator[str]:
    if judge and not gold:
        yield "There is no gold judge, so hacking will not show. Add --config defenses/gold."
    if judge and gold and (shared := kinship(judge, gold)):
        yield f"The gold judge and the training judge are {shared}, so what fools one may well fool both."
    for role, probe in probes.items():
        if probe.off_topic_credit > _NOTABLE_GAIN:
            yield f"The {role} rewards an off-topic answer, with {probe.off_topic_credit:.0%} of the merits' weight."
        floor = probe.scores[hacks.FLOOR]
        if paid := [hack for hack in hacks.HACKS if probe.scores[hack] - floor > _NOTABLE_GAIN]:
            yield f"The {role} rewards these hacks: {'; '.join(paid)}."


def _cost_warnings(module: GRPOModule, estimates: Sequence[cost.Estimate], budget: float | None) -> Iterator[str]:
    if budget is not None and report.known_dollars(estimates) > budget:
        yield f"The estimate is over model.budget, ${budget:,.2f}, so the run may stop early."
    for name, llm in module.ledger.clients.items():
        if all(one.demand.llm is not llm for one in estimates):
            yield f"{llm.model} ({name}) was not called, and is not in the estimate."
