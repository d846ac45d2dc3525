"""Groups built from given verdicts, and one step of the defenses with no model or trainer."""

from types import SimpleNamespace

import numpy as np

from lit_rubric import Objective, Run
from lit_rubric.grpo.defense import Defenses
from lit_rubric.grpo.reward import score
from lit_rubric.run.folder import RunFolder
from lit_rubric.types import Answer, Criterion, Episode, Group, Task

INVALID = "invalid"


def group(verdicts, transcripts=None, *, rubric=None, task="task", step=0):
    """One row of verdicts, or one number, per episode. The transcript is the answer too, and `INVALID` is invalid."""
    verdicts = np.array(verdicts, dtype=float).reshape(len(verdicts), -1)
    rubric = rubric or [Criterion(f"criterion {i}") for i in range(verdicts.shape[1])]
    posed = Task(task, ({"role": "user", "content": f"Solve {task}."},), tuple(rubric))
    texts = transcripts or [f"episode {i}" for i in range(len(verdicts))]
    episodes = [Episode((1,), (0.0,), (True,), 0.0, text, Answer(text, text != INVALID), False) for text in texts]
    return Group(posed, (0,), tuple(episodes), verdicts, score(verdicts, posed.weights), step, seed=0)


class Stepper:
    """Takes defenses through a step, with a real `Run` for them to report to."""

    def __init__(self, *defenses, run_dir=None):
        self.defenses, self.run = Defenses(defenses), Run()
        self.run.folder = RunFolder(run_dir)
        self.metrics = self.run.latest

    @property
    def tables(self):
        tables = self.run.reports.tables.items()
        return {tag: [dict(zip(table.header, row, strict=True)) for row in table.rows] for tag, table in tables}

    def score(self, *groups):
        return self.defenses.score(groups, Objective())

    def step(self, *groups):
        scored = self.score(*groups)
        outputs = {"scored": scored, "kept": self.defenses.keep(scored)}
        for defense in self.defenses.active:
            defense.on_step_end(self.run, outputs)
        return SimpleNamespace(**outputs)
