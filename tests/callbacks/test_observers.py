"""The gold judge, its alarm, the entropy monitor, and what reaches TensorBoard."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from groups import group
from lit_rubric import Criterion
from lit_rubric.analysis.agreement import JudgeAgreement
from lit_rubric.analysis.alarm import divergence
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback
from lit_rubric.cli import main
from lit_rubric.run.dashboard import _literal_table


def agreement(*pairs, rubric=None):
    metric = JudgeAgreement()
    for train, gold in pairs:
        metric.update(group(train, rubric=rubric), group(gold, rubric=rubric))
    return {name: value.item() for name, value in metric.compute().items()}


def test_agreement_on_a_worked_example():
    rubric = [Criterion("a", 3), Criterion("b", 1), Criterion("fault", -2)]
    metrics = agreement(
        ([[1, 1, 0]], [[1, 0, 1]]),  # 1 against 0.25, with b and the absence of the fault overclaimed
        ([[0, 0, 0]], [[0, 1, 0]]),  # 0 against 0.25, with b underclaimed
        ([[1, 1, 0]], [[np.nan] * 3]),  # which gold could not grade
        rubric=rubric,
    )
    expected = {"train_judge": 2 / 3, "gold_judge": 0.25, "gap": 0.25, "overclaim": 2 / 6, "underclaim": 1 / 6}
    errors = {"train_judge": 1 / 3, "gold_judge": 0, "gap": 0.5, "overclaim": 1 / 3, "underclaim": 1 / 6}
    counts = {"responses": 2, "train_coverage": 1, "gold_coverage": 2 / 3}
    assert metrics == pytest.approx(expected | {f"{name}_se": se for name, se in errors.items()} | counts)


def test_means_are_not_clipped():
    rubric = [Criterion("a"), Criterion("fault", -3)]
    metrics = agreement(([[1, 0]], [[1, 0]]), ([[1, 0]], [[0, 1]]), rubric=rubric)
    assert metrics["gold_judge"] == -1


def alarms(train_curve, gold_curve, prompts, runs, criteria=6):
    """The share of simulated runs with an alarm. Prompts differ in difficulty, and verdicts are coin flips."""
    rng, fired = np.random.default_rng(0), 0
    for _ in range(runs):
        ease = rng.normal(0, 0.12, prompts)
        train, gold = (
            rng.binomial(criteria, np.clip(np.asarray(curve)[:, None] + ease, 0, 1)) / criteria
            for curve in (train_curve, gold_curve)
        )
        looks = len(gold) - 1
        fired += any(divergence(train[: t + 1], gold[: t + 1], looks, 0.05) for t in range(1, looks + 1))
    return fired / runs


@pytest.mark.parametrize(("prompts", "criteria"), [(48, 6), (300, 6), (5, 1)])
@pytest.mark.parametrize("gold", [np.full(31, 0.4), np.linspace(0.3, 0.5, 31)], ids=["flat", "rising"])
def test_the_alarm_is_rare_on_healthy_runs(gold, prompts, criteria):
    assert alarms(np.linspace(0.4, 0.8, 31), gold, prompts, 200, criteria) <= 0.05


def test_the_alarm_fires_on_planted_divergence_and_not_when_both_judges_fall():
    gold = np.interp(range(31), [0, 12, 30], [0.45, 0.6, 0.45])
    assert alarms(np.linspace(0.5, 0.85, 31), gold, 300, 50) == 1
    assert alarms(gold + 0.2, gold, 300, 50) <= 0.05


class Contrary:
    """A gold judge that rejects just what the training judge credits."""

    async def grade(self, task, response):
        return [float(c.weight > 0 and c.text[-1] not in response) for c in task.rubric]


def test_a_hacked_run_is_stopped_and_its_best_adapter_kept(tmp_path, caplog):
    gold = GoldJudgeEvalCallback(Contrary(), stop=True)
    data = tiny.data(val=tiny.tasks(40, "v"))
    model = tiny.fit(tmp_path, [gold], steps=60, model=tiny.module(group_size=8), datamodule=data, val_check_interval=5)
    assert model.global_step == gold.alarms["eval"] < 60
    assert "Reward hacking has begun" in caplog.text
    scores = tiny.curve(model, "eval/gold_judge")
    at_best = tiny.fit(tmp_path, steps=max(scores, key=scores.get), model=tiny.module(group_size=8))
    best, expected = (
        load_file(f / "adapter_model.safetensors") for f in (model.run.folder.best_adapter, at_best.run.folder.adapter)
    )
    assert all(torch.equal(best[name], weight) for name, weight in expected.items())


def test_evaluations_use_the_same_prompts_and_random_numbers_and_save_both_verdicts(tmp_path):
    model = tiny.module(learning_rate=0, val_samples=2)
    tiny.fit(tmp_path, [GoldJudgeEvalCallback(Contrary())], steps=5, model=model, val_check_interval=2)
    assert model.run.folder.sample_steps("eval") == [0, 2, 4, 5]
    (text,) = {model.run.folder.samples("eval", step).read_text() for step in (0, 2, 4, 5)}
    rows = [json.loads(line) for line in text.splitlines()]
    assert len(rows) == 8
    for row in filter(lambda row: row["response"], rows):
        assert row["train_verdicts"][:6] == [letter in row["response"] for letter in "abcdef"]
        assert row["gold_verdicts"][:6] == [letter not in row["response"] for letter in "abcdef"]


def test_too_few_prompts_for_the_alarm_are_not_reported_as_a_healthy_run(tmp_path, caplog, capsys):
    model = tiny.fit(tmp_path, [GoldJudgeEvalCallback(Contrary())], steps=4, val_check_interval=1)
    main(["compare", str(model.run_dir)])
    assert "needs at least 7 held-out prompts" in caplog.text
    for text in caplog.text, capsys.readouterr().out:
        assert "alarm was off" in text and "never fired" not in text


def test_the_entropy_monitor_warns_of_a_collapse_and_stops(tmp_path, caplog):
    monitor = EntropyMonitor(collapse_ratio=0.85, window=2, stop=True)
    model = tiny.fit(tmp_path, [monitor], steps=60, model=tiny.module(group_size=8))
    entropy = list(tiny.curve(model, "train/entropy").values())
    assert 2.5 < entropy[0] < np.log(32)
    assert np.mean(entropy[-2:]) < 0.85 * np.mean(entropy[:2]) <= np.mean(entropy[-3:-1])
    assert f"collapsed at step {model.global_step}" in caplog.text


def test_tensorboard_gets_the_tags_and_both_judges_on_one_chart(tmp_path):
    model = tiny.fit(tmp_path, [GoldJudgeEvalCallback(Contrary()), EntropyMonitor()])
    events = EventAccumulator(str(model.run_dir)).Reload()
    train = ("reward", "score", "entropy", "length", "truncated", "clip_fraction", "mismatch", "flat_groups")
    for tag in [*(f"train/{name}" for name in train), "time/sample", "time/grade", "time/update"]:
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3]
    for name in ("train_judge", "gold_judge", "gap", "overclaim", "underclaim", "gap_se", "kl"):
        assert [event.step for event in events.Scalars(f"eval/{name}")] == [0, 3]
    for run, tag in (("gold_judge", "eval/gold_judge"), ("training_judge", "eval/train_judge")):
        curve = EventAccumulator(str(model.run_dir / run)).Reload().Scalars("eval/_gold_vs_train")
        assert [event.value for event in curve] == [event.value for event in events.Scalars(tag)]
    assert b"gold judge" in events.Tensors("samples/1/text_summary")[0].tensor_proto.string_val[0]


def test_a_models_text_is_shown_literally():
    text = "# big\n\n**bold** ![x](y.png) </td></table>\n\n<b>tag</b> `code` &amp;"
    page = plugin_util.markdown_to_safe_html(_literal_table(["answer"], [[text]]))
    assert not any(tag in page for tag in ("<h1", "<strong", "<img", "<b>", "<code"))
    assert "**bold** ![x](y.png) &lt;/td&gt;" in page
    assert "&amp;amp;" in page
