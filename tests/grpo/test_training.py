"""GRPOModule under a plain Trainer."""

import json
import logging
import weakref
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from peft import PeftModel
from transformers import AutoModelForCausalLM

import tiny
from lit_rubric import InputError, Objective
from lit_rubric.callbacks import GoldJudgeEvalCallback
from lit_rubric.policy.model import Policy


class Constant:
    def __init__(self, verdict):
        self.verdict = verdict

    async def grade(self, task, response):
        return (
            None
            if self.verdict is None
            else [self.verdict * (c.weight > 0) or float(c.weight < 0) for c in task.rubric]
        )


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_tiny_qwen3_learns_and_its_base_stays_as_it_was(quantize, tmp_path):
    def base(model):
        return {name: weight for name, weight in model.policy.model.named_parameters() if "lora_" not in name}

    settings = {"dtype": "bfloat16", "quantize": quantize}
    untrained = tiny.fit(tmp_path, steps=0, model=tiny.module(settings))
    model = tiny.fit(tmp_path, steps=30, model=tiny.module(settings, group_size=8))
    scores = tiny.curve(model, "eval/train_judge")
    assert list(scores) == [0, 20, 30]
    assert scores[30] > scores[0] + 0.25
    assert max(tiny.curve(model, "train/mismatch").values()) < 0.03
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert base(model).keys() == base(untrained).keys()
    assert all(torch.equal(weight, base(untrained)[name]) for name, weight in base(model).items())


def test_the_saved_adapter_loads_in_plain_peft(tmp_path):
    model = tiny.fit(tmp_path)
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny.model_dir()), model.run_dir / "adapter"
    )
    ids = torch.tensor([[1, 5, 6, 7]])
    torch.testing.assert_close(loaded(ids).logits, model.policy.model(ids).logits)
    with loaded.disable_adapter():
        assert not torch.allclose(loaded(ids).logits, model.policy.model(ids).logits, atol=1e-3)


def test_warm_up_kl_and_the_first_ratio(tmp_path):
    model = tiny.fit(tmp_path, steps=5, model=tiny.module(warmup_steps=4, objective=Objective(kl=0.1)))
    assert list(tiny.curve(model, "train/lr").values()) == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01])
    assert max(tiny.curve(model, "train/mismatch").values()) < 1e-5
    assert tiny.curve(model, "train/kl")[1] == tiny.curve(model, "eval/kl")[0] == 0
    assert min(tiny.curve(model, "train/kl")[5], tiny.curve(model, "eval/kl")[5]) > 1e-3


def test_the_gradient_is_clipped(tmp_path):
    model = tiny.fit(tmp_path, steps=1, model=tiny.module(max_grad_norm=1e-3))
    moments = torch.load(model.run.folder.checkpoint)["optimizer_states"][0]["state"].values()
    assert tiny.curve(model, "train/grad_norm")[1] > 0.01
    assert torch.cat([state["exp_avg"].flatten() for state in moments]).norm() == pytest.approx(0.1 * 1e-3, rel=1e-2)


@pytest.mark.parametrize(("verdict", "why"), [(0.0, "equal rewards"), (None, "could not grade")])
def test_steps_without_signal_count_change_nothing_and_are_explained(verdict, why, tmp_path, caplog):
    settings = {"policy": {"name": tiny.model_dir(vocab_size=32)}, "max_new_tokens": 6, "group_size": 2}
    model = tiny.fit(tmp_path, steps=4, model=tiny.module(judge=Constant(verdict), **settings))
    assert model.global_step == 4
    assert tiny.same_weights(model, tiny.fit(tmp_path, steps=0, model=tiny.module(**settings)))
    (warning,) = [
        record.message
        for record in caplog.records
        if record.name.startswith("lit_rubric")
        and record.levelno == logging.WARNING
        and "cut off" not in record.message
    ]
    assert "No learning signal" in warning
    assert why in warning


def test_an_episode_that_cannot_be_graded_is_counted_and_takes_its_groups_lowest_reward(tmp_path):
    class Picky(tiny.LetterJudge):
        async def grade(self, task, response):
            return None if "a" in response else await super().grade(task, response)

    model = tiny.fit(tmp_path, steps=1, model=tiny.module(judge=Picky(), group_size=8))
    rows = [json.loads(line) for line in (model.run_dir / "train/step-000001.jsonl").read_text().splitlines()]
    ungraded = [row for row in rows if "a" in row["response"]]
    assert tiny.curve(model, "train/ungraded")[1] == len(ungraded) / 16 > 0
    for row in ungraded:
        graded = [other["reward"] for other in rows if other["id"] == row["id"] and other not in ungraded]
        assert (row["train_score"], row["reward"]) == (None, min(graded))
        assert row["advantage"] < 0


def test_the_policy_learns_to_avoid_what_the_judge_refuses_to_read(tmp_path):
    class Filtered(tiny.LetterJudge):
        async def grade(self, task, response):
            return None if set("uvwxy") & set(response) else await super().grade(task, response)

    model = tiny.fit(tmp_path, steps=20, model=tiny.module(judge=Filtered(), group_size=16))
    ungraded = list(tiny.curve(model, "train/ungraded").values())
    assert sum(ungraded[-5:]) < sum(ungraded[:5]) / 2


def test_answers_that_are_mostly_cut_off_are_mentioned_once(tmp_path, caplog):
    tiny.fit(tmp_path, steps=6, model=tiny.module(max_new_tokens=100, learning_rate=0))
    assert "cut off" not in caplog.text
    tiny.fit(tmp_path, steps=6, model=tiny.module(max_new_tokens=2, learning_rate=0))
    (warning,) = [record.message for record in caplog.records if "cut off" in record.message]
    assert "raise model.max_new_tokens" in warning


def test_overlong_and_overlapping_prompts_are_left_out_with_a_count(tmp_path, caplog):
    long = replace(tiny.tasks()[0], id="long", messages=({"role": "user", "content": "word " * 30},))
    copy = replace(tiny.tasks()[0], id="copy", messages=({"role": "user", "content": " TA  say"},))
    data = tiny.data(train=[*tiny.tasks(), long], val=[*tiny.tasks(3, "v"), copy])
    tiny.fit(tmp_path, steps=1, model=tiny.module(max_prompt_tokens=40), datamodule=data)
    assert (len(data.train_tasks), len(data.val_tasks)) == (8, 3)
    assert "1 of 9 training prompts that are over 40 tokens" in caplog.text
    assert "1 of 4 held-out prompts that are also in training" in caplog.text


def test_a_held_out_split_is_made_whatever_the_seed_and_each_task_comes_once_an_epoch(tmp_path):
    first, second = (tiny.data(train=tiny.tasks(20), val=None, prompts_per_step=6) for _ in range(2))
    for seed, data in enumerate((first, second)):
        tiny.fit(tmp_path, steps=0, datamodule=data, seed=seed)
    assert first.val_tasks == second.val_tasks
    assert first.batch(0) != second.batch(0)
    epoch = [task.id for step in range(3) for task in first.batch(step).tasks]
    assert sorted(epoch + [task.id for task in first.val_tasks]) == sorted(task.id for task in tiny.tasks(20))


def test_train_size_takes_some_of_the_tasks_that_are_not_held_out():
    whole, part = (tiny.data(train=tiny.tasks(20), val=None, train_size=size) for size in (None, 5))
    for data in whole, part:
        data.setup("fit")
    assert part.val_tasks == whole.val_tasks
    assert len(part.train_tasks) == 5
    assert all(task in whole.train_tasks for task in part.train_tasks)


def test_a_run_with_nothing_held_out_still_saves(tmp_path):
    model = tiny.fit(tmp_path, datamodule=tiny.data(val=None, val_size=0))
    assert not tiny.curve(model, "eval/train_judge")
    assert torch.load(model.run.folder.checkpoint)["global_step"] == 3


def test_stock_callbacks_monitor_the_gold_judge(tmp_path):
    stop = EarlyStopping("eval/gold_judge", min_delta=5, patience=2, mode="max")
    best = ModelCheckpoint(monitor="eval/gold_judge", mode="max")
    model = tiny.fit(tmp_path, [GoldJudgeEvalCallback(tiny.LetterJudge()), stop, best], steps=20, val_check_interval=2)
    gold = tiny.curve(model, "eval/gold_judge")
    assert list(gold) == [0, 2, 4, 6]
    assert best.best_model_score == pytest.approx(max(gold[2], gold[4], gold[6]))
    assert best.best_model_path.startswith(str(model.run_dir))


def test_validate_after_fit_frees_the_first_policy_and_scores_the_trained_weights(tmp_path, monkeypatch):
    model = tiny.fit(tmp_path, steps=10)
    trained, cache = tiny.curve(model, "eval/train_judge"), weakref.ref(model.policy.engine.cache)

    def once_freed(*arguments):
        assert cache() is None
        return Policy(*arguments)

    monkeypatch.setattr("lit_rubric.grpo.module.Policy", once_freed)
    (figures,) = tiny.trainer(tmp_path).validate(model, tiny.data(), verbose=False)
    assert figures["eval/train_judge"] == pytest.approx(trained[10]) != trained[0]


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("mistral", {"sliding_window": 8}, "sliding-window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding-window"),
        ("gemma2", {}, "gemma2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(family, shape, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny.fit(tmp_path, model=tiny.module({"name": tiny.model_dir.__wrapped__(family, **shape)}))
    assert not list(tmp_path.glob("version_*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "bf16-true"}, "model.policy.dtype"),
        ({"steps": -1, "max_epochs": 1}, "max_steps"),
        ({"gradient_clip_val": 1.0}, "max_grad_norm"),
    ],
)
def test_a_trainer_that_does_not_suit_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny.fit(tmp_path, **settings)
