"""The metrics that describe a step's groups."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..run.interface import Evaluation
from ..types import Floats, Group, Scored
from .reward import is_flat


def known_mean(values: Iterable[Floats]) -> float:
    """Over the episodes that were graded; NaN if none was."""
    joined = np.concatenate(list(values))
    return float(np.nanmean(joined)) if not np.isnan(joined).all() else np.nan


def episode_metrics(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    columns: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        for episode, graded in zip(group.episodes, group.graded, strict=True):
            metrics = {"length": episode.length, "truncated": episode.truncated, "invalid": not episode.answer.valid}
            for name, value in {**metrics, "ungraded": not graded, **episode.answer.stats}.items():
                columns[f"{prefix}/{name}"].append(value)
    return {tag: float(np.mean(values)) for tag, values in columns.items()}


def reward_metrics(scored: Sequence[Scored], kept: Sequence[Scored]) -> dict[str, float]:
    return {
        "train/reward": known_mean(one.reward for one in scored),
        "train/score": known_mean(one.group.outcome for one in scored),
        "train/flat_groups": float(np.mean([is_flat(one.reward) for one in scored])),
        "train/filtered_groups": 1 - len(kept) / len(scored),
        "train/restored_rubrics": sum(one.restored for one in scored),
    }


def evaluation_metrics(evaluation: Evaluation, kl: float) -> dict[str, float]:
    prefix, groups = evaluation.prefix, evaluation.groups
    own = {f"{prefix}/train_judge": known_mean(group.outcome for group in groups), f"{prefix}/kl": kl}
    return own | episode_metrics(prefix, groups)
