"""The kernels that Inductor writes for a step build for every card, and fit its shared memory."""

import pytest

import absent_gpu
import weightless
from cards import CARDS, RTX_3090, T4
from lit_rubric.policy import flex

WITH_BFLOAT16 = [card for card in CARDS if card != T4]


def fast_policy(size, card):
    policy = weightless.policy(size, card, absent_gpu.META, micro_batch_tokens=8192)
    policy.take(weightless.fast_path(policy, card, graphs=False))
    return policy


def assert_kernels_fit(graphs, card):
    assert all(graph.kernels for graph in graphs)
    assert any(graph.is_backward for graph in graphs)
    binaries = [kernel.build(card) for graph in graphs for kernel in graph.kernels]
    assert [binary for binary in binaries if binary.shared_memory > card.shared_memory] == []


@pytest.mark.parametrize(
    ("size", "written_for", "built_for"),
    [("0.6B", T4, [T4]), ("4B", RTX_3090, WITH_BFLOAT16)],
    ids=["float16", "bfloat16"],
)
def test_the_layers_and_the_head_fit(size, written_for, built_for):
    """Their kernels only map and reduce, and use no template that goes by the card, so they are written once."""
    with absent_gpu.compiling_for(written_for) as graphs:
        policy = fast_policy(size, written_for)
        weightless.sample(policy, prompt_lengths=[256] * 16, group_size=8)
        weightless.update(policy, weightless.answered(256, 8, 512))
    for card in built_for:
        assert_kernels_fit([graph for graph in graphs if graph.module != flex.__name__], card)


@pytest.mark.parametrize("size", weightless.QWEN3)
@pytest.mark.parametrize("card", WITH_BFLOAT16, ids=str)
def test_flex_attention_fits_with_the_tiles_that_torch_chooses_for_the_card(card, size):
    with absent_gpu.compiling_for(card, only=flex) as graphs:
        weightless.update(fast_policy(size, card), weightless.answered(256, 8, 512))
    assert_kernels_fit(graphs, card)
