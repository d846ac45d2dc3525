"""Policies of Qwen3's real widths whose tensors hold no data, and batches to put through them."""

import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from transformers import Qwen3Config

import reference
from lit_rubric import Objective, PolicyConfig
from lit_rubric.grpo.update import accumulate_gradient
from lit_rubric.policy import model
from lit_rubric.policy.loading import compute_dtype
from lit_rubric.policy.memory import Workload
from lit_rubric.policy.path import fastest
from lit_rubric.policy.protocols import Completion, PromptGroup
from lit_rubric.policy.skeleton import skeleton

QWEN3 = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16},
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32},
}
WORK = Workload(prompt_tokens=2048, new_tokens=1024, prompts=16, group_size=8)


def policy(size, card, device, layers=1, work=WORK, **settings):
    """In the dtype that the card gets, and still on the plain path."""
    with tempfile.TemporaryDirectory() as folder, _disable_current_modes():
        shape = Qwen3Config(num_hidden_layers=layers, num_key_value_heads=8, head_dim=128, **QWEN3[size])
        shape.save_pretrained(folder)
        config = PolicyConfig(folder, **settings)
        adapted = skeleton(config)
    dtype = compute_dtype(config, card.capability)
    for module in adapted.modules():
        for name, weight in module.named_parameters(recurse=False):
            trained = weight.requires_grad
            empty = torch.empty(weight.shape, dtype=weight.dtype if trained else dtype, device=device)
            module._parameters[name] = empty.requires_grad_(trained)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(buffer.shape, dtype=buffer.dtype, device=device)
    with mock.patch.multiple(model, load_base=mock.Mock(), with_lora=mock.Mock(return_value=adapted)):
        return model.Policy(config, work, temperature=1.0, device=device, seed=0)


def fast_path(policy, card, **but):
    return replace(fastest(policy.config, policy.decoder.dtype, card.capability), **but)


def sample(policy, prompt_lengths, group_size, observation=5):
    """Prefills prompts and an observation behind each, and decodes before and after it."""
    groups = reference.rows([(1,) * length for length in prompt_lengths], group_size, limit=observation + 2)
    # Every token that is read from such a device is 0. A burst of one step saves time, and is the same code.
    with mock.patch.object(policy.engine, "burst", 1):
        reference.sample(policy, groups, pause_on=[0], insert=[1] * observation)


def answered(prompt_tokens, rows, answer_tokens):
    """A group as the sampler leaves it."""
    answer = [1] * answer_tokens, [0.0] * answer_tokens, [True] * answer_tokens
    return [Completion((1,) * prompt_tokens, np.zeros(answer_tokens), *answer) for _ in range(rows)]


def one_pack(policy, rows):
    (pack,) = policy.micro_batches([PromptGroup(rows[0].prompt, rows)])
    return pack


def update(policy, *groups):
    """With a KL penalty, so that the passes without a gradient run too."""
    backward = torch.autograd.backward  # as it is now, since the fake GPU replaces it
    with mock.patch.object(policy.loss_scale, "enabled", False):  # it would read the gradient's norm
        accumulate_gradient(policy, Objective(kl=0.1), reference.scored(groups), policy.work.new_tokens, backward)
