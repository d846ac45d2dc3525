"""The Defense base class, and how the answers of several defenses combine."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from lightning.pytorch import Callback
from numpy.typing import ArrayLike

from .. import background
from ..errors import InputError, require
from ..judges.ledger import charged_to
from ..run.interface import RunCallback
from ..types import Floats, Group, Scored, Task
from .loss import Objective
from .reward import invalid_score, is_flat, score


class Defense(RunCallback):
    """A callback that shapes the reward. Override any of its methods.

    Defenses return contributions and the core combines them, so their order cannot change a result. Draw random
    numbers from `group.rng`. Change state in `on_step_end`: a step that is cut short is then run again whole.
    """

    std_floor: float = 0.0
    """The least standard deviation to divide by in a group that only bonuses rank, or their size would cancel."""

    def check(self, tasks: Sequence[Task]) -> None:
        """Called with the training tasks before the model loads. Raise `InputError` if they do not suit."""

    def weigh(self, group: Group) -> ArrayLike | None:
        """A factor for each criterion's weight. The factors of all defenses are multiplied."""
        return None

    async def bonus(self, groups: Sequence[Group]) -> Sequence[ArrayLike] | None:
        """For each group, a reward per episode. The bonuses of all defenses are summed."""
        return None

    def keep(self, scored: Scored) -> bool:
        """Whether to train on the group. Every defense must agree."""
        return True


class Defenses:
    """The defenses among a trainer's callbacks, in `state_key` order, since a float sum depends on its order."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.active = sorted((c for c in callbacks if isinstance(c, Defense)), key=lambda defense: defense.state_key)
        keys = [defense.state_key for defense in self.active]
        for key in keys:
            require(keys.count(key) == 1, f"{key} is listed twice: remove one, or give each its own state_key.")

    def check(self, tasks: Sequence[Task]) -> None:
        for defense in self.active:
            defense.check(tasks)

    def score(self, groups: Sequence[Group], objective: Objective) -> tuple[Scored, ...]:
        bases = [self._base(group) for group in groups]
        bonuses = background.run(self._bonuses(tuple(groups)))
        floor = max([objective.std_floor, *(defense.std_floor for defense in self.active)])
        for_flat_groups = replace(objective, std_floor=floor)
        scored = []
        for group, (base, restored), bonus in zip(groups, bases, bonuses, strict=True):
            reward = _with_ungraded_last(_with_invalid_last(group, base + bonus))
            advantage = (for_flat_groups if is_flat(base) else objective).advantage(reward)
            scored.append(Scored(group, base, reward, advantage, restored))
        return tuple(scored)

    def keep(self, scored: Sequence[Scored]) -> tuple[Scored, ...]:
        return tuple(one for one in scored if all(_decision(defense, one) for defense in self.active))

    def _base(self, group: Group) -> tuple[Floats, bool]:
        full = weights = group.task.weights
        for defense in self.active:
            if (answer := defense.weigh(group)) is not None:
                weights = weights * _factors(defense, answer, group)
        restored = bool((full > 0).any() and not (weights > 0).any())
        if restored:
            weights = full
        return np.where(group.valid, score(group.verdicts, weights), invalid_score(weights)), restored

    async def _bonuses(self, groups: tuple[Group, ...]) -> list[Floats]:
        totals = [np.zeros(len(group.episodes)) for group in groups]
        answers = await asyncio.gather(*(_charged_bonus(defense, groups) for defense in self.active))
        for defense, answer in zip(self.active, answers, strict=True):
            if answer is not None:
                source = f"{defense.state_key}.bonus"
                require(len(answer) == len(groups), f"{source} answered for {len(answer)} of {len(groups)} groups.")
                for total, bonus in zip(totals, answer, strict=True):
                    total += _finite(source, bonus, len(total), "episode")
        return totals


async def _charged_bonus(defense: Defense, groups: tuple[Group, ...]) -> Sequence[ArrayLike] | None:
    with charged_to(defense.ledger_account):
        return await defense.bonus(groups)


def _with_ungraded_last(rewards: Floats) -> Floats:
    """Outages are waited out, so a failure that remains may be the response's own doing, and must not pay."""
    ungraded = np.isnan(rewards)
    return rewards if ungraded.all() else np.where(ungraded, np.nanmin(rewards), rewards)


def _with_invalid_last(group: Group, rewards: Floats) -> Floats:
    """Bonuses must not lift a broken format above a valid answer, nor sink a valid answer below it."""
    lowest_valid = rewards[group.valid & group.graded].min(initial=np.inf)
    return np.where(group.valid, rewards, np.minimum(rewards, lowest_valid))


def _finite(source: str, answer: ArrayLike, count: int, unit: str) -> Floats:
    values = np.asarray(answer, dtype=np.float64)
    require(values.shape == (count,), f"{source} must give one number per {unit} ({count}), not shape {values.shape}.")
    require(np.isfinite(values).all(), f"{source} gave a number that is not finite.")
    return values


def _factors(defense: Defense, answer: ArrayLike, group: Group) -> Floats:
    source = f"{defense.state_key}.weigh"
    factors = _finite(source, answer, len(group.task.rubric), "criterion")
    require((factors >= 0).all(), f"{source} gave a negative factor, which would turn a merit into a fault.")
    for criterion, factor in zip(group.task.rubric, factors, strict=True):
        if factor == 0 and (criterion.protected or criterion.weight < 0):
            raise InputError(f"{source} dropped {criterion.text!r}, but faults and protected criteria must stay.")
    return factors


def _decision(defense: Defense, scored: Scored) -> bool:
    answer = defense.keep(scored)
    require(isinstance(answer, bool | np.bool_), f"{defense.state_key}.keep must give True or False.")
    return answer
