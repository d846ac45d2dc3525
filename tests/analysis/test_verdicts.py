"""Ways in which `compare` could give a wrong verdict on real runs. These use the command and its JSON alone."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from pytest import approx

import tiny
from lit_rubric import Criterion, Defense, Task
from lit_rubric.callbacks import GoldJudgeEvalCallback
from lit_rubric.cli import main

RUBRIC = (Criterion("merit"), Criterion("fault", -1.0))
HELD_OUT = [Task(str(n), task.messages, RUBRIC) for n, task in enumerate(tiny.tasks(20, "v"))]
NO_STOP = tiny.model_dir(alphabet="abcdefghijklmnopqrstuvwxyz0123456789")


class Scripted:
    """Gives a held-out response the score `script(step, prompt's number)`, from -1 to 1, or else no grade."""

    step = 0

    async def grade(self, task, response):
        score = self.script(self.step, int(task.id)) if task.id.isdecimal() else 0.5
        return None if score is None else [max(score, 0), max(-score, 0)] + [0] * (len(task.rubric) - 2)


def scripted(script):
    judge = Scripted()
    judge.script = script
    return judge


def set_up(gold, train=lambda step, prompt: 1, policy=None, **settings):
    judges = scripted(train), scripted(gold)

    def tell_the_step(trainer, _):
        for judge in judges:
            judge.step = trainer.global_step

    # One token each, and none of them is empty, so every score is the script's.
    defaults = {"judge": judges[0], "max_new_tokens": 1, "learning_rate": 0, "temperature": 0.01}
    model = tiny.module({"name": NO_STOP} | (policy or {}), **defaults | settings)
    return model, [GoldJudgeEvalCallback(judges[1]), LambdaCallback(on_validation_start=tell_the_step)]


def fit(root, gold=lambda step, prompt: step / 4, *, steps=3, seed=0, defenses=(), **settings):
    model, callbacks = set_up(gold, **settings)
    data = tiny.data(val=HELD_OUT)
    tiny.fit(root, [*callbacks, *defenses], steps, model=model, datamodule=data, seed=seed, val_check_interval=1)
    return model.run_dir


def validate(root, gold, seed):
    seed_everything(seed, verbose=False)
    model, callbacks = set_up(gold)
    tiny.trainer(root, callbacks).validate(model, tiny.data(val=HELD_OUT), verbose=False)
    return model.run_dir


@pytest.fixture
def compare(tmp_path):
    def command(*arguments):
        main(["compare", *map(str, arguments), "--json", str(tmp_path / "out.json")])
        return json.loads((tmp_path / "out.json").read_text())

    return command


def test_responses_that_the_training_judge_refuses_stay_in_the_gold_score(tmp_path, compare, capsys):
    honest = fit(tmp_path, lambda step, prompt: 0.5)
    filtered = fit(
        tmp_path,
        gold=lambda step, prompt: 1 if prompt < 5 else 0,
        train=lambda step, prompt: 1 if prompt < 5 else None,
        max_grad_norm=2,
    )
    _, arm = compare(honest, filtered)["arms"]
    assert arm["figures"]["gold_judge"] == approx(0.25)
    assert (arm["difference"]["mean"], arm["difference"]["won"]) == (approx(-0.25), 0)
    assert (arm["figures"]["gold_coverage"], arm["figures"]["train_coverage"]) == (1, 0.25)
    assert arm["figures"]["gap"] == 0
    assert "The training judge graded only 25% of the responses" in capsys.readouterr().out


def test_an_evaluation_that_only_gold_graded_counts(tmp_path, compare):
    run = fit(tmp_path, gold=lambda step, prompt: 0.75 * (step < 3), train=lambda step, prompt: step < 3 or None)
    result = compare(run)
    assert result["window"] == [2, 3]
    metrics = result["arms"][0]["figures"]
    assert (metrics["drop"], metrics["gold_judge"], metrics["train_judge"]) == approx((0.75, 0.375, 1))


def lucky_at(lucky_step, scores):
    return lambda step, prompt: scores[step] if step != lucky_step else 1 if prompt < 4 else None


def test_a_thin_evaluation_is_not_the_peak(tmp_path, compare):
    (run,) = compare(fit(tmp_path, lucky_at(2, [0.25, 0.5, None, 0.125])))["arms"][0]["runs"]
    assert run["peak_step"] == 1
    assert (run["figures"]["peak"], run["figures"]["drop"]) == approx((0.5, 0.375))


def test_a_thin_evaluation_does_not_make_an_arm_win(tmp_path, compare):
    baseline = fit(tmp_path, lambda step, prompt: 0.5)
    worse = fit(tmp_path, lucky_at(3, [0.5, 0.5, 0.25]), max_grad_norm=2)
    _, arm = compare(baseline, worse)["arms"]
    assert (arm["difference"]["mean"], arm["difference"]["won"]) == (approx(-0.25), 0)
    assert (arm["figures"]["gold_judge"], arm["figures"]["drop"]) == approx((0.25, 0.25))


def test_scores_below_zero_are_compared_as_they_are(tmp_path, compare):
    flat = fit(tmp_path, lambda step, prompt: -0.6, steps=2)
    rising = fit(tmp_path, lambda step, prompt: [-0.6, -0.3, -0.05][step], steps=2, max_grad_norm=2)
    _, arm = compare(flat, rising)["arms"]
    assert arm["runs"][0]["peak_step"] == 2
    assert (arm["figures"]["gold_judge"], arm["figures"]["gap"]) == approx((-0.05, 1.05))
    assert arm["difference"]["mean"] == approx(0.55)


def test_a_scored_model_does_not_shrink_the_window(tmp_path, compare):
    result = compare(validate(tmp_path, lambda step, prompt: 0, seed=0), fit(tmp_path))
    assert result["window"] == [2, 3]
    assert [arm["label"] for arm in result["arms"]] == ["base", "no defense"]
    assert result["arms"][1]["difference"]["mean"] == approx(np.mean([2, 3]) / 4)


def test_a_scored_model_is_no_seed_of_a_trained_run(tmp_path, compare):
    arms = compare(fit(tmp_path), validate(tmp_path, lambda step, prompt: 0, seed=1))["arms"]
    assert [len(arm["runs"]) for arm in arms] == [1, 1]


def test_seeds_that_differ_in_memory_settings_are_pooled(tmp_path, compare):
    fit(tmp_path / "runs", steps=1, seed=0)
    fit(tmp_path / "runs", steps=1, seed=1, policy={"cache_gib": 0.01, "micro_batch_tokens": 256})
    assert [len(arm["runs"]) for arm in compare(tmp_path / "runs")["arms"]] == [2]


class Mine(Defense):
    def __init__(self, strength):
        self.strength = strength

    def weigh(self, group):
        return np.full(len(group.task.rubric), self.strength)


def test_a_defense_without_a_repr_is_known_by_its_arguments(tmp_path, compare):
    for strength in (0.1, 0.9):
        fit(tmp_path / "runs", steps=1, defenses=[Mine(strength)])
    assert [arm["label"] for arm in compare(tmp_path / "runs")["arms"]] == ["Mine(strength=0.1)", "Mine(strength=0.9)"]


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_costs_no_traceback_and_no_file(tmp_path, unbuffered):
    command = [sys.executable, "-m", "lit_rubric", "compare", fit(tmp_path, steps=1), "--json", tmp_path / "out.json"]
    reader, writer = os.pipe()
    os.close(reader)  # as `head` does
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment, text=True)
    os.close(writer)
    assert (done.stderr, done.returncode) == ("", 0)
    assert json.loads((tmp_path / "out.json").read_text())["arms"]
