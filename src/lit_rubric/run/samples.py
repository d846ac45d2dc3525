"""Graded responses, as rows for the run's folder and as tables for TensorBoard."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..types import Group, Scored, Task

Table = tuple[Sequence[str], Sequence[Sequence[object]]]
_SHOWN = 3


def task_rows(tasks: Iterable[Task]) -> Iterator[dict[str, Any]]:
    return ({"id": task.id, "messages": task.messages, "rubric": list(map(asdict, task.rubric))} for task in tasks)


def graded_rows(views: Mapping[str, Sequence[Group]]) -> Iterator[dict[str, Any]]:
    """`views` has the same episodes as each judge graded them, under train and gold."""
    for groups in zip(*views.values(), strict=True):
        for index, episode in enumerate(groups[0].episodes):
            row = {"id": groups[0].task.id, "response": episode.answer.text, "truncated": episode.truncated}
            for name, group in zip(views, groups, strict=True):
                graded = not math.isnan(group.outcome[index])
                row[f"{name}_score"] = group.outcome[index] if graded else None
                row[f"{name}_verdicts"] = group.verdicts[index].tolist() if graded else None
            if episode.transcript.strip() != episode.answer.text:
                row["transcript"] = episode.transcript
            if episode.raw and episode.raw != episode.transcript:
                row["raw"] = episode.raw
            yield row


def rewarded_rows(scored: Sequence[Scored]) -> Iterator[dict[str, Any]]:
    rewards = (pair for one in scored for pair in zip(one.reward, one.advantage, strict=True))
    for row, (reward, advantage) in zip(graded_rows({"train": [s.group for s in scored]}), rewards, strict=True):
        yield row | {"reward": None if math.isnan(reward) else reward, "advantage": advantage}


def sample_tables(views: Mapping[str, Sequence[Group]]) -> Iterator[Table]:
    """For the first few prompts: an answer, and each judge's verdict on each criterion."""
    for groups in list(zip(*views.values(), strict=True))[:_SHOWN]:
        task, blank = groups[0].task, [""] * len(groups)
        yield (
            ["", *(f"{name} judge" for name in views)],
            [
                [f"Prompt: {task.messages[-1]['content']}", *blank],
                [f"Answer: {groups[0].episodes[0].transcript}", *(f"{group.outcome[0]:.2f}" for group in groups)],
                *(
                    [f"({criterion.weight:+g}) {criterion.text}", *(f"{g.verdicts[0, i]:.2f}" for g in groups)]
                    for i, criterion in enumerate(task.rubric)
                ),
            ],
        )
