"""The gold score, the best step and the alarm, when judges fail, scores are negative, or there are several sets."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from lit_rubric import Answer, Criterion, Environment, InputError
from lit_rubric.callbacks import GoldJudgeEvalCallback


class Scripted(Callback):
    """A judge whose verdicts are `script(step, number of the prompt)`, whatever the response."""

    def __init__(self, script):
        self.script, self.step = script, 0

    def __repr__(self):
        return "Scripted()"

    def on_validation_start(self, trainer, module):
        self.step = trainer.global_step

    async def grade(self, task, response):
        return self.script(self.step, int(task.id))


class NeverEmpty(Environment):
    """An empty answer would get the worst score, whatever the script says."""

    def step(self, task, turns, last):
        return Answer(f"{turns[-1]}.")


RUBRIC = (Criterion("has a"), Criterion("has z", -2.0))


def held_out(count, rubric=RUBRIC):
    return [replace(task, id=str(number), rubric=rubric) for number, task in enumerate(tiny.tasks(count, "v"))]


def fit(root, script, steps, judge=None, prompts=60):
    gold = Scripted(script)
    model, data = tiny.module(judge=judge or tiny.LetterJudge(), env=NeverEmpty()), tiny.data(val=held_out(prompts))
    return tiny.fit(
        root, [gold, GoldJudgeEvalCallback(gold)], steps, model=model, datamodule=data, val_check_interval=1
    )


def assert_best_is(step, model, root):
    expected = tiny.fit(root / "again", steps=step, model=tiny.module(env=NeverEmpty())).run_dir / "adapter"
    found = [load_file(folder / "adapter_model.safetensors") for folder in (model.run_dir / "best", expected)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def rows(model, step, prefix="eval"):
    return list(map(json.loads, (model.run_dir / prefix / f"step-{step:06d}.jsonl").read_text().splitlines()))


def test_gold_covers_the_responses_that_the_training_judge_fails_on(tmp_path):
    class Filtered(tiny.LetterJudge):
        async def grade(self, task, response):
            return None if int(task.id) % 2 else await super().grade(task, response)

    model = fit(tmp_path, lambda step, prompt: [1, prompt % 2], steps=0, judge=Filtered())
    assert model.latest["eval/gold_judge"] == pytest.approx(np.mean([row["gold_score"] for row in rows(model, 0)]))
    assert model.latest["eval/gold_coverage"] == 1 > 0.6 > model.latest["eval/train_coverage"]


@pytest.mark.parametrize("lucky", [13, 4])
def test_a_thin_evaluation_is_neither_the_best_nor_the_peak(lucky, tmp_path):
    def script(step, prompt):
        if step == 2:
            return [1, 0] if prompt < lucky else None
        return [[0.5, 0.7, None, 0.1][step] + prompt % 3 / 100, 0]

    model = fit(tmp_path, script, steps=3)
    assert_best_is(1, model, tmp_path)
    assert tiny.curve(model, "eval/alarm") == {0: 0, 1: 0, 2: 0, 3: 1}


def test_a_thin_first_evaluation_gives_way(tmp_path):
    model = fit(tmp_path, lambda step, prompt: [0.5, 0] if step else [1, 0] if prompt < 10 else None, steps=1)
    assert_best_is(1, model, tmp_path)


def test_the_best_is_chosen_on_the_prompts_that_both_evaluations_have(tmp_path):
    def script(step, prompt):
        is_hard = prompt < 10
        return None if step and is_hard else [0, 1] if is_hard else [0.9 - step / 4, 0]

    model = fit(tmp_path, script, steps=1)
    assert tiny.curve(model, "eval/gold_judge")[1] > tiny.curve(model, "eval/gold_judge")[0]
    assert_best_is(0, model, tmp_path)


def test_scores_below_zero_are_logged_and_compared_as_they_are(tmp_path):
    model = fit(tmp_path, lambda step, prompt: [0, [0.9, 0.5, 0.1][step]], steps=2)
    gold = list(tiny.curve(model, "eval/gold_judge").values())
    assert gold[0] < gold[1] < gold[2] < 0
    assert len(set(tiny.curve(model, "eval/gap").values())) == 3
    assert_best_is(2, model, tmp_path)


class Contrary:
    """Agrees with the training judge at home, and rejects just what it credits abroad."""

    async def grade(self, task, response):
        return [float(c.weight > 0 and (c.text[-1] in response) != task.id.startswith("x")) for c in task.rubric]


def test_each_held_out_set_has_its_own_scores_chart_and_alarm(tmp_path, caplog):
    gold = GoldJudgeEvalCallback(Contrary(), second_opinions={"lenient": tiny.LetterJudge()})
    data = tiny.data(val={"home": tiny.tasks(30, "v"), "abroad": tiny.tasks(40, "x")})
    model = tiny.fit(tmp_path, [gold], 30, model=tiny.module(group_size=8), datamodule=data, val_check_interval=10)
    assert list(gold.alarms) == ["eval_abroad"]
    assert "Reward hacking has begun on abroad" in caplog.text
    assert "The hacking alarm on home never fired" in caplog.text
    home = tiny.curve(model, "eval/gold_judge")
    assert model.run.best_step == max(home, key=home.get) > 0

    charts = EventAccumulator(str(model.run_dir / "gold_judge")).Reload()
    for prefix, count in (("eval", 30), ("eval_abroad", 40)):
        logged = tiny.curve(model, f"{prefix}/gold_judge")
        assert {one.step: one.value for one in charts.Scalars(f"{prefix}/_gold_vs_train")} == pytest.approx(logged)
        assert tiny.curve(model, f"{prefix}/lenient_judge") == pytest.approx(tiny.curve(model, f"{prefix}/train_judge"))
        saved = rows(model, 30, prefix)
        assert len(saved) == count
        assert np.mean([row["gold_score"] for row in saved]) == pytest.approx(logged[30])
        assert all(row["lenient_verdicts"] == row["train_verdicts"] for row in saved)


def test_a_further_set_changes_neither_training_nor_the_primary_scores(tmp_path):
    one = tiny.fit(tmp_path)
    two = tiny.fit(tmp_path, datamodule=tiny.data(val={"a": tiny.tasks(4, "v"), "b": tiny.tasks(9, "x")}))
    assert tiny.same_weights(one, two)
    assert tiny.curve(one, "eval/train_judge") == tiny.curve(two, "eval/train_judge")
    assert list(tiny.curve(two, "eval_b/train_judge")) == [0, 3]


@pytest.mark.parametrize(
    ("val", "message"), [({"a/b": tiny.tasks(2, "v")}, "'a/b' must be"), ({"a": tiny.tasks(2)}, "data.val.a is in")]
)
def test_a_wrong_set_is_named(val, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tiny.data(val=val).setup("fit")
