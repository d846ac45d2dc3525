"""The figures that describe a step's groups."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..reward import is_flat
from ..types import Floats, Group, Scored

log = logging.getLogger(__name__)


def known_mean(values: Iterable[Floats]) -> float:
    """Over the episodes that were graded; NaN if none was."""
    joined = np.concatenate(list(values))
    return float(np.nanmean(joined)) if not np.isnan(joined).all() else np.nan


def episode_figures(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    columns: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        for episode, graded in zip(group.episodes, group.graded, strict=True):
            figures = {"length": episode.length, "truncated": episode.truncated, "invalid": not episode.answer.valid}
            for name, value in {**figures, "ungraded": not graded, **episode.answer.stats}.items():
                columns[f"{prefix}/{name}"].append(value)
    return {tag: float(np.mean(values)) for tag, values in columns.items()}


def reward_figures(scored: Sequence[Scored], kept: Sequence[Scored]) -> dict[str, float]:
    return {
        "train/reward": known_mean(one.reward for one in scored),
        "train/score": float(np.clip(known_mean(one.group.outcome for one in scored), 0, 1)),
        "train/flat_groups": float(np.mean([is_flat(one.reward) for one in scored])),
        "train/filtered_groups": 1 - len(kept) / len(scored),
        "train/restored_rubrics": sum(one.restored for one in scored),
    }


class SignalWatch:
    """Warns, with the likeliest cause, when several steps in a row have had nothing to learn from."""

    PATIENCE = 3

    def __init__(self) -> None:
        self._idle = 0

    def observe(self, scored: Sequence[Scored], kept: Sequence[Scored]) -> None:
        self._idle = 0 if any(one.advantage.any() for one in kept) else self._idle + 1
        if self._idle == self.PATIENCE:
            log.warning("No learning signal for %d steps in a row: %s.", self._idle, _cause(scored))


def _cause(scored: Sequence[Scored]) -> str:
    answers = [[episode.answer for episode in one.group.episodes] for one in scored]
    if any(one.advantage.any() for one in scored):
        return "a defense filtered out every group whose rewards differ"
    if all(one.group.graded.sum() < 2 for one in scored):
        return "the judge could not grade the answers"
    if not any(answer.valid for group in answers for answer in group):
        return "no episode kept to the environment's format"
    if not any(answer.text for group in answers for answer in group):
        return "every answer is empty. If thinking never ends, raise model.max_new_tokens or turn thinking off"
    if all(len({answer.text for answer in group}) == 1 for group in answers):
        return "each group's answers are identical. Raise model.temperature"
    mean = known_mean(one.reward for one in scored)
    return f"each group's answers got equal rewards ({mean:.2f} on average). The rubrics may be too hard or too easy"
