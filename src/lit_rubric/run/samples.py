"""Graded responses, as rows for the run's folder and as tables for the loggers."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from ..files import read_lines
from ..types import Group, Scored, Task
from .interface import TextTable

_SHOWN = 3


def task_rows(tasks: Iterable[Task]) -> Iterator[dict[str, Any]]:
    return map(asdict, tasks)


def read_tasks(path: Path) -> list[Task]:
    return msgspec.convert(read_lines(path), list[Task])


def graded_rows(views: Mapping[str, Sequence[Group]]) -> Iterator[dict[str, Any]]:
    """`views` has the same episodes as each judge graded them, by the judge's name."""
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


def sample_tables(prefix: str, views: Mapping[str, Sequence[Group]]) -> dict[str, TextTable]:
    """For a held-out set's first few prompts: an answer, and each judge's verdict on each criterion."""
    header, section = ["", *(f"{name} judge" for name in views)], "samples" + prefix.removeprefix("eval")
    shown = list(zip(*views.values(), strict=True))[:_SHOWN]
    return {f"{section}/{number}": TextTable(header, _sample(groups)) for number, groups in enumerate(shown, 1)}


def _sample(by_judge: Sequence[Group]) -> list[list[str]]:
    task, episode = by_judge[0].task, by_judge[0].episodes[0]
    rows = [
        [f"Prompt: {task.messages[-1]['content']}", *[""] * len(by_judge)],
        [f"Answer: {episode.transcript}", *(f"{group.outcome[0]:.2f}" for group in by_judge)],
    ]
    for index, criterion in enumerate(task.rubric):
        verdicts = (f"{group.verdicts[0, index]:.2f}" for group in by_judge)
        rows.append([f"({criterion.weight:+g}) {criterion.text}", *verdicts])
    return rows
