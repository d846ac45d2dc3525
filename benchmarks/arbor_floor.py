"""What a floor on the group's standard deviation does to ARBOR, when its critic is right, random or misleading.

    OMP_NUM_THREADS=1 python benchmarks/arbor_floor.py

The toy is that of arbor_toy.py. Half the training tasks need 3 or 4 sources, so plain GRPO has something to learn. The
others need all six, and their groups are nearly always flat. The held-out tasks need 4.
"""

import logging
import re
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from arbor_toy import RUBRIC, OutcomeJudge, ProcessJudge, tiny, visited

from lit_rubric import Criterion, Task
from lit_rubric.callbacks.arbor import ArborBufferCallback, prompts

STEPS, SEEDS, FLOORS = 24, range(5, 10), (0.0, 0.5)
# How much each critic likes an attempt, given the sources that its task needs.
CRITICS: dict[str, Callable[[str, int], float]] = {
    "perfect": lambda text, needed: visited(text),
    "noise": lambda text, needed: zlib.crc32(text.encode()),
    # Success first, so that it goes with the outcome and does not retire. Then brevity, which works against success.
    "misleading": lambda text, needed: 100 * (visited(text) >= needed) - len(text),
}


def tasks(needed: Sequence[int], prefix: str) -> list[Task]:
    plain = tiny.tasks(len(needed), prefix)
    return [replace(task, rubric=(Criterion(str(n)),)) for task, n in zip(plain, needed, strict=True)]


TRAIN, HELD_OUT = tasks([3, 4, 6, 6] * 8, "t"), tasks([4] * 16, "v")
NEEDED = {task.messages[0]["content"]: int(task.rubric[0].text) for task in TRAIN}


class ScriptedCritic(ProcessJudge):
    """Its model's name picks one of `CRITICS`."""

    async def ask(self, messages: Any, reply: Any) -> Any:
        if reply is not prompts.Comparison:
            return await super().ask(messages, reply)
        _, task, *attempts = (m[2].strip() for m in re.finditer(r"<([\w-]+)>(.*?)</\1>", messages[-1]["content"], re.S))
        first, second = (CRITICS[self.model](text, NEEDED[task.removeprefix("user: ")]) for text in attempts)
        return reply(winner="tie" if first == second else "first" if first > second else "second")


def run(critic: str | None, floor: float, seed: int) -> tuple[float, float, float]:
    """The held-out success, the flat groups' share of the advantage, and the share of steps that left a rubric."""
    callbacks = [ArborBufferCallback(ScriptedCritic(critic), rubrics=[RUBRIC], std_floor=floor)] if critic else []
    model = tiny.module(judge=OutcomeJudge(), group_size=8, val_samples=16)
    data = tiny.data(train=TRAIN, val=HELD_OUT, prompts_per_step=8)
    with tempfile.TemporaryDirectory() as root:
        tiny.fit(root, callbacks, STEPS, model=model, datamodule=data, seed=seed, val_check_interval=STEPS)
        flat, pool = ([*tiny.curve(model, f"arbor/{x}").values()] or [0] for x in ("flat_advantage_share", "common"))
        return tiny.curve(model, "eval/train_judge")[STEPS], float(np.mean(flat)), float(np.mean(np.sign(pool)))


def row(critic: str | None, floor: float, seeds: Sequence[int]) -> str:
    success, flat, pool = zip(*(run(critic, floor, seed) for seed in seeds), strict=True)
    scores = f"{np.mean(success):.2f} ({', '.join(f'{x:.2f}' for x in success)})"
    if not critic:
        return f"GRPO: {scores}"
    return f"{critic}, floor {floor:g}: {scores}; flat groups {np.mean(flat):.0%}; rubric in pool {np.mean(pool):.0%}"


if __name__ == "__main__":
    logging.disable()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    for critic, floor in [(None, 0.0), *((critic, floor) for critic in CRITICS for floor in FLOORS)]:
        print(row(critic, floor, SEEDS), flush=True)
    print(f"{time.process_time():.0f} s of CPU")
