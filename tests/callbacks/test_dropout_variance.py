"""The Rubric Dropout paper's analysis, on the masks and rewards that training uses.

An answer's lead over its group is Σ m·w·δ, where δ is its verdict less the group's mean and m is 1 for a kept
criterion. Independent masks give that a variance of f(1 − f) Σ (w·δ)².
"""

import functools

import numpy as np
import pytest
from pytest import approx

from groups import Stepper, group
from lit_rubric.callbacks import RubricDropoutCallback

CRITERIA, LEAD, STEPS = 32, 0.4, 2000
# Three answers with the same lead, which hangs on 1, 4 and 16 criteria, and their mirror images.
DELTAS = np.zeros((3, CRITERIA))
DELTAS[0, :1], DELTAS[1, 1:5], DELTAS[2, 5:21] = LEAD, LEAD / 4, LEAD / 16
VERDICTS = 0.5 + np.concatenate([DELTAS, -DELTAS])


@functools.cache
def draws(fraction):
    """The three answers' leads and advantages, each [steps, 3]."""
    dropout = RubricDropoutCallback(fraction)
    scored = Stepper(dropout).score(*(group(VERDICTS, step=step) for step in range(STEPS)))
    # A reward is divided by the kept weight. The group shares that divisor, and scaling the advantage cancels it.
    leads = [(one.reward - one.reward.mean()) * dropout.weigh(one.group).sum() for one in scored]
    return np.array(leads)[:, :3], np.array([one.advantage for one in scored])[:, :3]


@pytest.mark.parametrize("f", [0.15, 0.3, 0.5, 0.7])
def test_the_variance_goes_as_f_times_one_minus_f(f):
    leads, _ = draws(f)
    assert leads.var(0) == approx(f * (1 - f) * np.square(DELTAS).sum(1), rel=0.12)
    assert leads.mean(0) == approx((1 - f) * LEAD, abs=0.015)


def test_an_advantage_that_hangs_on_one_criterion_varies_most():
    assert np.ptp(Stepper().score(group(VERDICTS))[0].advantage[:3]) < 1e-9  # without dropout, the three are alike
    on_one, on_four, on_sixteen = draws(0.3)[1].var(0)
    assert on_one > 2 * on_four
    assert on_four > on_sixteen
