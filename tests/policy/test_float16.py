"""float16, which a GPU without bfloat16 computes in, with its loss scaling."""

import pytest
import torch
from lightning.pytorch import Callback

import reference
import tiny
from lit_rubric import Objective, PolicyConfig, RunStopped
from lit_rubric.grpo.update import accumulate_gradient
from lit_rubric.policy import scaling
from lit_rubric.policy.head import Head
from lit_rubric.policy.loading import compute_dtype
from lit_rubric.policy.path import fastest

FLOAT16 = {"dtype": "float16"}


def test_it_is_the_default_before_ampere_and_is_compiled():
    config = PolicyConfig("")
    assert [compute_dtype(config, card) for card in ((7, 5), (8, 0))] == [torch.float16, torch.bfloat16]
    assert fastest(config, torch.float16, (7, 5)).graphs


def test_a_tiny_qwen3_learns(tmp_path):
    model = tiny.fit(tmp_path, steps=30, model=tiny.module(FLOAT16, group_size=8))
    scores = tiny.curve(model, "eval/train_judge")
    assert scores[30] > scores[0] + 0.25
    assert max(tiny.curve(model, "train/mismatch").values()) < 0.005


def gradient_error(scale, max_new_tokens):
    """Against float32's. The loss is divided by `max_new_tokens`, so a large one stands for a large batch."""
    exact, policy = reference.policy(), reference.policy(**FLOAT16)
    policy.loss_scale.value = scale
    scored = reference.scored(reference.sample(exact, reference.rows()))
    for made in (exact, policy):
        accumulate_gradient(made, Objective(average="constant"), scored, max_new_tokens)
    expected = reference.gradient(exact)
    return ((reference.gradient(policy) - expected).norm() / expected.norm()).item(), policy.loss_scale.value


def test_scaling_keeps_a_large_batchs_small_gradients():
    assert gradient_error(2.0**16, 100_000)[0] < 0.005
    assert gradient_error(1.0, 100_000)[0] > 0.05


def test_a_batch_that_overflows_is_computed_again_at_a_lower_scale():
    error, scale = gradient_error(2.0**30, 20)
    assert error < 0.005
    assert 2**8 < scale < 2**24


def test_the_scale_grows_again_and_a_resumed_run_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "_GROWTH_INTERVAL", 2)
    scales = []
    for steps in (3, 7):
        whole = tiny.fit(tmp_path, steps=steps, model=tiny.module(FLOAT16))
        scales.append((whole.policy.loss_scale.state_dict(), whole.run.folder.checkpoint))
    resumed = tiny.fit(tmp_path, steps=7, model=tiny.module(FLOAT16), ckpt_path=scales[0][1])
    assert resumed.policy.loss_scale.state_dict() == scales[1][0] != scales[0][0]
    assert tiny.same_weights(resumed, whole)


def test_the_heads_gradient_counts_a_large_vocabularys_tiny_probabilities():
    weight = torch.cat((torch.tensor([[18.0, 0.0]]), torch.tensor([[0.0, 1.0]]).repeat(150_000, 1)))
    hidden = torch.tensor([[1.0, 0.0]], dtype=torch.float16, requires_grad=True)
    Head(weight.half(), 1.0, compile=False).logprobs(hidden, torch.tensor([0])).sum().backward()
    assert hidden.grad[0, 1].item() == pytest.approx(-150_000 * torch.e**-18, rel=0.02)


def test_activations_that_overflow_stop_the_run_before_any_grading(tmp_path):
    class Swell(Callback):
        def on_fit_start(self, trainer, module):
            module.policy.decoder.layers[0].gate_up.weight.mul_(1000)

    model = tiny.module(FLOAT16)
    with pytest.raises(RunStopped, match=r"overflow float16\. Set model\.policy\.dtype"):
        tiny.fit(tmp_path, [Swell()], model=model)
    assert model.judge.calls == 0


def test_an_overflow_that_no_scale_cures_shows_in_the_gradient_and_leaves_the_scale():
    policy = reference.policy(**FLOAT16)
    scored, scale = reference.scored(reference.sample(policy, reference.rows())), policy.loss_scale.state_dict()
    policy.decoder.layers[0].gate_up.weight.mul_(1000)
    accumulate_gradient(policy, Objective(), scored, 20)
    assert not reference.gradient(policy).isfinite().all()
    assert policy.loss_scale.state_dict() == scale


class Overflow(Callback):
    """In the backward pass of these steps, at every loss scale."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_start(self, trainer, module):
        weight = next(module.parameters())
        weight.register_hook(lambda grad: grad + torch.inf if module.run.step in self.steps else grad)


def test_such_a_batch_is_skipped(tmp_path):
    model = tiny.fit(tmp_path, [Overflow({1, 2, 4})], steps=6, model=tiny.module(FLOAT16))
    assert list(tiny.curve(model, "train/skipped").values()) == [0, 1, 1, 0, 1, 0]
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert model.policy.loss_scale.value > 1


def test_three_such_batches_in_a_row_stop_the_run_with_the_weights_from_before_them(tmp_path):
    model = tiny.module(FLOAT16)
    with pytest.raises(RunStopped, match=r"3 batches in a row\. Set model\.policy\.dtype"):
        tiny.fit(tmp_path, [Overflow({1, 2, 3})], steps=6, model=model)
    assert tiny.same_weights(model, tiny.fit(tmp_path, steps=1, model=tiny.module(FLOAT16)))
