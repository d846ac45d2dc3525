"""Each compilation stalls a run for seconds, and a function's ninth raises an error."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

import absent_gpu
import reference
import tiny
import weightless
from cards import RTX_3090, T4
from lit_rubric.policy.path import Path
from weightless import answered, one_pack, sample, update


def compilations(graphs):
    return Counter(graph.function for graph in graphs if not graph.is_backward)


@pytest.mark.parametrize("card", [T4, RTX_3090], ids=str)
def test_a_run_compiles_in_its_first_step_and_then_only_for_single_tokens(card):
    """Through Inductor's CUDA backend, since its code may hold only for some lengths."""
    with absent_gpu.compiling_for(card) as graphs:
        policy = weightless.policy("0.6B", card, absent_gpu.META, layers=2, micro_batch_tokens=16384)
        policy.take(weightless.fast_path(policy, card, graphs=False))
        sample(policy, prompt_lengths=[70, 9], group_size=2)  # the self-test comes first, and it is small
        update(policy, answered(70, 2, 80))
        first_step = compilations(graphs)
        assert max(first_step.values()) <= 3  # for prefill, decode and the update

        for prompt_lengths, group_size in [([2048] * 16, 8), ([3], 1), ([1, 300, 64, 65], 3), ([200] * 100, 1)]:
            sample(policy, prompt_lengths, group_size)
        update(policy, answered(2, 2, 3))
        update(policy, answered(2048, 8, 1024), answered(256, 8, 999), answered(1, 5, 205))
        update(policy, answered(1, 16, 1024))
        with torch.no_grad():  # as in evaluation
            policy.logprobs(one_pack(policy, answered(33, 4, 57)))
        policy.plan = replace(policy.plan, micro_batch_tokens=700, recompute=True)  # as after running out of memory
        update(policy, answered(300, 8, 150))
        assert compilations(graphs) == first_step

        sample(policy, prompt_lengths=[2], group_size=1)  # Dynamo never takes a length of 1 for a variable
        policy.plan = replace(policy.plan, micro_batch_tokens=1)
        update(policy, answered(1, 2, 1))
        assert max(compilations(graphs).values()) <= 5  # one more without a gradient, and one with


def test_more_policies_than_dynamos_limit_live_in_one_process(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    for number in range(1, torch._dynamo.config.recompile_limit + 2):
        # No two can share a layer's code, the attention's or the head's.
        name = tiny.model_dir(num_hidden_layers=1, num_attention_heads=2 * number)
        policy = reference.policy(name, temperature=1 / number, path=Path(compiled=True, flex=True))
        with torch.no_grad():
            reference.trainer_logprobs(policy, [answered(5, 2, 3)])
