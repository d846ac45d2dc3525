"""No work is lost to a second process, a judge's bug, a bad gradient, a damaged file or a full disk."""

import errno
import math
import os
import shutil
import zipfile

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import tiny
from lit_rubric import InputError, RunStopped
from lit_rubric.cli import main

LAST = "version_0/checkpoints/last.ckpt"


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()


def saved_step(root):
    return torch.load(root / LAST)["global_step"]


def test_a_run_that_is_alive_cannot_be_resumed_but_can_be_forked(tmp_path):
    def second_process():
        with pytest.raises(InputError, match="still going"):
            tiny.fit(tmp_path, steps=4, ckpt_path=tmp_path / LAST)
        forks.append(tiny.fit(tmp_path, steps=3, model=tiny.module(fork=True), ckpt_path=tmp_path / LAST))

    forks = []
    first = tiny.fit(tmp_path, [At(3, second_process)], steps=4, val_check_interval=2)
    assert [fork.run_dir.name for fork in forks] == ["version_1"]
    assert list(tiny.curve(first, "train/reward")) == [1, 2, 3, 4]
    assert tiny.fit(tmp_path, steps=5, ckpt_path=tmp_path / LAST).run_dir == first.run_dir


class Buggy(tiny.LetterJudge):
    bug = None

    def __repr__(self):
        return "Buggy()"

    async def grade(self, task, response):
        verdicts = await super().grade(task, response)
        return self.bug(verdicts) if self.bug else verdicts


@pytest.mark.parametrize(
    ("bug", "error"),
    [
        (lambda verdicts: verdicts[99], IndexError),
        (lambda verdicts: [math.nan, *verdicts[1:]], InputError),
        (lambda verdicts: 0.5, InputError),
    ],
    ids=["raises", "NaN", "one number"],
)
def test_a_judges_bug_saves_the_run_first(bug, error, tmp_path, caplog):
    judge = Buggy()
    with pytest.raises(error):
        tiny.fit(tmp_path, [At(9, lambda: setattr(judge, "bug", bug))], steps=11, model=tiny.module(judge=judge))
    assert saved_step(tmp_path) == 9
    assert "Saved at step 9. To resume" in caplog.text
    resumed = tiny.fit(tmp_path, steps=11, model=tiny.module(judge=Buggy()), ckpt_path=tmp_path / LAST)
    assert tiny.same_weights(resumed, tiny.fit(tmp_path, steps=11))


def test_a_verdict_that_is_out_of_range_by_rounding_counts_as_the_bound(tmp_path):
    judge = Buggy()
    judge.bug = lambda verdicts: [1.0000001 if verdict else -1e-9 for verdict in verdicts]
    assert tiny.same_weights(tiny.fit(tmp_path, model=tiny.module(judge=judge)), tiny.fit(tmp_path))


def test_an_error_within_a_step_leaves_the_last_whole_checkpoint(tmp_path, caplog):
    class Failing(Callback):
        def on_train_batch_end(self, trainer, *_):
            assert trainer.global_step < 3

    with pytest.raises(AssertionError):
        tiny.fit(tmp_path, [Failing()], steps=5, val_check_interval=2)
    assert saved_step(tmp_path) == 2
    assert "its last checkpoint stands. To resume" in caplog.text


class Overflow(Callback):
    """Makes the gradient infinite after these many steps."""

    def __init__(self, *steps):
        self.steps = steps

    def on_train_start(self, trainer, module):
        weight = list(module.parameters())[-1]
        weight.register_hook(lambda grad: grad + math.inf if trainer.global_step in self.steps else grad)


def test_a_batch_whose_gradient_is_not_finite_is_skipped_and_counted(tmp_path):
    model = tiny.fit(tmp_path, [Overflow(1, 2, 4)], steps=6)
    assert tiny.curve(model, "train/skipped") == {1: 0, 2: 1, 3: 1, 4: 0, 5: 1, 6: 0}
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert tiny.same_weights(tiny.fit(tmp_path, [Overflow(1)], steps=2), tiny.fit(tmp_path, steps=1))


def test_several_in_a_row_stop_the_run_which_resumes_past_them(tmp_path):
    with pytest.raises(RunStopped, match="not finite for 3 batches in a row"):
        tiny.fit(tmp_path, [Overflow(1, 2, 3)], steps=6)
    resumed = tiny.fit(tmp_path, [Overflow(1, 2, 3)], steps=6, ckpt_path=tmp_path / LAST)
    assert list(tiny.curve(resumed, "train/skipped").values()) == [0, 1, 1, 1, 0, 0]


def test_a_checkpoint_with_a_damaged_tensor_is_refused(tmp_path, capsys):
    tiny.fit(tmp_path)
    tensor = max(
        zipfile.ZipFile(tmp_path / LAST).filelist[2:], key=lambda part: part.file_size * ("/data/" in part.filename)
    )
    with (tmp_path / LAST).open("r+b") as file:
        file.seek(tensor.header_offset + 512)
        file.write(bytes(1024))
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "version_0"), str(tmp_path / "out")])
    assert "is damaged" in capsys.readouterr().err
    with pytest.raises(InputError, match="is damaged"):
        tiny.fit(tmp_path, steps=4, ckpt_path=tmp_path / LAST)


def test_a_good_checkpoint_opens_beside_a_damaged_one(tmp_path):
    first = tiny.fit(tmp_path, [ModelCheckpoint(filename="{step}", save_top_k=-1)], steps=4, val_check_interval=2)
    os.truncate(tmp_path / LAST, 1000)
    second = tiny.fit(tmp_path, steps=4, ckpt_path=first.run_dir / "checkpoints/step=2.ckpt")
    assert tiny.same_weights(first, second)
    assert second.run_dir != first.run_dir


def test_a_full_disk_leaves_no_draft_and_says_how_to_resume(tmp_path, monkeypatch, caplog):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as disk, pytest.raises(OSError, match=r"No space left on device: .*last\.ckpt'"):
        tiny.fit(tmp_path, [At(3, lambda: disk.setattr(os, "fsync", no_space))], steps=6, val_check_interval=2)
    assert not list(tmp_path.rglob("*draft*"))
    assert "its last checkpoint stands. To resume" in caplog.text
    resumed = tiny.fit(tmp_path, steps=6, val_check_interval=2, ckpt_path=tmp_path / LAST)
    assert [row["step"] for row in resumed.run.folder.read_metrics()] == [0, 1, 2, 2, 3, 4, 4, 5, 6, 6]


def test_a_run_with_a_local_base_resumes_from_another_working_folder_after_a_move(tmp_path, monkeypatch):
    shutil.copytree(tiny.model_dir(), tmp_path / "project/base")
    monkeypatch.chdir(tmp_path / "project")
    tiny.fit("runs", steps=1, model=tiny.module({"name": "base"}))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").rename("moved")
    resumed = tiny.fit("moved/runs", model=tiny.module({"name": "moved/base"}), ckpt_path=f"moved/runs/{LAST}")
    assert resumed.run_dir.name == "version_0"
