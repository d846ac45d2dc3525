"""Compiled code computes what eager code does. Here Inductor writes it for the CPU."""

import pytest
import torch
from torch.nn.attention import flex_attention

import reference
from lit_rubric import Objective
from lit_rubric.grpo.update import accumulate_gradient
from lit_rubric.policy import flex
from lit_rubric.policy.path import Path

# The first spans several of FlexAttention's blocks, so some are full, some partial and some empty.
PROMPTS = [tuple(token % 29 + 3 for token in range(length)) for length in (300, 1, 70)]


@pytest.fixture(autouse=True)
def _flex_attention_has_a_backward_pass(monkeypatch):
    """On a CPU it has only an unfused one, which Inductor cannot take."""
    real_compile = torch.compile

    def compile(function, **options):
        backend = "aot_eager" if function.__module__ == flex.__name__ else "inductor"
        return real_compile(function, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


def gradient(policy, groups):
    accumulate_gradient(policy, Objective(clip_low=1, clip_high=9), reference.scored(groups), 1)
    return reference.gradient(policy)


@pytest.mark.parametrize(
    "config",
    [{}, {"gradient_checkpointing": True}, {"gradient_checkpointing": True, "quantize": "nf4"}],
    ids=["whole", "checkpointed", "nf4, checkpointed"],
)
def test_logprobs_and_gradients_are_eager_codes(config):
    eager = reference.policy(temperature=0.7, **config)
    compiled = reference.policy(temperature=0.7, path=Path(compiled=True, flex=True), **config)

    groups = reference.sample(compiled, reference.rows(PROMPTS, limit=12), pause_on=range(5), insert=[9, 10, 11])
    sampled = torch.cat([torch.tensor(row.logprobs)[row.sampled] for rows in groups for row in rows])
    expected = torch.cat(reference.trainer_logprobs(eager, groups))
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.cat(reference.trainer_logprobs(compiled, groups)), expected, atol=1e-4, rtol=0)

    expected_gradient = gradient(eager, groups)
    assert (gradient(compiled, groups) - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
