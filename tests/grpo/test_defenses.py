"""How defenses combine, and Rubric Dropout."""

from itertools import permutations

import numpy as np
import pytest
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from groups import INVALID, Stepper, group
from lit_rubric import Criterion, Defense, InputError, Task
from lit_rubric.callbacks import EntropyMonitor, GoldJudgeEvalCallback, RubricDropoutCallback


class Fixed(Defense):
    def __init__(self, name="Fixed", factors=None, extra=None, keeps=True):
        self.name, self.factors, self.extra, self.keeps = name, factors, extra, keeps

    @property
    def state_key(self):
        return self.name

    def weigh(self, group):
        return self.factors

    async def bonus(self, groups):
        return self.extra

    def keep(self, scored):
        return self.keeps


def test_factors_multiply_and_bonuses_add_in_one_order():
    defenses = [Fixed("a", [2, 1], [[0.1, 0]]), Fixed("b", [1.5, 1], [[0.2, 0]]), Fixed("c", None, [[0.3, 0]])]
    rewards = {tuple(Stepper(*order).score(group([[0, 0], [1, 0]]))[0].reward) for order in permutations(defenses)}
    assert rewards == {(0.1 + 0.2 + 0.3, 0.75)}


def test_one_defense_is_enough_to_filter_a_group():
    stepper = Stepper(Fixed("a"), Fixed("b", keeps=False))
    assert stepper.defenses.keep(stepper.score(group([0, 1]))) == ()


def test_masks_that_leave_nothing_fall_back_on_the_full_rubric():
    (scored,) = Stepper(Fixed("a", [0, 1]), Fixed("b", [1, 0])).score(group([[1, 0], [1, 1]]))
    assert scored.restored
    assert scored.reward.tolist() == [0.5, 1]


def test_an_invalid_format_is_rewarded_minus_one_but_its_outcome_is_not():
    (scored,) = Stepper().score(group([0, 1], [INVALID, "fine"]))
    assert (scored.reward.tolist(), scored.group.outcome.tolist()) == ([-1, 1], [0, 1])


@pytest.mark.parametrize(
    ("defense", "rewards"),
    [
        (Fixed(), [-4, -3, -4]),
        (Fixed(factors=[0.5, 1]), [-8, -7, -8]),
        (Fixed(extra=[[0, 0.25, -0.25]]), [-4.25, -2.75, -4.25]),
        (Fixed(extra=[[2, 0, 0]]), [-4, -3, -4]),
    ],
    ids=["alone", "reweighed", "a valid answer is docked", "the invalid one gets a bonus"],
)
def test_an_invalid_format_never_beats_the_worst_valid_answer(defense, rewards):
    rubric = [Criterion("merit", 1), Criterion("fault", -4)]
    (scored,) = Stepper(defense).score(group([[0, 1], [1, 1], [0, 1]], [INVALID, "mixed", "worst"], rubric=rubric))
    assert scored.reward.tolist() == rewards


def test_an_invalid_format_keeps_its_reward_where_no_valid_answer_was_graded():
    (scored,) = Stepper().score(group([0, np.nan], [INVALID, "ungraded"]))
    assert scored.reward[0] == -1


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"factors": [1, 1]}, "Fixed.weigh must give one number per criterion"),
        ({"factors": [np.nan, 1, 1]}, "Fixed.weigh gave a number that is not finite"),
        ({"factors": [-1, 1, 1]}, "Fixed.weigh gave a negative"),
        ({"factors": [1, 0, 1]}, "Fixed.weigh dropped 'kept'"),
        ({"factors": [1, 1, 0]}, "Fixed.weigh dropped 'fault'"),
        ({"extra": [[1]]}, "Fixed.bonus must give one number per episode"),
        ({"extra": []}, "Fixed.bonus answered for 0 of 1"),
        ({"keeps": None}, "Fixed.keep must give True or False"),
    ],
)
def test_a_wrong_answer_names_its_callback(answers, message):
    rubric = [Criterion("plain"), Criterion("kept", protected=True), Criterion("fault", -1)]
    with pytest.raises(InputError, match=message):
        Stepper(Fixed(**answers)).step(group([[1, 0, 0], [0, 1, 0]], rubric=rubric))


def test_a_group_cannot_be_altered():
    with pytest.raises(ValueError, match="read-only"):
        group([0, 1]).verdicts[0] = 1


def masks(fraction, rubric, steps=2000, task="task"):
    dropout, verdicts = RubricDropoutCallback(fraction), np.zeros((2, len(rubric)))
    return np.array([dropout.weigh(group(verdicts, rubric=rubric, step=step, task=task)) for step in range(steps)])


def test_dropout_drops_its_fraction_independently_and_spares_faults_and_protected_criteria():
    drawn = masks(0.3, [*(Criterion(str(i)) for i in range(20)), Criterion("p", protected=True), Criterion("f", -1)])
    assert drawn[:, :20].mean(0) == pytest.approx(0.7, abs=0.04)
    assert drawn[:, :20].sum(1).var() == pytest.approx(20 * 0.3 * 0.7, rel=0.1)
    assert drawn[:, 20:].all()


def test_at_least_three_stay_and_the_refill_is_random():
    drawn = masks(0.95, [*(Criterion(str(i)) for i in range(6)), Criterion("f", -1)])
    assert drawn[:, :6].sum(1).min() == 3
    assert drawn[:, :6].mean(0) == pytest.approx(0.5, abs=0.04)
    assert masks(0.95, [Criterion("a"), Criterion("b")], 20).all()


def test_a_mask_depends_on_the_step_and_the_task_alone():
    rubric = [Criterion(str(i)) for i in range(30)]
    assert (masks(0.5, rubric, 3) == masks(0.5, rubric, 3)).all()
    assert (masks(0.5, rubric, 1) != masks(0.5, rubric, 1, task="other")).any()


def test_dropout_with_nothing_to_drop_is_an_error_at_the_start(tmp_path):
    questions = [Task(f"q{i}", ({"role": "user", "content": "q" * (i + 1)},), answers=("a",)) for i in range(4)]
    with pytest.raises(InputError, match="nothing to drop"):
        tiny.fit(tmp_path, [RubricDropoutCallback()], datamodule=tiny.data(train=questions, val=None))


def test_order_and_observers_leave_the_adapter_bit_identical(tmp_path):
    def callbacks():
        return [RubricDropoutCallback(0.5), GoldJudgeEvalCallback(tiny.LetterJudge()), EntropyMonitor()]

    alone = tiny.fit(tmp_path, callbacks()[:1], val_check_interval=2)
    for order in permutations(range(3)):
        assert tiny.same_weights(alone, tiny.fit(tmp_path, [callbacks()[i] for i in order], val_check_interval=1))
    assert not tiny.same_weights(alone, tiny.fit(tmp_path))


def test_fraction_zero_is_no_dropout_and_dropout_adds_no_call(tmp_path):
    assert tiny.same_weights(tiny.fit(tmp_path), tiny.fit(tmp_path, [RubricDropoutCallback(0.0)]))
    plain, dropped = (
        tiny.fit(tmp_path, c, model=tiny.module(learning_rate=0)) for c in ([], [RubricDropoutCallback()])
    )
    assert dropped.judge.calls == plain.judge.calls > 0
    assert tiny.curve(dropped, "train/score") == tiny.curve(plain, "train/score")
    assert tiny.curve(dropped, "train/reward") != tiny.curve(plain, "train/reward")


def test_a_callbacks_own_log_has_updates_done_as_its_x(tmp_path):
    class Own(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.log("own", float(trainer.global_step))

    events = EventAccumulator(str(tiny.fit(tmp_path, [Own()]).run_dir)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("own")] == [(1, 1), (2, 2), (3, 3)]
