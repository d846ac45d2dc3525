"""Scores, advantages, and the loss and gradient against a naive implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import tiny
from lit_rubric import Criterion, Group, Objective
from lit_rubric.grpo.defense import Defenses
from lit_rubric.grpo.reward import advantage, score, worst_verdicts
from lit_rubric.grpo.update import accumulate_gradient

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.mark.parametrize(
    ("weights", "verdicts", "expected"),
    [([3, 1, -2], [1, 0, 1], 0.25), ([1, -4], [0, 1], -4.0), ([-1, -3], [1, 0], 0.75), ([2, 2], [0.5, 0], 0.25)],
)
def test_score(weights, verdicts, expected):
    assert score(np.array(verdicts, float), np.array(weights, float)) == expected


@quick
@given(st.lists(st.tuples(st.integers(-10, 10).filter(bool), st.floats(0, 1)), min_size=1, max_size=12))
def test_no_response_scores_under_an_empty_one(rubric):
    weights, verdicts = np.array(rubric, float).T
    assert score(worst_verdicts(weights), weights) <= score(verdicts, weights) + 1e-12


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3, 0.3], [0.7, np.nan], [np.nan] * 2])
def test_equal_rewards_have_exactly_no_advantage(rewards):
    assert advantage(np.array(rewards)).tolist() == [0.0] * len(rewards)


def test_a_missing_reward_is_not_a_zero():
    assert advantage(np.array([0.2, np.nan, 0.6])) == pytest.approx([-(0.5**0.5), 0, 0.5**0.5])


def test_centring_alone_and_a_floor():
    rewards = np.array([0.50, 0.52])
    assert Objective(scale_advantage=False).advantage(rewards) == pytest.approx([-0.01, 0.01])
    assert Objective(std_floor=0.1).advantage(rewards) == pytest.approx([-0.1, 0.1])


def stale_groups(policy, objective):
    """Sampled by an earlier adapter, so that ratios clip; ragged, with tool output, a flat group and ungraded ones."""
    rows = reference.rows([*reference.PROMPTS, (1, 7)], limit=24)
    sampled = reference.sample(policy, rows, pause_on=range(4), insert=[9, 10])
    reference.perturb(policy, seed=5)
    outcomes = np.array([[0.1, 0.9, 0.4], [0.5, 0.5, 0.5], [0.8, np.nan, 0.3], [np.nan] * 3])
    task = replace(tiny.tasks()[0], rubric=(Criterion("is good"),))
    groups = [
        Group(task, rows[0].prompt, tuple(map(reference.episode, rows)), outcome[:, None], outcome, 0, 0)
        for rows, outcome in zip(sampled, outcomes, strict=True)
    ]
    scored = Defenses([]).score(groups, objective)
    assert scored[2].advantage[1] == scored[2].advantage[2] < 0  # so the ungraded episode has a gradient
    return scored


def naive_loss(policy, objective, scored, limit):
    sums, lengths = [], []
    for one in scored:
        if np.isnan(one.group.outcome).all():
            continue
        for episode, gain in zip(one.group.episodes, one.advantage, strict=True):
            own = torch.tensor(episode.sampled)
            now = reference.logprobs(policy, one.group.prompt, episode.tokens)[own]
            with policy.model.disable_adapter(), torch.no_grad():
                ref = reference.logprobs(policy, one.group.prompt, episode.tokens)[own]
            ratio = torch.exp(now - torch.tensor(episode.logprobs)[own])
            surrogate = torch.min(ratio * gain, ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high) * gain)
            sums.append((objective.kl * (torch.exp(ref - now) - (ref - now) - 1) - surrogate).sum())
            lengths.append(len(now))
    if objective.average == "sequence":
        return sum(total / length for total, length in zip(sums, lengths, strict=True)) / len(sums)
    return sum(sums) / (sum(lengths) if objective.average == "token" else limit * len(sums))


@pytest.mark.parametrize(
    ("objective", "config"),
    [
        (Objective(), {}),
        (Objective(), {"micro_batch_tokens": 1}),
        (Objective(average="sequence", kl=0.3), {"micro_batch_tokens": 45}),
        (Objective(average="constant", clip_low=0.05, clip_high=0.4), {"gradient_checkpointing": True}),
        (Objective(kl=0.1), {"quantize": "nf4"}),
    ],
)
def test_loss_and_gradient_equal_a_naive_implementations(objective, config):
    policy = reference.policy(temperature=0.7, **config)
    policy.head.chunk = 7
    scored = stale_groups(policy, objective)
    weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
    expected = naive_loss(policy, objective, scored, 24)
    gradients = torch.autograd.grad(expected, weights)

    metrics = accumulate_gradient(policy, objective, scored, 24)

    assert 0 < metrics["clip_fraction"] < 1
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    for weight, gradient in zip(weights, gradients, strict=True):
        assert gradient.any()
        torch.testing.assert_close(weight.grad, gradient, atol=2e-5, rtol=1e-3)


def test_episodes_with_no_advantage_are_computed_only_for_a_kl_penalty():
    policy = reference.policy()
    _, flat, _, ungraded = stale_groups(policy, Objective())
    assert accumulate_gradient(policy, Objective(), [flat, ungraded], 24) == {"loss": 0, "tokens": 0}
    metrics = accumulate_gradient(policy, Objective(kl=0.1), [flat, ungraded], 24)
    assert metrics["tokens"] == sum(episode.length for episode in flat.group.episodes)


def test_each_micro_batch_goes_through_the_callers_backward():
    policy, losses = reference.policy(micro_batch_tokens=45), []
    metrics = accumulate_gradient(policy, Objective(), stale_groups(policy, Objective()), 24, losses.append)
    assert len(losses) > 1
    assert sum(losses).item() == pytest.approx(metrics["loss"])
    assert all(weight.grad is None for weight in policy.model.parameters())


def test_no_logits_are_kept_for_the_backward_pass():
    policy = reference.policy(tiny.model_dir(vocab_size=1009))
    scored, shapes = stale_groups(policy, Objective()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape) or saved, lambda x: x):
        accumulate_gradient(policy, Objective(), scored, 24)
    assert shapes
    assert not any(1009 in shape for shape in shapes)


def test_gradient_checkpointing_keeps_less():
    def kept(recompute):
        policy, sizes = reference.policy(gradient_checkpointing=recompute), []
        scored = stale_groups(policy, Objective())
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
            accumulate_gradient(policy, Objective(), scored, 24)
        return sum(sizes)

    assert kept(True) < kept(False) / 3
