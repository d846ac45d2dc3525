"""Attention over packed trees: a token sees its tree's trunk, and what precedes it on its own branch."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from .decoder import Attend


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """[batch, heads, tokens, head_dim], where several query heads may share a key head."""
    if q.is_cuda and q.shape[1] > k.shape[1]:  # the CUDA kernel that takes a mask cannot share them
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # Not cuDNN's kernel, which builds and keeps a graph for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One sequence, [tokens, heads, head_dim], whose last tokens are the queries."""
    attended = sdpa(_heads_first(q), _heads_first(k), _heads_first(v), causal_lower_right(len(q), len(k)))
    return attended[0].transpose(0, 1)


def branch_by_branch(sizes: Sequence[Sequence[int]]) -> Attend:
    """On any device."""
    lengths = list(chain.from_iterable(sizes))

    def attend(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype = torch.float32 if q.is_cpu else q.dtype  # the CPU kernel's backward pass is far slower in bfloat16
        spans = zip(*(x.to(dtype).split(lengths) for x in (q, k, v)), strict=True)
        attended = []
        for tree in sizes:
            trunk_q, trunk_k, trunk_v = next(spans)
            attended.append(causal(trunk_q, trunk_k, trunk_v) if tree[0] else trunk_q)
            for _ in tree[1:]:
                own_q, own_k, own_v = next(spans)
                attended.append(causal(own_q, torch.cat((trunk_k, own_k)), torch.cat((trunk_v, own_v))))
        return torch.cat(attended).to(q.dtype)

    return attend


def all_at_once(sizes: Sequence[Sequence[int]], capacity: int, device: torch.device) -> Attend:
    """One FlexAttention kernel, for a GPU. Every pack is padded to `capacity`, so that it compiles once."""
    lengths = torch.tensor(list(chain.from_iterable(sizes)))
    length = int(lengths.sum())
    tree = torch.tensor([number for number, spans in enumerate(sizes) for _ in spans]).repeat_interleave(lengths)
    branch = torch.tensor([number for spans in sizes for number in range(len(spans))]).repeat_interleave(lengths)
    tree = torch.cat((tree, -1 - torch.arange(capacity - length))).int().to(device)  # each pad is a tree of its own
    branch = pad(branch, (0, capacity - length)).int().to(device)

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (tree[k] == tree[q]) & ((branch[k] == 0) | (branch[k] == branch[q]))

    mask = create_block_mask(sees, None, None, capacity, capacity, device)

    def attend(_: int, *qkv: Tensor) -> Tensor:
        q, k, v = (_heads_first(pad(x, (0, 0, 0, 0, 0, capacity - length))) for x in qkv)
        attended: Tensor = _flex()(q, k, v, block_mask=mask, enable_gqa=True)
        return attended[0].transpose(0, 1)[:length].contiguous()

    return attend


@functools.cache
def _flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
