"""ARBOR's own time per step with an LLM that answers at once, when every step makes the most calls that it can.

    OMP_NUM_THREADS=1 python benchmarks/arbor_overhead.py

It covers prompts, scoring, the memory, the embedder, metrics and the memory file, but not the client or the network.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from lit_rubric import LLM, Answer, Criterion, Episode, Group, Objective, Run, StepOutput, Task
from lit_rubric.callbacks.arbor import ArborBufferCallback, MemoryRules, prompts
from lit_rubric.grpo.defense import Defenses
from lit_rubric.run.folder import RunFolder

GROUPS, STEPS, TRANSCRIPT_CHARACTERS = 16, 12, 6000


class InstantLLM(LLM):
    async def ask(self, messages, reply):
        self.usage.calls += 1
        if reply is prompts.Draft:
            return reply(rubric=f"Checks source {self.usage.calls} before answering.")
        if reply is prompts.Consolidation:
            return reply(rubrics=["Plans before it searches.", "Checks its sources.", "Stops once it has the answer."])
        return reply(winner="first")


def batch(size: int, step: int) -> list[Group]:
    texts = [f"{i:9} " * (TRANSCRIPT_CHARACTERS // 10) for i in range(size)]
    episodes = tuple(Episode((), (), (), 0.0, text, Answer("answer"), False) for text in texts)
    outcome = np.linspace(0, 1, size)
    tasks = [Task(str(i), ({"role": "user", "content": "A question?"},), (Criterion("Right"),)) for i in range(GROUPS)]
    return [Group(task, (), episodes, outcome[:, None], outcome, step, seed=0) for task in tasks]


def measure(size: int, run_dir: Path) -> None:
    # Admitting everything makes each step consolidate.
    arbor = ArborBufferCallback(InstantLLM("instant"), rules=MemoryRules(min_variance=0, min_correlation=-1))
    run = Run()
    run.folder = RunFolder(run_dir)
    seconds = []
    for step in range(STEPS):
        groups = batch(size, step)
        arbor.llm.usage.calls = 0
        start = time.perf_counter()
        scored = Defenses([arbor]).score(groups, Objective())
        arbor.on_step_end(run, StepOutput(scored=scored, kept=scored))
        seconds.append(time.perf_counter() - start)
    print(f"{GROUPS} × {size}: {arbor.llm.usage.calls} calls, median {1000 * np.median(seconds[2:]):.0f} ms a step")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for size in (8, 16):
            measure(size, Path(folder))
