"""The fast path's own kernels, in Triton's interpreter, and FlexAttention's mask."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

import reference
import tiny
from lit_rubric.policy import attention, cached_attention, flex
from lit_rubric.policy.cache import PAGE, Cache, Context, Span
from lit_rubric.policy.memory import Workload
from lit_rubric.policy.path import Path
from lit_rubric.policy.projection import LoRA, Projection

interpreter = pytest.importorskip("triton.runtime.interpreter")
from lit_rubric.policy.kernels import tiles  # noqa: E402
from lit_rubric.policy.kernels.engine import KernelEngine  # noqa: E402

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")
CPU = torch.device("cpu")


def one_layer(**shape):
    return reference.policy(tiny.model_dir(num_hidden_layers=1, **shape), path=Path(kernels=True))


@interpreted
def test_sampling_with_padded_batches_bursts_and_observations(monkeypatch):
    monkeypatch.setattr(KernelEngine, "burst", 3)
    policy = one_layer(head_dim=24, num_attention_heads=3, num_key_value_heads=1, attention_bias=True)
    for seed in (0, 1):  # the second adapter must reach the stacked weights too
        reference.perturb(policy, seed)
        groups = reference.sample(policy, reference.rows([(1,), (1, 6, 3)], 2, 8), pause_on=range(12), insert=[9, 10])
        assert any(not all(row.sampled) for group in groups for row in group)
        reference.assert_agreement(policy, groups, 1e-4)


def filled(lengths, counts, head_dim):
    """A cache with scattered pages, and NaN wherever nothing is stored. `lengths` is [(prompt, [each row's own])]."""
    cache = Cache(1, 1, head_dim, torch.float32, CPU)
    cache.allocate(40)
    np.random.default_rng(0).shuffle(cache._free)
    cache.stored.fill_(torch.nan)

    def span(length, room):
        made = Span(length=length)
        cache.grow(made, length + room)
        cache.stored[:, :, made.slots(0, length)] = torch.randn(1, 2, length, 1, head_dim)
        return made

    prompts = [span(prompt, 0) for prompt, _ in lengths]
    contexts = [Context(p, span(own, counts)) for p, (_, rows) in zip(prompts, lengths, strict=True) for own in rows]
    slots = np.concatenate([own.slots(own.length, own.length + counts) for _, own in contexts])
    return cache, contexts, torch.from_numpy(slots)


@interpreted
@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize(("heads", "head_dim", "new"), [(4, 128, 1), (7, 24, 1), (2, 16, 40)])
def test_attention_over_long_prompts_and_scattered_pages(heads, head_dim, new, capability, monkeypatch):
    monkeypatch.setattr(tiles, "capability_of", lambda _: capability)
    torch.manual_seed(0)
    cache, contexts, slots = filled([(0, [PAGE - 1]), (200, [0, PAGE, 70])], new, head_dim)
    q, k, v = (torch.randn(len(slots), n, head_dim) for n in (heads, 1, 1))
    tiler = tiles.Tiler(cache, heads, Workload(600, 200, 2, 3), per_prompt=2 * new, per_row=new)
    found = tiler.attend(slots, *map(torch.from_numpy, tiler.tables(contexts, [new] * 4)))(0, q, k, v)
    torch.testing.assert_close(cache.stored[0, :, slots], torch.stack((k, v)))
    torch.testing.assert_close(found, cached_attention.for_prefill(cache, contexts, [new] * 4, slots)(0, q, k, v))


@interpreted
def test_a_decoding_step_reads_a_groups_prompt_once(monkeypatch):
    cache, contexts, slots = filled([(300, [5] * 16)], 1, 16)
    reads, load = Counter(), interpreter.InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        reads.update(pointers.data[mask.data].tolist())
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", counted)
    tiler = tiles.Tiler(cache, 4, Workload(600, 200, 1, 16), per_prompt=16, per_row=1)
    q, k, v = (torch.randn(16, n, 16) for n in (4, 1, 1))
    tiler.attend(slots, *map(torch.from_numpy, tiler.tables(contexts, [1] * 16)))(0, q, k, v)
    of_the_prompt = [half[slot].data_ptr() for half in cache.stored[0] for slot in contexts[0].prompt.slots(0, 300)]
    assert [reads[address] for address in of_the_prompt] == [1] * 600


@interpreted
def test_a_decoding_layer_takes_eight_products(monkeypatch):
    from lit_rubric.policy.kernels import lora

    products = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments, options=None):
            products[operation.overloadpacket.__name__] += 1
            if operation is torch.ops.lit_rubric.stacked_projection.default:
                with self:  # to see inside it
                    return lora.stacked_projection._init_fn(*arguments)
            return operation(*arguments, **options or {})

    policy, run = one_layer(), lora._add_shift.run
    monkeypatch.setattr(
        lora._add_shift, "run", lambda *given, **options: products.update(["shift"]) or run(*given, **options)
    )
    rows = reference.rows([(1,)], 2, 1)
    with Counting():
        reference.sample(policy, rows)
    in_torch = sum(count for name, count in products.items() if name.endswith(("mm", "mm_", "linear_pointwise")))
    assert (in_torch - 1, products["shift"]) == (4, 4)  # less the head's


@interpreted
@pytest.mark.parametrize("rank", [4, 48])
def test_two_products_keep_a_shift_that_is_below_the_outputs_resolution(rank):
    torch.manual_seed(0)
    projection = Projection([torch.nn.Linear(128, 80, bias=False).half().requires_grad_(False)], rank)
    x, down, up = torch.randn(100, 128).half(), torch.randn(rank, 128).half(), (1e-6 * torch.randn(80, rank)).half()
    projection.room_for(LoRA(down, up)).down.copy_(down)
    stacked = projection.for_decoding(kernels=True)
    wanted = x.float() @ (up.float() @ down.float()).T
    shift = (stacked(x, LoRA(down, up)) - stacked(x, LoRA(down, 0 * up))).float()
    assert ((shift * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.1)


SIZES = [[300, 130, 1, 270], [0, 9], [5, 20, 20], [13]]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_sees_the_tree():
    q, k, v = (torch.randn(768, heads, 16, generator=torch.Generator().manual_seed(heads)) for heads in (4, 2, 2))
    expected = attention.branch_by_branch(SIZES)(0, q, k, v.flip(0))
    torch.testing.assert_close(flex.TreeAttention(compile=False)(SIZES, CPU)(0, q, k, v.flip(0)), expected)


def test_the_masks_blocks_are_those_that_torch_finds_from_every_pair():
    """Uncompiled, FlexAttention ignores them."""
    one_hot = torch.eye(768)[:, None]
    sees = attention.branch_by_branch(SIZES)(0, 0 * one_hot, one_hot, one_hot)[:, 0] > 0
    expected = create_block_mask(lambda batch, head, q, k: sees[q, k], None, None, 768, 768, CPU)
    assert expected.full_kv_num_blocks.any()
    blocks = flex.tree_mask(SIZES, CPU).blocks
    assert len(blocks) == 8
    for name, found in blocks.items():
        assert torch.equal(found, getattr(expected, name)[0, 0]), name
