"""DAPO's filter: train only on groups whose episodes differ."""

from typing import Literal

from lit_rubric import Defense, Scored, is_flat, require


class GroupFilterCallback(Defense):
    """Leaves groups with no signal out of the update, as DAPO does. It samples no others in their place.

    Args:
        by: What must differ within a group. `reward` is the final reward, which keeps the groups that a bonus
            rescues. `outcome` is the score on the full rubric, before any defense.
    """

    def __init__(self, by: Literal["reward", "outcome"] = "reward") -> None:
        require(by in ("reward", "outcome"), f"The group filter goes by 'reward' or 'outcome', not {by!r}.")
        self.by = by

    def __repr__(self) -> str:
        return f"{type(self).__name__}(by={self.by})"

    def keep(self, scored: Scored) -> bool:
        return not is_flat(scored.reward if self.by == "reward" else scored.group.outcome)
