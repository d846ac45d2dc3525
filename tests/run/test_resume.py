"""Stopping and resuming from Python."""

import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import tiny
from lit_rubric import InputError, RunStopped
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback, Pow3rCallback, RubricDropoutCallback


class Outage(tiny.LetterJudge):
    def __init__(self, after=float("inf")):
        super().__init__()
        self.after = after

    def identity(self):
        return {}

    async def grade(self, task, response):
        if self.calls >= self.after:
            raise RunStopped("the judge is down")
        return await super().grade(task, response)


class Signal(Callback):
    def __init__(self, number, step):
        self.number, self.step = number, step

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(self.number)


def fit(root, *extra, judge=None, gold=None, lookahead=0, steps=7, **settings):
    callbacks = [RubricDropoutCallback(), Pow3rCallback(), EntropyMonitor(), GoldJudgeEvalCallback(gold or Outage())]
    model = tiny.module(judge=judge or Outage(), lookahead=lookahead)
    return tiny.fit(root, [*callbacks, *extra], steps, model=model, val_check_interval=3, **settings)


def last(root):
    (path,) = Path(root).glob("*/checkpoints/last.ckpt")
    return path


def assert_same_run(resumed, unbroken):
    assert tiny.same_weights(resumed, unbroken)
    rows = [
        [{k: v for k, v in row.items() if "time/" not in k} for row in m.run.folder.read_metrics()]
        for m in (resumed, unbroken)
    ]
    assert rows[0] == rows[1]


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("failing", [{"judge": 2}, {"judge": 40}, {"gold": 6}], ids=["at step 0", "training", "gold"])
def test_an_outage_saves_and_the_run_resumes_as_if_unbroken(failing, lookahead, tmp_path):
    with pytest.raises(RunStopped):
        fit(tmp_path / "a", lookahead=lookahead, **{name: Outage(calls) for name, calls in failing.items()})
    resumed = fit(tmp_path / "a", lookahead=lookahead, ckpt_path=last(tmp_path / "a"))
    assert resumed.run.folder.checkpoint == last(tmp_path / "a")
    assert_same_run(resumed, fit(tmp_path / "b", lookahead=lookahead))


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 2), (signal.SIGINT, 3), (signal.SIGINT, 7)])
def test_a_signal_finishes_the_step_saves_and_exits_non_zero(number, step, tmp_path, caplog):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stop:
        fit(tmp_path / "a", Signal(number, step), lookahead=1)
    assert stop.value.code == 128 + number
    assert signal.getsignal(signal.SIGINT) is handler
    assert f"Saved at step {step}. To resume" in caplog.text
    assert_same_run(fit(tmp_path / "a", lookahead=1, ckpt_path=last(tmp_path / "a")), fit(tmp_path / "b", lookahead=1))


def test_lookahead_samples_from_older_weights(tmp_path):
    mismatch = tiny.curve(fit(tmp_path, lookahead=1), "train/mismatch")
    assert mismatch[1] < 1e-5 < 1e-3 < mismatch[2]


def test_a_checkpoint_is_plain_versioned_and_holds_no_base_weights(tmp_path):
    checkpoint = torch.load(fit(tmp_path, steps=5).run.folder.checkpoint, weights_only=True)
    assert checkpoint["lit_rubric"]["format"] == 2
    assert all("lora_" in name for name in checkpoint["state_dict"])
    checkpoint["lit_rubric"]["format"] = 3
    torch.save(checkpoint, tmp_path / "newer.ckpt")
    with pytest.raises(InputError, match="newer lit-rubric"):
        fit(tmp_path, ckpt_path=tmp_path / "newer.ckpt")


def test_an_earlier_checkpoint_goes_on_in_a_new_folder(tmp_path):
    first = fit(tmp_path, ModelCheckpoint(filename="{step}", every_n_train_steps=3, save_top_k=-1))
    before = first.run.folder.metrics.read_text()
    second = fit(tmp_path, ckpt_path=first.run_dir / "checkpoints" / "step=3.ckpt")
    assert second.run_dir != first.run_dir
    assert first.run.folder.metrics.read_text() == before
    assert tiny.same_weights(first, second)
    assert list(tiny.curve(second, "eval/gold_judge")) == [0, 3, 6, 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"datamodule": tiny.data(train=tiny.tasks(9))}, "data.train was 8 tasks .* now 9 tasks"),
        (lambda: {"model": tiny.module({"name": tiny.model_dir(initializer_range=0.2)})}, "model.policy.name was"),
        (lambda: {"callbacks": []}, "defenses was RubricDropoutCallback.* now none"),
        (lambda: {"callbacks": [RubricDropoutCallback(0.5)]}, r"fraction=0.3.* now .*fraction=0.5"),
        (lambda: {"seed": 1}, "seed was 0"),
    ],
)
def test_resuming_a_different_run_is_refused_unless_it_is_a_fork(change, message, tmp_path):
    first = tiny.fit(tmp_path, [RubricDropoutCallback()], steps=2)
    settings = {
        "callbacks": [RubricDropoutCallback()],
        "model": tiny.module(),
        "ckpt_path": first.run.folder.checkpoint,
    } | change()
    with pytest.raises(InputError, match=message):
        tiny.fit(tmp_path, **settings)
    settings["model"].fork, settings["model"].learning_rate = True, 0
    fork = tiny.fit(tmp_path, **settings)
    assert (fork.run_dir.name, fork.global_step) == ("version_1", 3)
    assert tiny.same_weights(fork, first)
    earlier_scores_compare = "policy.name" not in message
    assert list(tiny.curve(fork, "eval/train_judge")) == ([0, 2, 3] if earlier_scores_compare else [2, 3])


def test_forks_share_a_lineage_only_if_they_left_one_set_up_at_one_step(tmp_path):
    def fork(seed, at, **parents):
        parent = tiny.fit(tmp_path / "parents", steps=at, seed=seed, model=tiny.module(**parents))
        forked = tiny.fit(tmp_path, model=tiny.module(fork=True), seed=seed, ckpt_path=parent.run_dir)
        spec = tiny.fit(tmp_path, steps=4, seed=seed, ckpt_path=forked.run_dir).run.folder.read_spec()
        return spec.forked_from, spec.forked_at

    first = fork(seed=0, at=2)
    assert first == fork(seed=1, at=2)
    assert first not in (fork(seed=0, at=1), fork(seed=0, at=2, learning_rate=0.5))


@pytest.mark.parametrize(("change", "steps"), [({"learning_rate": 0.02}, {0, 2, 3}), ({"temperature": 0.5}, {2, 3})])
def test_gold_keeps_its_history_across_a_change_unless_the_evaluation_changed(change, steps, tmp_path):
    checkpoint = tiny.fit(tmp_path, [GoldJudgeEvalCallback(Outage())], steps=2).run.folder.checkpoint
    gold = GoldJudgeEvalCallback(Outage())
    with pytest.raises(InputError, match=r"raise trainer\.max_steps"):
        tiny.fit(tmp_path, [gold], steps=2, model=tiny.module(**change), ckpt_path=checkpoint)
    tiny.fit(tmp_path, [gold], model=tiny.module(**change), ckpt_path=checkpoint)
    assert {evaluation["step"] for evaluation in gold.history["eval"]} == steps


def test_other_settings_on_resume_are_used_in_a_new_folder_unless_they_only_save_memory(tmp_path, caplog):
    with pytest.raises(SystemExit):
        tiny.fit(tmp_path, [Signal(signal.SIGTERM, 1)], model=tiny.module(lookahead=1))
    checkpoint = last(tmp_path)
    model = tiny.fit(tmp_path, model=tiny.module(learning_rate=0.5, group_size=3), ckpt_path=checkpoint)
    assert tiny.curve(model, "train/lr") == {2: 0.5, 3: 0.5}
    assert "group_size was 4 and is now 3; learning_rate was 0.01 and is now 0.5" in caplog.text
    leaner = tiny.fit(tmp_path, model=tiny.module({"micro_batch_tokens": 40}, lookahead=1), ckpt_path=checkpoint)
    assert leaner.run.folder.checkpoint == checkpoint
    assert tiny.curve(leaner, "train/lr") == {1: 0.01, 2: 0.01, 3: 0.01}
    assert len(model.run.folder.samples("train", 2).read_text().splitlines()) == 2 * 3
