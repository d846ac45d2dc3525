"""Trains the hacking lab with each defense and seed, and compares the runs. See docs/hacking-lab.md."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jsonargparse import auto_cli

COMMAND = (sys.executable, "-m", "lit_rubric")
ARMS = {
    "none": "",
    "dropout-0.3": "--config defenses/dropout",
    "dropout-0.5": "--config defenses/dropout --trainer.callbacks.fraction 0.5",
    "pow3r": "--config defenses/pow3r",
}


def main(out: Path = Path("runs/lab"), seeds: int = 3, jobs: int = 2) -> None:
    """Each run has one thread, so that its result does not depend on `jobs`.

    Args:
        out: A new folder for the runs, their logs, the report, the plot and the CSV.
        seeds: For each arm.
        jobs: Runs at once.
    """
    out.mkdir(parents=True)

    def train(arm: str, seed: int) -> None:
        arguments = ["fit", "--config", "hacking-lab", *ARMS[arm].split(), f"--seed_everything={seed}"]
        with (out / f"{arm}-{seed}.log").open("w") as log:
            command = [*COMMAND, *arguments, f"--trainer.default_root_dir={out / arm}"]
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=log, check=True)
        print(f"Trained {arm}, seed {seed}.", flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        for run in [pool.submit(train, arm, seed) for arm in ARMS for seed in range(seeds)]:
            run.result()
    outputs = ["--html", out / "report.html", "--plot", out / "plot.png", "--csv", out / "results.csv"]
    subprocess.run([*COMMAND, "compare", *(out / arm for arm in ARMS), *outputs], check=True)


if __name__ == "__main__":
    auto_cli(main)
