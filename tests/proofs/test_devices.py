"""No tensor is on the wrong device, and the step that a CUDA graph captures never turns to the host."""

import pytest
import torch
from lightning.pytorch import LightningModule

import fake_gpu
import weightless
from cards import CUDA, RTX_3090, T4
from lit_rubric.policy.adapter import trainable
from lit_rubric.policy.path import PLAIN


@pytest.fixture(params=[T4, RTX_3090], ids=str)
def card(request):
    return request.param


@pytest.fixture
def gpu(card):
    with fake_gpu.running(card) as gpu:
        yield gpu


@pytest.fixture
def policy(card, gpu):
    return weightless.policy("0.6B", card, CUDA)


def test_the_plain_engine_samples_on_the_gpu_alone(policy):
    weightless.sample(policy, prompt_lengths=[150, 1, 70], group_size=3)


def test_the_kernel_engine_samples_on_the_gpu_alone_and_its_captured_step_leaves_the_host_out(policy, card, gpu):
    policy.take(weightless.fast_path(policy, card, compiled=False))
    weightless.sample(policy, prompt_lengths=[150, 1, 70], group_size=3)
    assert gpu.captures and gpu.launches


@pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
def test_the_updates_forward_pass_is_on_the_gpu_alone(policy, card, fast):
    policy.take(weightless.fast_path(policy, card, compiled=False) if fast else PLAIN)
    weightless.update(policy, weightless.answered(150, 3, 20), weightless.answered(1, 2, 90))


def test_moving_the_module_leaves_the_adapter_beside_the_base(policy):
    module = LightningModule()
    module.adapter = trainable(policy.model)
    module.cpu()  # as Lightning does after a fit
    module.to("cpu", torch.float16)
    assert {weight.device for weight in policy.model.parameters()} == {policy.device}
    assert {(weight.device.type, weight.dtype) for weight in module.parameters()} == {("cuda", torch.float32)}
