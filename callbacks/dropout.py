"""Rubric Dropout (arXiv 2608.11669): no criterion is always there to be exploited."""

from collections.abc import Sequence

import numpy as np

from lit_rubric import Defense, Floats, Group, Run, StepOutput, Task, require


class RubricDropoutCallback(Defense):
    """Rewards each group on a random part of its rubric. The mask comes after grading, so it costs no judge call.

    Args:
        fraction: The chance that a criterion is dropped. Faults and protected criteria never are.
        min_kept: Criteria of positive weight that always stay.
    """

    def __init__(self, fraction: float = 0.3, min_kept: int = 3) -> None:
        require(0 <= fraction < 1, f"RubricDropoutCallback's fraction must be at least 0 and under 1, not {fraction}.")
        require(min_kept >= 1, f"RubricDropoutCallback's min_kept must be 1 or more, not {min_kept}.")
        self.fraction, self.min_kept = fraction, min_kept

    def __repr__(self) -> str:
        return f"RubricDropoutCallback(fraction={self.fraction:g}, min_kept={self.min_kept})"

    def check(self, tasks: Sequence[Task]) -> None:
        require(
            any(self._spare(task) and any(criterion.droppable for criterion in task.rubric) for task in tasks),
            f"RubricDropoutCallback has nothing to drop: no task has more than {self.min_kept} criteria of positive "
            "weight with an unprotected one among them. Remove the callback.",
        )

    def weigh(self, group: Group) -> Floats:
        rng, rubric = group.rng("rubric dropout"), group.task.rubric
        drawn = np.flatnonzero((rng.random(len(rubric)) < self.fraction) & [c.droppable for c in rubric])
        mask = np.ones(len(rubric))
        mask[rng.permutation(drawn)[: self._spare(group.task)]] = 0
        return mask

    def on_step_end(self, run: Run, step: StepOutput) -> None:
        masks = np.concatenate([self.weigh(scored.group) for scored in step["scored"]])
        run.report({"dropout/dropped": 1 - masks.mean()})

    def _spare(self, task: Task) -> int:
        return max(0, sum(criterion.weight > 0 for criterion in task.rubric) - self.min_kept)
