"""What a user of Lightning expects to work."""

import copy
import csv
import math
import pickle

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from lit_rubric import Environment, GRPOModule, InputError, Objective, RubricDataModule
from lit_rubric.callbacks import GoldJudgeEvalCallback, RubricDropoutCallback


def rates(model):
    return list(tiny.curve(model, "train/lr").values())


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4])],
)
def test_a_schedule_follows_the_warm_up(schedule, factors, tmp_path):
    model = tiny.fit(tmp_path, steps=6, model=tiny.module(schedule=schedule, warmup_steps=2))
    assert rates(model) == pytest.approx([0.01 * factor for factor in factors])


def test_more_steps_under_a_schedule_are_a_fork(tmp_path):
    first = tiny.fit(tmp_path, steps=2, model=tiny.module(schedule="linear"))
    longer = tiny.fit(tmp_path, steps=4, model=tiny.module(schedule="linear"), ckpt_path=first.run_dir)
    assert longer.run_dir != first.run_dir
    assert rates(longer) == pytest.approx([0.005, 0.0025])


def with_own(configure, **settings):
    return subclassed(tiny.module(**settings), configure_optimizers=configure)


def halving(module):
    optimizer = torch.optim.SGD(module.parameters(), 0.8, momentum=0.9)
    return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def test_a_users_scheduler_sets_the_rate_and_resumes(tmp_path):
    unbroken = tiny.fit(tmp_path, [LearningRateMonitor("step")], steps=4, model=with_own(halving))
    assert rates(unbroken) == pytest.approx([0.8, 0.4, 0.2, 0.1])
    first = tiny.fit(tmp_path, steps=2, model=with_own(halving))
    resumed = tiny.fit(tmp_path, steps=4, model=with_own(halving), ckpt_path=first.run_dir / "checkpoints/last.ckpt")
    assert rates(resumed) == rates(unbroken)
    assert tiny.same_weights(resumed, unbroken)


def test_a_users_optimiser_keeps_its_own_rate(tmp_path):
    model = with_own(lambda module: torch.optim.SGD(module.parameters(), 0.5), warmup_steps=2)
    assert rates(tiny.fit(tmp_path, model=model)) == [0.25, 0.5, 0.5]


def test_two_schedules_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"leave model\.schedule and model\.warmup_steps alone"):
        tiny.fit(tmp_path, model=with_own(halving, warmup_steps=2))


def test_the_backward_hooks_fire(tmp_path):
    class Watcher(Callback):
        def on_before_backward(self, trainer, module, loss):
            seen.append(("before", math.isfinite(loss.item())))

        def on_after_backward(self, trainer, module):
            seen.append(("after", any(weight.grad.any() for weight in module.parameters())))

    seen = []
    tiny.fit(tmp_path, [Watcher()], steps=2)
    assert seen == [("before", True), ("after", True)] * 2


def test_a_users_tensorboard_logger_gets_metrics_samples_and_hyperparameters(tmp_path):
    logger = TensorBoardLogger(tmp_path / "boards")
    tiny.fit(tmp_path / "runs", [RubricDropoutCallback(0.4)], logger=logger)
    events = EventAccumulator(str(tmp_path / "boards/lightning_logs/version_0")).Reload()
    assert [event.step for event in events.Scalars("train/reward")] == [1, 2, 3]
    assert [event.step for event in events.Tensors("samples/1/text_summary")] == [0, 3]
    for folder in (tmp_path / "boards/lightning_logs", tmp_path / "runs"):
        saved = yaml.safe_load((folder / "version_0/hparams.yaml").read_text())
        assert (saved["learning_rate"], saved["RubricDropoutCallback.fraction"]) == (0.01, 0.4)


def test_a_csv_logger_gets_them_too_with_text_as_text(tmp_path):
    class Notes(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.run.report_table("notes", ["text", "number"], [["=1+1", -0.5]])

    logger = CSVLogger(tmp_path / "csv")
    tiny.fit(tmp_path / "runs", [Notes()], logger=logger)
    folder = tmp_path / "csv/lightning_logs/version_0"

    def rows(name):
        return list(csv.DictReader((folder / name).read_text(encoding="utf-8-sig").splitlines(keepends=True)))

    assert yaml.safe_load((folder / "hparams.yaml").read_text())["group_size"] == 4
    assert [row["step"] for row in rows("metrics.csv")] == ["0", "1", "2", "3", "3"]
    assert rows("tables/samples/1/step-000003.csv")[0][""] == "Prompt: va say"
    assert rows("tables/notes/step-000001.csv") == [{"text": "'=1+1", "number": "-0.5"}]


def test_load_from_checkpoint_gives_the_trained_policy_ready_to_score(tmp_path):
    settings = {"temperature": 0.7, "objective": Objective(kl=0.1), "max_prompt_tokens": 99}
    trained = tiny.fit(tmp_path, steps=8, model=tiny.module(**settings))
    loaded = GRPOModule.load_from_checkpoint(trained.run_dir / "checkpoints/last.ckpt", judge=tiny.LetterJudge())
    assert {name: getattr(loaded, name) for name in settings} == settings
    ids = torch.tensor([[1, 5, 6, 7]])
    assert torch.equal(loaded.policy.model(ids).logits, trained.policy.model(ids).logits)
    (metrics,) = tiny.trainer(tmp_path).validate(loaded, tiny.data(), verbose=False)
    for tag in ("eval/train_judge", "eval/kl"):
        assert metrics[tag] == pytest.approx(trained.latest[tag])


def test_load_from_checkpoint_asks_for_the_environment(tmp_path):
    class Mine(Environment):
        pass

    run_dir = tiny.fit(tmp_path, steps=0, model=tiny.module(env=Mine())).run_dir
    with pytest.raises(InputError, match="acted in Mine: pass it as `env`"):
        GRPOModule.load_from_checkpoint(run_dir)


def test_rows_as_dicts_are_tasks(tmp_path):
    rubric = [{"criterion": criterion.text, "weight": criterion.weight} for criterion in tiny.tasks()[0].rubric]
    rows = [{"id": task.id, "prompt": task.messages[0]["content"], "rubric": rubric} for task in tiny.tasks()]
    assert tiny.same_weights(tiny.fit(tmp_path, datamodule=tiny.data(train=rows)), tiny.fit(tmp_path))
    for wrong, message in (
        ([{"prompt": "hi"}], r"data\.train, row 1"),
        (rows[0], "not this dict"),
        (7, "not this int"),
    ):
        with pytest.raises(InputError, match=message):
            RubricDataModule(wrong).setup("fit")


def test_a_judge_may_be_a_plain_function(tmp_path):
    class Plain:
        def grade(self, task, response):
            return [float(criterion.text[-1] in response) for criterion in task.rubric]

    assert tiny.same_weights(tiny.fit(tmp_path, model=tiny.module(judge=Plain())), tiny.fit(tmp_path))


@pytest.mark.parametrize("kind", [EarlyStopping, ModelCheckpoint])
@pytest.mark.parametrize(
    ("typed", "meant", "step"), [("eval/gold", "eval/gold_judge", 0), ("reward", "train/reward", 2)]
)
def test_a_mistyped_monitor_is_named_at_the_first_chance(kind, typed, meant, step, tmp_path):
    model, callbacks = tiny.module(), [kind(monitor=typed), GoldJudgeEvalCallback(tiny.LetterJudge())]
    with pytest.raises(InputError, match=f"{kind.__name__} monitors {typed}, .* {meant}"):
        tiny.fit(tmp_path, callbacks, steps=9, model=model, val_check_interval=2)
    assert model.global_step == step


def subclassed(model=None, **methods):
    model = model or tiny.module()
    model.__class__ = type("Mine", (GRPOModule,), methods)
    return model


@pytest.mark.parametrize("with_ours", [True, False])
def test_callbacks_that_a_subclass_configures_count(with_ours, tmp_path):
    def configure_callbacks(self):
        ours = GRPOModule.configure_callbacks(self) if with_ours else []
        return [*ours, RubricDropoutCallback(), GoldJudgeEvalCallback(tiny.LetterJudge())]

    model = tiny.fit(tmp_path, model=subclassed(configure_callbacks=configure_callbacks))
    assert tiny.same_weights(model, tiny.fit(tmp_path, [RubricDropoutCallback()]))
    assert list(tiny.curve(model, "eval/gold_judge")) == [0, 3]


def test_what_a_subclass_reports_in_its_hooks_is_logged_at_that_step_and_can_be_monitored(tmp_path):
    model = subclassed(
        on_train_batch_end=lambda self, *_: self.report({"step/mine": self.global_step}),
        on_validation_epoch_end=lambda self: self.report({"mine": self.global_step}),
    )
    tiny.fit(tmp_path, [EarlyStopping("mine", patience=1)], steps=9, model=model, val_check_interval=2)
    assert tiny.curve(model, "step/mine") == {1: 1, 2: 2, 3: 3, 4: 4}
    assert tiny.curve(model, "mine") == {0: 0, 2: 2, 4: 4}


def test_a_trained_module_does_not_pass_for_the_base(tmp_path):
    model = tiny.fit(tmp_path)
    for scored in (model, GRPOModule.load_from_checkpoint(model.run_dir, judge=tiny.LetterJudge())):
        tiny.trainer(tmp_path).validate(scored, tiny.data(), verbose=False)
        assert scored.run.step == scored.run.folder.read_spec().forked_at == 3
    again = tiny.fit(tmp_path, model=model)
    assert again.run.folder.read_spec().forked_from
    assert list(tiny.curve(again, "train/reward")) == [1, 2, 3]


def test_a_finished_run_can_be_copied_and_pickled(tmp_path):
    model = tiny.fit(tmp_path, [GoldJudgeEvalCallback(tiny.LetterJudge())])
    assert tiny.same_weights(copy.deepcopy(model), model)
    assert pickle.loads(pickle.dumps(model.data)).val_tasks == model.data.val_tasks


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"val_check_interval": "00:00:01:00"}, "whole number"), ({"limit_val_batches": 1}, "val_size")],
)
def test_what_would_leave_evaluations_out_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny.fit(tmp_path, datamodule=tiny.data(val={"a": None, "b": tiny.tasks(2, "v")}), **settings)
