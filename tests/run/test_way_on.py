"""After the alarm, or when a judge is retired, a run goes on in a new folder that compares with the old."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import tiny
from lit_rubric import Criterion, Environment, RunStopped
from lit_rubric.callbacks import GoldJudgeEvalCallback, RubricDropoutCallback

LAST = "checkpoints/last.ckpt"


class Peaked(Callback):
    """A gold judge by which the policy is best at step 4, and far worse from step 8 on."""

    step = 0

    def on_validation_start(self, trainer, module):
        self.step = trainer.global_step

    async def grade(self, task, response):
        level = {0: 0.5, 4: 0.8}.get(self.step, 0.2) + len(task.id) / 100
        return [level * (criterion.weight > 0) for criterion in task.rubric]


def fit(root, steps, *callbacks, train=None, val=None, ckpt_path=None, **settings):
    gold = Peaked()
    data = tiny.data(train=train or tiny.tasks(60), val=val, val_size=30)
    callbacks = [gold, GoldJudgeEvalCallback(gold), *callbacks]
    model = tiny.module(**settings)
    return tiny.fit(root, callbacks, steps, model=model, datamodule=data, ckpt_path=ckpt_path, val_check_interval=4)


def mended(tasks):
    return [replace(task, rubric=(*task.rubric, Criterion("has q", -1.0))) for task in tasks]


def held_out(model):
    return (model.run_dir / "eval/tasks.jsonl").read_text()


def test_the_alarm_names_the_best_step_and_the_run_goes_on_from_there(tmp_path, caplog):
    hacked = fit(tmp_path, 8)
    assert tiny.curve(hacked, "eval/alarm")[8] == 1
    best = Path(re.search(r"ckpt_path='(.*)'\)", caplog.text)[1])
    assert best == hacked.run_dir / "best"
    before = (hacked.run_dir / "metrics.jsonl").read_text()

    again = fit(tmp_path, 8, ckpt_path=best)
    assert tiny.same_weights(again, hacked)  # so the optimiser's state was that of step 4 too
    assert list(tiny.curve(again, "train/reward")) == [5, 6, 7, 8]
    assert (hacked.run_dir / "metrics.jsonl").read_text() == before


@pytest.mark.parametrize("given", [False, True], ids=["split off", "given"])
def test_with_an_edited_rubric_and_a_defense_the_held_out_tasks_and_the_history_stay(given, tmp_path):
    hacked = fit(tmp_path, 8, val=tiny.tasks(30, "v") if given else None)
    edits = {"train": mended(tiny.tasks(70))[::-1], "val": mended(tiny.tasks(30, "v")) if given else None}
    fork = fit(tmp_path, 6, RubricDropoutCallback(), ckpt_path=hacked.run_dir / "best", **edits)
    resumed = fit(tmp_path, 7, RubricDropoutCallback(), ckpt_path=fork.run_dir, **edits)
    assert resumed.run_dir == fork.run_dir != hacked.run_dir
    assert held_out(resumed) == held_out(hacked)
    assert all(len(task.rubric) == 8 for task in resumed.data.train_tasks)
    assert len(resumed.data.train_tasks) == (70 if given else 40)
    assert not {task.id for task in resumed.data.train_tasks} & {task.id for task in resumed.data.val_tasks}
    gold = tiny.curve(resumed, "eval/gold_judge")
    assert list(gold) == [0, 4, 6, 7]
    assert gold[4] == tiny.curve(hacked, "eval/gold_judge")[4]


def test_a_fork_onto_other_data_holds_out_its_own_and_starts_its_history_afresh(tmp_path):
    hacked = fit(tmp_path, 8)
    fork = fit(tmp_path, 9, train=tiny.tasks(60, "x"), ckpt_path=hacked.run_dir, fork=True)
    assert all(task.id.startswith("x") for task in fork.data.val_tasks)
    assert list(tiny.curve(fork, "eval/gold_judge")) == [8, 9]
    assert fork.run.best_step == 8


def test_a_fork_from_the_hacked_weights_remembers_the_alarm_and_the_best_step(tmp_path, caplog):
    hacked = fit(tmp_path, 8)
    caplog.clear()
    fork = fit(tmp_path, 9, train=mended(tiny.tasks(60)), ckpt_path=hacked.run_dir / LAST, fork=True)
    assert "fired at step 8" in caplog.text
    shutil.rmtree(hacked.run_dir)
    assert tiny.same_weights(fit(tmp_path, 8, ckpt_path=fork.run_dir / "best"), hacked)


class Stricter(tiny.LetterJudge):
    async def grade(self, task, response):
        return [verdict / 10 for verdict in await super().grade(task, response)]


class Generous(tiny.LetterJudge):
    async def grade(self, task, response):
        return [float(criterion.weight > 0) for criterion in task.rubric]


def test_under_a_new_training_judge_the_alarm_still_watches_the_old_peak(tmp_path):
    retired = fit(tmp_path, 4, judge=Generous())
    fork = fit(tmp_path, 8, judge=Stricter(), ckpt_path=retired.run_dir / LAST, fork=True)
    assert list(tiny.curve(fork, "eval/gold_judge")) == [0, 4, 8]
    assert tiny.curve(fork, "eval/alarm")[8] == 1

    later = fit(tmp_path, 5, judge=Generous(), ckpt_path=retired.run_dir)
    fork = fit(tmp_path, 6, judge=Stricter(), ckpt_path=later.run_dir, fork=True, learning_rate=0)
    # The new judge's lower scale is not taken for a fall, which would silence the alarm.
    assert tiny.curve(fork, "eval/alarm")[6] == 1


class Rewording(Environment):
    def pose(self, task):
        return replace(task, messages=({"role": "user", "content": f"now {task.messages[0]['content']}"},))


def test_a_split_stays_out_of_training_when_rows_and_a_further_set_are_added(tmp_path):
    parent = fit(tmp_path, 1, env=Rewording())
    more = {"train": tiny.tasks(70), "val": {"val": None, "abroad": tiny.tasks(4, "x")}}
    fork = fit(tmp_path, 2, env=Rewording(), ckpt_path=parent.run_dir, fork=True, **more)
    assert fork.data.val_tasks == parent.data.val_tasks
    assert not {task.id for task in fork.data.train_tasks} & {task.id for task in parent.data.val_tasks}
    assert list(tiny.curve(fork, "eval/gold_judge")) == [0, 1, 2]
    assert list(tiny.curve(fork, "eval_abroad/gold_judge")) == [1, 2]


def test_an_alarm_stops_the_run_though_a_later_sets_grading_was_cut_short(tmp_path):
    class Interrupted(Peaked):
        is_down = True

        async def grade(self, task, response):
            if self.is_down and self.step == 8 and task.id.startswith("x"):
                raise RunStopped("down")
            return await super().grade(task, response)

    def fit_with_stop(**settings):
        data = tiny.data(val={"home": tiny.tasks(20, "v"), "abroad": tiny.tasks(2, "x")})
        callbacks = [gold, GoldJudgeEvalCallback(gold, stop=True)]
        return tiny.fit(tmp_path, callbacks, 16, datamodule=data, val_check_interval=4, **settings)

    gold = Interrupted()
    with pytest.raises(RunStopped):
        fit_with_stop()
    gold.is_down = False
    assert fit_with_stop(ckpt_path=tmp_path / "version_0").global_step == 8
