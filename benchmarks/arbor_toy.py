"""ARBOR against plain GRPO on a toy task where nearly every group is all-wrong at first.

    OMP_NUM_THREADS=1 python benchmarks/arbor_toy.py

A tiny random model writes up to 10 letters. Six letters stand for sources, and a hard task is solved only by visiting
all six. An easy task needs any two. The process judge is a script that knows this, so the experiment tests ARBOR's
machinery, and says nothing of whether an LLM can find a good rubric.
"""

import logging
import re
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import transformers

from lit_rubric import LLM, Criterion
from lit_rubric.callbacks.arbor import ArborBufferCallback, prompts

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

SOURCES, RUBRIC = set("abcdef"), "Visits more of the sources."
STEPS, SEEDS = 120, range(8)
ARMS = [
    (0, "GRPO"),
    (0, "ARBOR, empty memory"),
    (0, "ARBOR, given the rubric"),
    (0, "ARBOR, given the rubric, no floor"),
    (2, "GRPO"),
    (2, "ARBOR, empty memory"),
    (2, "ARBOR, empty memory, no floor"),
]


def visited(text):
    return len(SOURCES & set(text))


class OutcomeJudge:
    async def grade(self, task, response):
        return [float(visited(response) >= int(task.rubric[0].text))]


class ProcessJudge(LLM):
    async def ask(self, messages, reply):
        if reply is prompts.Draft:
            return reply(rubric=RUBRIC)
        if reply is prompts.Consolidation:
            return reply(rubrics=[RUBRIC])
        first, second = (
            visited(m[2]) for m in re.finditer(r"<(\w+-attempt-\w+)>(.*?)</\1>", messages[-1]["content"], re.S)
        )
        return reply(winner="tie" if first == second else "first" if first > second else "second")


def tasks(count, easy, prefix):
    needed = [2] * easy + [len(SOURCES)] * (count - easy)
    return [
        replace(task, rubric=(Criterion(str(n)),)) for task, n in zip(tiny.tasks(count, prefix), needed, strict=True)
    ]


def run(easy, arm, seed):
    """The held-out success on hard tasks, the first pass's all-wrong share, and when the pool got a rubric."""
    options = {"rubrics": [RUBRIC] if "given" in arm else []} | ({"std_floor": 0.0} if "no floor" in arm else {})
    callbacks = [ArborBufferCallback(ProcessJudge("scripted"), **options)] if "ARBOR" in arm else []
    model = tiny.module(judge=OutcomeJudge(), group_size=8, learning_rate=1e-2, val_samples=16)
    data = tiny.data(train=tasks(32, easy, "t"), val=tasks(16, 0, "v"), prompts_per_step=8)
    with tempfile.TemporaryDirectory() as root:
        tiny.fit(root, callbacks, STEPS, model=model, datamodule=data, seed=seed, val_check_interval=60)
        all_wrong = list(tiny.curve(model, "arbor/all_wrong_flat_before").values())[:4]
        first_rubric = next((step for step, size in tiny.curve(model, "arbor/common").items() if size), None)
        return tiny.curve(model, "eval/train_judge"), all_wrong, first_rubric


if __name__ == "__main__":
    logging.disable()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    for easy, arm in ARMS:
        success, all_wrong, first_rubric = zip(*(run(easy, arm, seed) for seed in SEEDS), strict=True)
        line = f"{easy} of 32 easy, {arm}: " + ", ".join(" → ".join(f"{x:.2f}" for x in s.values()) for s in success)
        if "ARBOR" in arm:
            line += f"; all-wrong at first {np.mean(all_wrong):.0%}; a rubric after steps {first_rubric}"
        print(line, flush=True)
    print(f"{time.process_time():.0f} s of CPU")
