"""POW3R (arXiv 2605.20164): more weight for the criteria on which a prompt's rollouts disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rubric import Defense, Floats, Group, InputError, Run, RunPlan, StepOutput, Task, is_flat, require

_VARIANCE_FLOOR = 1e-4


class Pow3rCallback(Defense):
    """Keeps a factor α per prompt and criterion, learnt on one visit to the prompt and used on the next.

    It is here as a control: in the Rubric Dropout paper it did worse than no defense.

    Args:
        strength: How far α's target moves from 1 towards the criterion's relative spread.
        rate: How far α moves towards its target on each visit.
        low: The least α.
        high: The greatest α.
        min_graded: The share of a group's episodes that must have verdicts for α to move.
    """

    def __init__(
        self, strength: float = 0.5, rate: float = 0.2, low: float = 0.67, high: float = 1.5, min_graded: float = 0.75
    ) -> None:
        for name, share in {"strength": strength, "rate": rate, "min_graded": min_graded}.items():
            require(0 < share <= 1, f"POW3R's {name} must be in (0, 1], not {share}.")
        require(0 < low <= 1 <= high, f"POW3R needs 0 < low ≤ 1 ≤ high, not {low} and {high}.")
        self.strength, self.rate, self.low, self.high, self.min_graded = strength, rate, low, high, min_graded
        self._alphas: dict[str, list[float]] = {}

    def __repr__(self) -> str:
        settings = f"strength={self.strength}, rate={self.rate}, low={self.low}, high={self.high}"
        return f"{type(self).__name__}({settings}, min_graded={self.min_graded})"

    def check(self, tasks: Sequence[Task]) -> None:
        require(
            any(np.count_nonzero(task.weights) > 1 for task in tasks),
            "Pow3rCallback has nothing to reweigh: no task has two criteria. Remove the callback.",
        )

    def on_plan(self, plan: RunPlan) -> None:
        """Refuses a run in which every factor would be 1. One that has begun may always finish."""
        if plan.resumed or not plan.fitting:
            return
        visited = set(self._alphas)
        for step in plan.steps:
            tasks = plan.batch(step).tasks
            if any(_is_unbalanced(task) or (task.id in visited and _can_learn(task)) for task in tasks):
                return
            visited |= {task.id for task in tasks}
        passes = len(plan.steps) * plan.prompts_per_step / len(plan.train_tasks)
        raise InputError(
            "Pow3rCallback would change no weight: it acts from a prompt's second visit, on criteria that share a "
            f"category, and this run makes {passes:.2f} passes over the training tasks. Raise trainer.max_steps, lower "
            "data.train_size, or remove the callback."
        )

    def weigh(self, group: Group) -> Floats:
        """α, scaled so that every category has the same total weight."""
        alpha, weights = self._alpha(group.task), np.abs(group.task.weights)
        categories = _categories(group.task)
        for members in categories:
            alpha[members] *= weights.sum() / len(categories) / (alpha * weights)[members].sum()
        return alpha

    def on_step_end(self, run: Run, step: StepOutput) -> None:
        groups = [scored.group for scored in step["scored"]]
        run.report({"pow3r/revisited": sum(group.task.id in self._alphas for group in groups) / len(groups)})
        for group in groups:
            self._learn(group)

    def state_dict(self) -> dict[str, Any]:
        return {"alphas": dict(self._alphas)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._alphas = dict(state_dict["alphas"])

    def _alpha(self, task: Task) -> Floats:
        # A run forked onto other data can meet an old id with another rubric.
        known = self._alphas.get(task.id, [])
        return np.array(known) if len(known) == len(task.rubric) else np.ones(len(task.rubric))

    def _learn(self, group: Group) -> None:
        judged = group.graded & group.valid
        if judged.mean() < self.min_graded:
            return
        variance = group.verdicts[judged].var(0)
        spread = np.sqrt(variance + _VARIANCE_FLOOR)
        relative = np.ones_like(spread)
        for members in _categories(group.task):
            weights = np.abs(group.task.weights[members])
            relative[members] = spread[members] / np.average(spread[members], weights=weights)
        target = np.clip(1 + self.strength * (relative - 1), self.low, self.high)
        alpha = (1 - self.rate) * self._alpha(group.task) + self.rate * target
        self._alphas[group.task.id] = np.clip(alpha, self.low, self.high).tolist()


def _categories(task: Task) -> list[list[int]]:
    """The indices of each category's criteria. Those without a category make one; those without weight, none."""
    members: dict[str, list[int]] = {}
    for index, criterion in enumerate(task.rubric):
        if criterion.weight:
            members.setdefault(criterion.category, []).append(index)
    return list(members.values())


def _is_unbalanced(task: Task) -> bool:
    """Whether its categories differ in total weight, so that it is reweighed on its first visit too."""
    totals = [np.abs(task.weights[members]).sum() for members in _categories(task)]
    return not is_flat(np.array(totals))


def _can_learn(task: Task) -> bool:
    """α moves weight only within a category."""
    return any(len(members) > 1 for members in _categories(task))
