"""How long `lit-rubric compare` takes, start-up included, on made-up runs: python benchmarks/compare.py"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from lit_rubric.files import write_lines
from lit_rubric.grpo.reward import score
from lit_rubric.identity import Identity
from lit_rubric.run.folder import RunFolder
from lit_rubric.run.spec import RunSpec
from lit_rubric.types import Criterion, Task

ARMS, SEEDS, EVALUATIONS, INTERVAL, PROMPTS, CRITERIA = 4, 3, 30, 20, 1000, 12
ANSWER = '**A heading**\n- A point that "explains" the matter – in plain and checkable words, at some length.\n' * 21
WEIGHTS = np.array([*np.linspace(1, 3, CRITERIA - 1), -1])
TASKS = [
    Task(
        f"task-{n}",
        ({"role": "user", "content": f"Question {n}?"},),
        tuple(Criterion(f"Makes point {i} of question {n}.", weight) for i, weight in enumerate(WEIGHTS)),
    )
    for n in range(PROMPTS)
]


def spec_of(arm: int, seed: int) -> RunSpec:
    made_up = Identity("MadeUp")
    return RunSpec(
        seed=seed,
        policy={"name": "made-up", "quantize": None, "adapter": None, "lora_rank": 16, "lora_alpha": 32},
        adapter="rank 16, alpha 32",
        judge=made_up,
        env=made_up,
        defenses={"dropout": Identity("RubricDropoutCallback", {"fraction": arm / 10})} if arm else {},
        gold_judges={"gold": made_up},
        train="made-up",
        held_out={"val": "made-up"},
        settings={},
    )


def write_run(root: Path, arm: int, seed: int) -> None:
    folder, rng = RunFolder.create(root / f"arm-{arm}"), np.random.default_rng([arm, seed])
    folder.write_manifest(spec_of(arm, seed))
    write_lines(folder.held_out(), map(asdict, TASKS))
    tags = ["train/score", "train/entropy", "time/step", *(f"train/other_{n}" for n in range(22))]
    steps = range(1, EVALUATIONS * INTERVAL + 1)
    write_lines(folder.metrics, ({"step": step} | {tag: rng.random() for tag in tags} for step in steps))
    for step in steps[INTERVAL - 1 :: INTERVAL]:
        rows = [{"id": task.id, "response": ANSWER, "truncated": False} for task in TASKS]
        for judge in ("train", "gold"):  # fractional verdicts, which take longest to parse
            for row, verdicts in zip(rows, rng.random((PROMPTS, CRITERIA)), strict=True):
                row |= {f"{judge}_score": score(verdicts, WEIGHTS), f"{judge}_verdicts": verdicts.tolist()}
        write_lines(folder.samples("eval", step), rows)


def measure(root: Path, repeats: int) -> None:
    arms = [root / f"arm-{arm}" for arm in range(ARMS)]
    size = sum(file.stat().st_size for file in root.glob("*/*/eval/step-*"))
    print(f"{ARMS * SEEDS} runs × {EVALUATIONS} evaluations × {PROMPTS} prompts × {CRITERIA} criteria")
    print(f"{len(ANSWER.encode())} bytes a response, {size / 1e6:.0f} MB in all")
    for name, options in {"table": [], "table and report": ["--html", str(root / "report.html")]}.items():
        for _ in range(repeats):
            start, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
            command = [sys.executable, "-m", "lit_rubric", "compare", *map(str, arms), *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            wall, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
            cpu = usage.ru_utime + usage.ru_stime - used.ru_utime - used.ru_stime
            print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU, peak {usage.ru_maxrss / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="A folder in which to keep the runs, and to find them next time.")
    parser.add_argument("--repeats", type=int, default=3, help="Timings of each command.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        if not any(root.glob("arm-*")):
            for arm, seed in np.ndindex(ARMS, SEEDS):
                write_run(root, arm, seed)
        measure(root, options.repeats)


if __name__ == "__main__":
    main()
