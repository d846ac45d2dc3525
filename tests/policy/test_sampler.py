"""The sampler and the packed update against transformers' plain forward pass."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import reference
import tiny
from lit_rubric.policy.head import Head
from lit_rubric.policy.projection import LoRA

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}


def tokens_of(groups):
    return [row.tokens for group in groups for row in group]


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
@pytest.mark.parametrize("temperature", [0.7, 1.3])
def test_sampler_trainer_and_transformers_agree_after_an_update_too(family, temperature):
    policy = reference.policy(tiny.model_dir(family), temperature)
    before = reference.sample(policy, reference.rows())
    assert len(set(map(len, tokens_of(before)))) > 2, "the lengths should be ragged"
    reference.assert_agreement(policy, before, 1e-4)

    reference.perturb(policy, seed=1)
    after = reference.sample(policy, reference.rows())
    assert tokens_of(after) != tokens_of(before)
    reference.assert_agreement(policy, after, 1e-4)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("mistral", {"sliding_window": None}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 24, "num_attention_heads": 6, "attention_dropout": 0.5}),
        ("qwen3", {"rope_parameters": YARN}),
    ],
)
def test_other_shapes_agree(family, shape):
    policy = reference.policy(tiny.model_dir.__wrapped__(family, **shape))
    policy.model.train()  # our passes must not turn dropout on
    groups = reference.sample(policy, reference.rows())
    trained = reference.trainer_logprobs(policy, groups)
    torch.testing.assert_close(trained[0], torch.tensor(groups[0][0].logprobs), atol=1e-4, rtol=0)
    policy.model.eval()
    reference.assert_agreement(policy, groups, 1e-4)


@pytest.mark.parametrize(
    ("config", "tolerance"),
    [({"dtype": "bfloat16"}, 0.06), ({"quantize": "nf4"}, 1e-4), ({"dtype": "bfloat16", "quantize": "nf4"}, 0.06)],
)
def test_low_precision_agrees(config, tolerance):
    policy = reference.policy(**config)
    reference.assert_agreement(policy, reference.sample(policy, reference.rows()), tolerance)


def test_a_sequence_continues_after_tokens_that_it_did_not_write():
    policy = reference.policy()
    groups = reference.sample(policy, reference.rows(limit=30), pause_on=range(8), insert=[9, 10, 11, 12])
    continued = [row for group in groups for row in group if not all(row.sampled)]
    assert len(continued) > 5
    for row in continued:
        assert [token for token, own in zip(row.tokens, row.sampled, strict=True) if not own] == [9, 10, 11, 12]
        assert row.sampled[-1]
    reference.assert_agreement(policy, groups, 1e-4)


@pytest.mark.parametrize("budget", [1, 40, 1000], ids=["alone", "split", "packed"])
def test_logprobs_do_not_depend_on_the_packing(budget):
    policy = reference.policy(micro_batch_tokens=budget)
    reference.assert_agreement(policy, reference.sample(policy, reference.rows()), 1e-4)


def test_a_prompt_is_computed_once_and_finished_rows_are_dropped():
    policy, seen = reference.policy(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(len(ids[0])))
    groups = reference.sample(policy, reference.rows())
    least = sum(len(prompt) - 1 for prompt in reference.PROMPTS) + sum(map(len, tokens_of(groups)))
    assert sum(seen) == least
    reference.trainer_logprobs(policy, groups)
    assert sum(seen) == 2 * least


def test_entropy_is_the_full_softmaxs_over_own_tokens():
    policy = reference.policy(temperature=0.7)
    for row in reference.sample(policy, reference.rows(limit=30), pause_on=range(8), insert=[9, 10])[0]:
        logprobs = reference.distributions(policy, row.prompt, row.tokens).detach()[torch.tensor(row.sampled)]
        assert row.entropy == pytest.approx(-(logprobs.exp() * logprobs).sum().item(), rel=1e-4)


def test_the_generation_config_does_not_narrow_the_samples():
    """The tiny model's asks for top_k=1."""
    policy = reference.policy()
    drawn = [row.tokens[0] for row in reference.sample(policy, reference.rows(reference.PROMPTS[:1], 2000, 1))[0]]
    expected = reference.distributions(policy, reference.PROMPTS[0], [0])[0].detach().double().softmax(0).numpy()
    assert chisquare(np.bincount(drawn, minlength=len(expected)), 2000 * expected).pvalue > 0.01


@pytest.mark.parametrize("vocabulary", [384, 97])
def test_drawing_inverts_the_distribution_exactly(vocabulary):
    logits = 3 * torch.randn(vocabulary, 1, generator=torch.Generator().manual_seed(0))
    logits[[0, 130 % vocabulary, -1]] = -1e4
    uniforms = torch.cat(
        [torch.linspace(0, 1, 5001, dtype=torch.float64)[:-1], torch.tensor([1 - 1e-12], dtype=torch.float64)]
    )
    tokens, _, _ = Head(logits, 1.0, compile=False).draw(torch.ones(len(uniforms), 1), uniforms)
    probs = logits[:, 0].softmax(0)
    assert (probs[tokens] > 0).all()
    torch.testing.assert_close(torch.bincount(tokens, minlength=vocabulary) / 5000, probs, atol=5e-4, rtol=0)


def test_an_update_too_small_for_bfloat16_weights_still_moves_the_samplers_output():
    projection = reference.policy(dtype="bfloat16").decoder.layers[0].down
    generator = torch.Generator().manual_seed(0)
    x, down = (torch.randn(rows, 128, generator=generator).bfloat16() for rows in (2000, 4))
    up = (1e-5 * torch.randn(64, 4, generator=generator)).bfloat16()
    wanted = x.float() @ (up.float() @ down.float()).T

    def kept(shift):
        return ((shift.float() * wanted).sum() / wanted.square().sum()).item()

    merged = (projection.weight.float() + up.float() @ down.float()).bfloat16()
    assert kept(x.float() @ (merged.float() - projection.weight.float()).T) < 0.5
    assert kept(projection(x, LoRA(down, up)) - projection(x, LoRA(down, 0 * up))) == pytest.approx(1, abs=0.1)
