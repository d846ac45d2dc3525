"""Gathers the facts that the decision on resuming needs, and hands the callbacks what it lets them keep."""

import copy
import logging
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from ..data.module import RubricDataModule, fingerprint
from ..errors import InputError
from . import lightning, resume
from .checkpoint import SavedRun
from .interface import RunCallback, RunPlan
from .resume import Start
from .samples import read_tasks
from .spec import RunSpec, eval_prefixes

log = logging.getLogger(__name__)

_first_states: dict[int, dict[str, Any]] = {}
"""By the callback's id, since a callback need not be hashable."""


def forget_earlier_fits(callbacks: Sequence[RunCallback]) -> None:
    for callback in callbacks:
        if id(callback) in _first_states:
            callback.load_state_dict(copy.deepcopy(_first_states[id(callback)]))
        else:
            _first_states[id(callback)] = copy.deepcopy(callback.state_dict())
            weakref.finalize(callback, _first_states.pop, id(callback))


def inherit_held_out(saved: SavedRun, data: RubricDataModule, fitting: bool) -> None:
    """So that a fork compares with its parent, though the rubrics have been edited or rows added."""
    if saved.folder is None or saved.state["split"] not in (None, data.split):
        return
    earlier = saved.spec.held_out_by_prefix
    for name, prefix in eval_prefixes(data.held_out).items():
        path = saved.folder.held_out(prefix)
        tasks = read_tasks(path) if path.exists() else []
        if fingerprint(tasks) == earlier.get(prefix) and data.inherit(name, tasks, given_too=fitting):
            log.info("The held-out prompts and rubrics stay those of %s, so that the runs compare.", path)


def decide_start(saved: SavedRun, now: RunSpec, trainer: Trainer, fork: bool) -> Start:
    before = _with_local_paths_of(now, saved)
    try:
        if not lightning.is_fitting(trainer):
            return resume.decide_to_score(before, now, saved.step, fork=fork)
        return resume.decide(before, now, saved.step, trainer.max_steps, fork=fork, is_newest=saved.is_newest())
    except InputError as refusal:
        raise InputError(f"{saved.source}: {refusal}") from None


def _with_local_paths_of(now: RunSpec, saved: SavedRun) -> RunSpec:
    """One folder has another path from another working folder, and is no change."""
    found, policy = saved.policy(), dict(saved.spec.policy)
    for key, then in {"name": found.name, "adapter": found.adapter}.items():
        if then and now.policy[key] and Path(then).resolve() == Path(now.policy[key]).resolve():
            policy[key] = now.policy[key]
    return replace(saved.spec, policy=policy)


def kept_states(saved: SavedRun, start: Start, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Of the checkpoint's callbacks, by `state_key`."""

    def keeps(callback: Callback) -> bool:
        if callback.state_key in start.spec.defenses:
            return callback.state_key in start.kept_defenses
        # What an observer saw counts while the evaluations compare. Lightning's own speak of the run that was left.
        return start.keeps_evaluations and (start.same_run or isinstance(callback, RunCallback))

    states = saved.checkpoint.get("callbacks", {})
    return {one.state_key: states[one.state_key] for one in callbacks if one.state_key in states and keeps(one)}


def plan_of(start: Start, data: RubricDataModule, trainer: Trainer) -> RunPlan:
    fitting, settings = lightning.is_fitting(trainer), start.spec.settings
    return RunPlan(
        train_tasks=data.train_tasks,
        held_out=data.held_out if trainer.limit_val_batches else {},
        batch=data.batch,
        steps=range(start.step, trainer.max_steps if fitting else start.step),
        evaluations=lightning.planned_evaluations(trainer),
        prompts_per_step=data.prompts_per_step,
        group_size=settings["group_size"],
        max_new_tokens=settings["max_new_tokens"],
        fitting=fitting,
        resumed=start.same_run,
        new_judge="model.judge" in start.changes,
    )
