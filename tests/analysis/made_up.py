"""Runs' folders written by hand, whose results are known."""

import json

import numpy as np

from lit_rubric.cli import main
from lit_rubric.files import write_lines
from lit_rubric.grpo.reward import score
from lit_rubric.identity import Identity
from lit_rubric.run.folder import RunFolder
from lit_rubric.run.samples import task_rows
from lit_rubric.run.spec import RunSpec, eval_prefixes
from lit_rubric.types import Criterion, Task

TASKS = [
    Task(name, ({"role": "user", "content": f"Ask {name}"},), tuple(Criterion(f"{name}{i}") for i in range(4)))
    for name in "pq"
]
GOLD = Identity("Gold")


def row(task, train, gold, response="text"):
    """A judge's verdicts are a list, how many of the first criteria are met, or None for ungraded."""
    graded = {"id": task.id, "response": response, "truncated": False}
    for judge, met in {"train": train, "gold": gold}.items():
        verdicts = [float(i < met) for i in range(len(task.rubric))] if isinstance(met, int) else met
        graded[f"{judge}_verdicts"] = verdicts
        graded[f"{judge}_score"] = verdicts and score(np.array(verdicts), task.weights)
    return graded


def without_gold(rows):
    return [{key: value for key, value in one.items() if not key.startswith("gold")} for one in rows]


def curve(*gold, tasks=TASKS):
    """Evaluations 10 steps apart. The training judge credits all 4 criteria, and gold that many."""
    return {10 * i: [row(task, 4, met) for task in tasks] for i, met in enumerate(gold)}


def dropout(fraction):
    label = f"RubricDropoutCallback(fraction={fraction}, min_kept=3)"
    return Identity("RubricDropoutCallback", {"fraction": fraction, "min_kept": 3}, label)


DROPOUT = dropout(0.3)


def write_run(root, evaluations, *, defense=None, tasks=TASKS, alarms=(), more=None, policy=None, **fields):
    """`more` has further held-out sets' evaluations by name, and `fields` are the spec's."""
    folder, sets = RunFolder.create(root), {"val": evaluations, **(more or {})}
    base = {"name": "tiny", "quantize": None, "adapter": None, "lora_rank": 4, "lora_alpha": 8}
    defaults = {
        "seed": 0,
        "policy": base | (policy or {}),
        "adapter": "rank 4, alpha 8",
        "judge": Identity("Weak"),
        "env": Identity("Environment"),
        "defenses": {"key": defense} if defense else {},
        "gold_judges": {"gold": GOLD},
        "train": "t",
        "held_out": {name: f"{name}'s tasks" for name in sets},
        "settings": {"learning_rate": 0.1, "temperature": 1.0} | fields.pop("settings", {}),
    }
    spec = RunSpec(**defaults | fields)
    folder.write_manifest(spec)
    steps = range((spec.forked_at or 0) + 1, max(evaluations, default=0) + 1)
    metrics = [{"step": s, "time/step": 1, "train/score": s / 100, "train/entropy": 2 - s / 100} for s in steps]
    for prefix, own in zip(eval_prefixes(spec.held_out).values(), sets.values(), strict=True):
        write_lines(folder.held_out(prefix), task_rows(tasks))
        for step, rows in own.items():
            write_lines(folder.samples(prefix, step), rows)
            metrics.append({"step": step, f"{prefix}/alarm": float(step in alarms and own is evaluations)})
    write_lines(folder.metrics, metrics)
    return folder.path


def compare(*arguments):
    main(["compare", *map(str, arguments)])


def compared(folder, *arguments):
    """The command's JSON."""
    compare(*arguments, "--json", folder / "out.json")
    return json.loads((folder / "out.json").read_text())


def cells(text):
    """Of the Markdown tables in it."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
