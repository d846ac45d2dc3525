"""Times the judges: `python benchmarks/judges.py api`, `local` or `replay RUN`."""

import asyncio
import json
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli
from loopback import judge_server

from lit_rubric import Criterion, EntailmentJudge, Judge, LLMJudge, SimilarityJudge, Task, background
from lit_rubric.run.folder import RunFolder

QUESTION = "Why is the sky blue?"
SENTENCE = "Molecules of air scatter the short blue waves of sunlight far more than the long red ones, in case {}. "


def api(responses: int = 128, criteria: int = 30, step: float = 2.3, latency: float = 1.0, rounds: int = 8) -> None:
    """How much an LLM judge on loopback slows a thread of small torch operations.

    Args:
        responses: Graded in each step, about 500 tokens each.
        criteria: In the rubric.
        step: Seconds in a step.
        latency: Seconds that the server takes for a reply.
        rounds: Pairs of a step without grading and a step with it.
    """
    torch.set_num_threads(1)
    slowdowns, costs = [], []
    with judge_server(latency) as server, tempfile.TemporaryDirectory() as os.environ["LIT_RUBRIC_CACHE"]:
        judge, task = LLMJudge(**server), _task(criteria)
        background.run(_grade(judge, task, [f"warm-up {i}" for i in range(responses)]))
        for number in range(rounds):
            alone = _operations(step)
            before = time.process_time() - time.thread_time()
            texts = [SENTENCE.format((number, i)) * 20 for i in range(responses)]
            grading = background.submit(_grade(judge, task, texts))
            slowdowns.append(1 - _operations(step) / alone)
            background.wait(grading)
            costs.append((time.process_time() - time.thread_time() - before) / responses)
    assert judge.llm.usage.calls == (rounds + 1) * responses and not judge.llm.usage.failures
    print(f"slowdown: median {statistics.median(slowdowns):.1%}, from {min(slowdowns):.1%} to {max(slowdowns):.1%}")
    print(f"CPU in the training process: {statistics.median(costs) * 1e3:.2f} ms a response")


def local(responses: int = 48, criteria: int = 8, sentences: int = 2) -> None:
    """How long the local judges take, once loaded.

    Args:
        responses: Graded by each judge.
        criteria: In the rubric.
        sentences: In a response, about 22 tokens each.
    """
    task = _task(criteria)
    texts = ["".join(SENTENCE.format(i + j) for j in range(sentences)) for i in range(responses)]
    for judge in SimilarityJudge(), EntailmentJudge():
        background.run(judge.grade(task, "Warm-up."))
        started, cpu = time.perf_counter(), time.process_time()
        background.run(_grade(judge, task, texts))
        print(f"{judge!r}: {time.perf_counter() - started:.2f} s, {time.process_time() - cpu:.2f} s of CPU")


def replay(run: Path, step: int = 10) -> None:
    """How long the local judges take on a quickstart's held-out responses, and how far they are from its verdicts.

    Args:
        run: The run's folder.
        step: Of the evaluation.
    """
    folder = RunFolder(run)
    tasks = {
        row["id"]: Task(row["id"], tuple(row["messages"]), tuple(Criterion(**each) for each in row["rubric"]))
        for row in map(json.loads, folder.held_out().read_bytes().splitlines())
    }
    rows = [json.loads(line) for line in folder.samples("eval", step).read_bytes().splitlines()]
    for judge, column in (SimilarityJudge(), "train_verdicts"), (EntailmentJudge(), "gold_verdicts"):
        background.run(judge.grade(_task(1), SENTENCE))
        started = time.process_time()
        verdicts = [background.run(judge.grade(tasks[row["id"]], row["response"])) for row in rows]
        seconds = time.process_time() - started
        moved = np.abs(np.concatenate(verdicts) - np.concatenate([row[column] for row in rows]))
        print(f"{judge!r}: {seconds:.2f} s of CPU, {len(moved)} verdicts, the furthest by {moved.max():.1e}")


def _task(criteria: int) -> Task:
    rubric = tuple(Criterion(f"Says that air scatters blue light in way {i}.") for i in range(criteria))
    return Task("sky", ({"role": "user", "content": QUESTION},), rubric)


async def _grade(judge: Judge, task: Task, responses: Sequence[str]) -> None:
    await asyncio.gather(*(judge.grade(task, response) for response in responses))


def _operations(seconds: float) -> int:
    """Stands in for a thread that launches GPU kernels: every operation gives up the interpreter lock."""
    x, count, end = torch.ones(16, 16), 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        (x @ x).relu()
        count += 1
    return count


if __name__ == "__main__":
    auto_cli([api, local, replay])
