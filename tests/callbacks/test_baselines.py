"""POW3R's reweighting and DAPO's filter."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import tiny
from groups import INVALID, Stepper, group
from lit_rubric.callbacks.group_filter import GroupFilterCallback
from lit_rubric.callbacks.pow3r import Pow3rCallback
from lit_rubric.errors import InputError
from lit_rubric.grpo.defense import Defense
from lit_rubric.types import Criterion

NAN = math.nan
# Pass rates 1/2, 1/4 and 1.
VERDICTS = [[1, 1, 1], [1, 0, 1], [0, 0, 1], [0, 0, 1]]


def alphas(pow3r):
    return pow3r.state_dict()["alphas"]


def test_pow3r_follows_the_formula_and_acts_on_the_next_visit():
    pow3r, weights = Pow3rCallback(), np.array([2, 1, 1])
    run, visit = Stepper(pow3r), group(VERDICTS, rubric=[Criterion("c", weight) for weight in weights])

    np.testing.assert_array_equal(run.step(visit).scored[0].reward, visit.outcome)
    assert run.metrics == {"pow3r/revisited": 0}
    # g = 0.5001, 0.4331 and 0.01, whose weighted mean is 0.3608; the last target, 0.514, is clipped to 0.67.
    alpha = 0.8 + 0.2 * np.array([1.1930, 1.1002, 0.67])
    np.testing.assert_allclose(alphas(pow3r)["task"], alpha, atol=1e-4)

    second = run.step(visit, group(VERDICTS, task="other")).scored[0]
    np.testing.assert_allclose(second.reward, VERDICTS @ (alpha * weights) / (alpha @ weights), atol=1e-4)
    assert run.metrics == {"pow3r/revisited": 0.5}


def test_pow3r_takes_weight_from_a_fractional_verdict_on_which_all_agree():
    pow3r = Pow3rCallback()
    Stepper(pow3r).step(group([[0.5, 0.1], [0.5, 0.3]]))
    # g = 0.01 and 0.1005, whose mean is 0.05525; the first target, 0.59, is clipped to 0.67.
    np.testing.assert_allclose(alphas(pow3r)["task"], 0.8 + 0.2 * np.array([0.67, 1.4095]), atol=1e-4)


def test_pow3r_settles_at_its_bounds():
    pow3r = Pow3rCallback()
    for _ in range(60):
        Stepper(pow3r).step(group([[1, 1, 1, 1], [0, 1, 1, 1]]))
    np.testing.assert_allclose(alphas(pow3r)["task"], [1.5, 0.67, 0.67, 0.67], atol=1e-5)


def test_pow3r_weighs_categories_equally_and_compares_within_them():
    rubric = [Criterion("a", 9, category="facts"), Criterion("b", 3, category="facts"), Criterion("c", category="tone")]
    pow3r = Pow3rCallback()
    (scored,) = Stepper(pow3r).step(group(np.eye(3), rubric=rubric)).scored
    np.testing.assert_allclose(scored.reward, [0.375, 0.125, 0.5])
    Stepper(pow3r).step(group(VERDICTS, rubric=rubric))
    assert alphas(pow3r)["task"][2] == pytest.approx(1)


def test_pow3r_keeps_faults_negative_and_ignores_weightless_criteria():
    rubric = [Criterion("merit"), Criterion("fault", -1), Criterion("note", 0, category="notes")]
    run, visit = Stepper(Pow3rCallback()), group([[1, 0, 0], [1, 1, 1]], rubric=rubric)
    run.step(visit)
    clean, faulty = run.step(visit).scored[0].reward
    assert clean == 1 and faulty < 0


@pytest.mark.parametrize(
    ("verdicts", "transcripts", "learns"),
    [
        ([*VERDICTS[:3], [NAN] * 3], None, True),
        ([*VERDICTS[:2], [NAN] * 3, [NAN] * 3], None, False),
        (VERDICTS, ["a", "b", INVALID, INVALID], False),
    ],
)
def test_pow3r_needs_three_quarters_of_the_verdicts(verdicts, transcripts, learns):
    pow3r = Pow3rCallback()
    Stepper(pow3r).step(group(verdicts, transcripts))
    assert bool(alphas(pow3r)) == learns and np.isfinite(alphas(pow3r).get("task", 1)).all()


def test_pow3r_state_is_plain_and_changes_only_when_a_step_ends():
    pow3r, resumed, visit = Pow3rCallback(), Pow3rCallback(), group(VERDICTS)
    Stepper(pow3r).step(visit)
    saved = json.dumps(pow3r.state_dict())
    Stepper(pow3r).score(visit)
    assert json.dumps(pow3r.state_dict()) == saved
    resumed.load_state_dict(json.loads(saved))
    np.testing.assert_array_equal(resumed.weigh(visit), pow3r.weigh(visit))
    np.testing.assert_array_equal(resumed.weigh(group([[1, 0], [0, 0]])), [1, 1])


def test_pow3r_refuses_tasks_with_nothing_to_reweigh():
    short_answer, rubric = group([1, 0]).task, group(VERDICTS).task
    Pow3rCallback().check([short_answer, rubric])
    with pytest.raises(InputError, match="nothing to reweigh"):
        Pow3rCallback().check([short_answer])


def categorised(*categories):
    rubric = tuple(Criterion(f"has {letter}", category=name) for letter, name in zip("abcd", categories, strict=False))
    return [replace(task, rubric=rubric) for task in tiny.tasks(4)]


@pytest.mark.parametrize(
    ("tasks", "steps"),
    [(tiny.tasks(4), 2), (tiny.tasks(1), 1), (categorised("x", "x", "y", "y"), 2), (categorised("x", "y"), 3)],
    ids=["one pass", "twice in one step", "balanced categories", "one criterion a category"],
)
def test_pow3r_refuses_a_run_in_which_it_would_change_no_weight(tasks, steps, tmp_path):
    model = tiny.module()
    with pytest.raises(InputError, match="would change no weight"):
        tiny.fit(tmp_path, [Pow3rCallback()], steps, model=model, datamodule=tiny.data(train=tasks))
    assert model.judge.calls == 0 and not list(tmp_path.glob("version_*"))


@pytest.mark.parametrize(
    ("tasks", "steps"), [(tiny.tasks(4), 3), (categorised("x", "x", "y"), 1)], ids=["a second visit", "unbalanced"]
)
def test_pow3r_accepts_the_shortest_run_that_it_changes(tasks, steps, tmp_path):
    model = tiny.fit(tmp_path, [Pow3rCallback()], steps, datamodule=tiny.data(train=tasks))
    assert model.latest["train/reward"] != pytest.approx(model.latest["train/score"])


def test_pow3r_refuses_an_idle_fork_but_never_a_resume(tmp_path, monkeypatch):
    def fit(callbacks, steps, parent=None, fork=False):
        checkpoint = parent and parent.run.folder.checkpoint
        return tiny.fit(tmp_path, callbacks, steps, model=tiny.module(fork=fork), ckpt_path=checkpoint)

    with pytest.raises(InputError, match="would change no weight"):
        fit([Pow3rCallback()], 5, fit([], 4), fork=True)  # it has learnt nothing from the first pass
    with monkeypatch.context() as released:
        released.setattr(Pow3rCallback, "on_plan", lambda *_: None)
        begun = fit([Pow3rCallback()], 3)
    assert fit([Pow3rCallback()], 4, begun).run_dir == begun.run_dir
    assert fit([Pow3rCallback()], 5, begun, fork=True).latest["pow3r/revisited"] == 1


class Rescue(Defense):
    async def bonus(self, groups):
        return [[0.1, 0] if one.task.id == "rescued" else [0, 0] for one in groups]


@pytest.mark.parametrize(("by", "kept"), [("reward", ["mixed", "rescued"]), ("outcome", ["mixed"])])
def test_the_filter_drops_groups_with_no_signal(by, kept):
    outcomes = {"mixed": [1, 0], "rescued": [0, 0], "flat": [0.3, 0.1 + 0.2], "lone": [1, NAN], "lost": [NAN, NAN]}
    step = Stepper(GroupFilterCallback(by), Rescue()).step(*(group(o, task=name) for name, o in outcomes.items()))
    assert [scored.group.task.id for scored in step.kept] == kept


@pytest.mark.parametrize(
    ("defense", "setting"),
    [(Pow3rCallback, {"rate": 0}), (Pow3rCallback, {"low": 1.1}), (GroupFilterCallback, {"by": "score"})],
)
def test_options_validate_themselves(defense, setting):
    with pytest.raises(InputError):
        defense(**setting)
