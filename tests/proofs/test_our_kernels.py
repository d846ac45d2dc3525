"""Every Triton kernel that the sampler launches builds for every card, fits its shared memory and hardly spills."""

from dataclasses import replace

import pytest

import cards
import fake_gpu
import weightless

MOST_SPILLED = 128
"""Bytes a thread. A tile that is too large for the registers spills several times as many."""


def built_by_sampling(size, card, group_size):
    with fake_gpu.running(card) as gpu:
        policy = weightless.policy(size, card, cards.CUDA, work=replace(weightless.WORK, group_size=group_size))
        policy.take(weightless.fast_path(policy, card, compiled=False))
        weightless.sample(policy, prompt_lengths=[300, 2048], group_size=group_size)
    with cards.installed(card):
        return {launch.build() for launch in gpu.launches}


# A decoding tile holds a group's queries, so these give it 16, 32 and 64 of them.
@pytest.mark.parametrize(("size", "group_size"), [("0.6B", 8), ("4B", 8), ("4B", 16)])
@pytest.mark.parametrize("card", cards.CARDS, ids=str)
def test_prefill_and_decode_kernels_fit(card, size, group_size):
    binaries = built_by_sampling(size, card, group_size)
    assert binaries
    assert [binary for binary in binaries if binary.shared_memory > card.shared_memory] == []
    assert [binary for binary in binaries if binary.spilled > MOST_SPILLED] == []
