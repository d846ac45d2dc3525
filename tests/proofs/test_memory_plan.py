"""The tensors of a step stay within what `memory.Sizes` plans for them."""

from typing import NamedTuple

import pytest
import torch

import absent_gpu
import fake_gpu
import weightless
from cards import CUDA, RTX_3090
from lit_rubric.policy.memory import Workload


class Bytes(NamedTuple):
    kept: int
    peak: int
    planned: int


def forward_pass(group, layers, **settings):
    with fake_gpu.running(RTX_3090) as gpu:
        policy = weightless.policy("0.6B", RTX_3090, CUDA, layers, micro_batch_tokens=16384, **settings)
        pack = weightless.one_pack(policy, group)
        fused_adapter = sum(weight.nbytes for lora in policy.decoder.fused_adapter() for weight in lora)
        before = gpu.peak = gpu.allocated + fused_adapter  # which the plan's reserve holds
        logprobs = policy.logprobs(pack)
        assert logprobs.requires_grad
        planned = policy.sizes.updating(len(pack.tokens), policy.plan.recompute)
        return Bytes(gpu.allocated - before, gpu.peak - before, planned)


@pytest.mark.parametrize(
    ("prompt", "rows", "answer", "checkpointing"),
    [(256, 8, 512, False), (1024, 16, 512, False), (2048, 8, 30, False), (256, 8, 512, True)],
)
def test_eager_code_keeps_no_more_for_its_backward_pass_than_planned(prompt, rows, answer, checkpointing):
    group = weightless.answered(prompt, rows, answer)
    one, two = (forward_pass(group, layers, gradient_checkpointing=checkpointing) for layers in (1, 2))
    # By the layer, since in so shallow a model the room for the logits would hide any excess.
    assert 0 < two.kept - one.kept <= two.planned - one.planned
    assert two.peak <= two.planned


def test_compiled_code_keeps_no_more_for_its_backward_pass_than_planned():
    kept = {}

    def note(tensor):
        if len(pack.tokens) in tensor.shape:  # and so not a weight
            kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with absent_gpu.compiling_for(RTX_3090):
        policy = weightless.policy("0.6B", RTX_3090, absent_gpu.META, layers=28, micro_batch_tokens=8192)
        policy.take(weightless.fast_path(policy, RTX_3090, graphs=False))
        pack = weightless.one_pack(policy, weightless.answered(256, 8, 512))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy.logprobs(pack)
    planned = policy.sizes.updating(len(pack.tokens), recompute=False) - policy.sizes.updating(0, recompute=False)
    assert 0 < sum(kept.values()) <= planned


@pytest.mark.parametrize("kernels", [False, True], ids=["plain", "kernels"])
@pytest.mark.parametrize("work", [Workload(256, 128, 32, 8), Workload(4096, 128, 1, 2)], ids=["decode", "prefill"])
def test_sampling_takes_no_more_than_planned(work, kernels):
    with fake_gpu.running(RTX_3090) as gpu:
        policy = weightless.policy("0.6B", RTX_3090, CUDA, work=work)
        if kernels:
            policy.take(weightless.fast_path(policy, RTX_3090, compiled=False))
        before = gpu.peak = gpu.allocated
        weightless.sample(policy, [work.prompt_tokens] * work.prompts, work.group_size)
    planned = policy.sizes.sampling(policy.engine.cache.pages, policy.plan.rows, policy.plan.prefill_tokens)
    assert 0 < gpu.peak - before <= planned
