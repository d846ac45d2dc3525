"""The module's settings: checking them, applying them to the tasks, and writing them down for a checkpoint."""

import functools
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any, get_args

from ..data.module import RubricDataModule, fingerprint
from ..errors import InputError, require
from ..identity import identify
from ..judges.base import Judge
from ..policy.adapter import rank_and_alpha
from ..policy.chat import Chat
from ..policy.loading import compute_dtype, dtype_name
from ..policy.memory import Workload
from ..policy.path import capability_of
from ..run.checkpoint import SavedRun
from ..run.interface import RunCallback
from ..run.lightning import evaluate_all_sets, is_fitting
from ..run.spec import RunSpec
from ..types import Task
from .loss import Objective
from .schedule import Schedule

if TYPE_CHECKING:
    from .module import GRPOModule

_DECIDE_RESULTS = (
    "group_size",
    "max_new_tokens",
    "temperature",
    "learning_rate",
    "warmup_steps",
    "schedule",
    "max_grad_norm",
    "lookahead",
    "val_samples",
)


def require_valid(module: "GRPOModule") -> None:
    judge, group_size, schedules = module.judge, module.group_size, get_args(Schedule)
    require(judge is None or isinstance(judge, Judge), f"model.judge must have a `grade` method, unlike {judge!r}.")
    require(group_size >= 2, f"model.group_size must be 2 or more, not {group_size}: GRPO compares rollouts.")
    require(module.schedule in schedules, f"model.schedule must be {', '.join(schedules)}, not {module.schedule!r}.")
    for name in ("max_new_tokens", "max_prompt_tokens", "temperature", "max_grad_norm", "val_samples"):
        require(getattr(module, name) > 0, f"model.{name} must be positive, not {getattr(module, name)}.")
    for name in ("learning_rate", "warmup_steps", "lookahead", "budget"):
        require((getattr(module, name) or 0) >= 0, f"model.{name} cannot be negative, as {getattr(module, name)} is.")


def seed() -> int:
    """As `seed_everything` left it."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def prepared_data(module: "GRPOModule") -> RubricDataModule:
    """The trainer's tasks as the environment words them, less those that are too long."""
    data = getattr(module.trainer, "datamodule", None)
    if not isinstance(data, RubricDataModule):
        raise InputError("Pass the tasks as a RubricDataModule.")
    chat, context = module.chat, module.chat.shape.max_position_embeddings
    limit = min(module.max_prompt_tokens, context - module.max_new_tokens)
    require(limit > 0, f"model.max_new_tokens leaves no room for a prompt in this model's {context} tokens.")
    data.seed = module.seed
    module.env.setup(data.all_tasks())
    data.prepare_prompts(module.env.pose, functools.partial(_prompt_length, chat, limit), limit)

    needs_a_judge = any(not criterion.by_rule for task in data.all_tasks() for criterion in task.rubric)
    require(module.judge or not needs_a_judge, "These tasks have rubrics, so set model.judge.")
    if not data.held_out:
        require(is_fitting(module.trainer), "There are no held-out tasks: see data.val and data.val_size.")
        module.trainer.limit_val_batches = 0
    evaluate_all_sets(module.trainer, len(data.held_out))
    return data


def _prompt_length(chat: Chat, limit: int, task: Task) -> int:
    return chat.length_bound(task.messages, limit)


def workload(module: "GRPOModule") -> Workload:
    return Workload(
        prompt_tokens=module.data.longest_prompt,
        new_tokens=module.max_new_tokens,
        prompts=module.data.prompts_per_step,
        group_size=module.group_size,
        held_out_prompts=max(map(len, module.data.held_out.values()), default=0),
        val_samples=module.val_samples,
    )


def spec_of(module: "GRPOModule") -> RunSpec:
    config, data = module.policy_config, module.data
    dtype = compute_dtype(config, capability_of(module.trainer.strategy.root_device))
    rank, alpha = rank_and_alpha(config)
    settings = {name: getattr(module, name) for name in _DECIDE_RESULTS}
    settings |= {"prompts_per_step": data.prompts_per_step, **asdict(module.objective)}
    if module.schedule != "constant":
        settings["max_steps"] = module.trainer.max_steps  # which then moves the rate of every step
    return RunSpec(
        seed=module.seed,
        policy=asdict(config) | {"dtype": dtype_name(dtype)},
        adapter=f"rank {rank}, alpha {alpha:g}",
        judge=None if module.judge is None else identify(module.judge),
        env=identify(module.env),
        defenses={defense.state_key: identify(defense) for defense in module.defenses.active},
        gold_judges={name: identify(judge) for name, judge in gold_judges(module.keeper.callbacks).items()},
        train=fingerprint(data.train_tasks),
        held_out={name: fingerprint(tasks) for name, tasks in data.held_out.items()},
        settings=settings,
    )


def gold_judges(callbacks: list[RunCallback]) -> dict[str, Judge]:
    judges: dict[str, Judge] = {}
    for callback in callbacks:
        for name, judge in callback.gold_judges().items():
            require(name not in judges, f"{callback.state_key} is listed twice, but a run has one {name} judge.")
            judges[name] = judge
    return judges


def arguments_of(saved: SavedRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """For the constructor."""
    spec = saved.spec
    require("env" in given or spec.env.name == "Environment", f"That run acted in {spec.env}: pass it as `env`.")
    arguments = {name: spec.settings[name] for name in _DECIDE_RESULTS}
    arguments["policy"] = saved.policy()
    arguments["objective"] = Objective(**{one.name: spec.settings[one.name] for one in fields(Objective)})
    if "max_prompt_tokens" in saved.state:
        arguments["max_prompt_tokens"] = saved.state["max_prompt_tokens"]
    return arguments | dict(given)
