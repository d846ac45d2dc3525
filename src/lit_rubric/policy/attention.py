"""Attention over packed trees: a token sees its tree's trunk, and what precedes it on its own branch."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .decoder import Attend

_LONG_TRUNK = 2
"""A branch copies its trunk's keys. Past this many times its own, it copies them again for the backward pass."""


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One sequence, [tokens, heads, head_dim], whose last tokens are the queries. Query heads may share a key head."""
    mask = causal_lower_right(len(q), len(k))
    queries_per_key = q.shape[1] // k.shape[1]
    if q.is_cuda and queries_per_key > 1:  # the CUDA kernel that takes a mask cannot share them
        k, v = (x.repeat_interleave(queries_per_key, 1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head_dim]
    # Not cuDNN's kernel, which builds and keeps a graph for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        attended = scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])
    return attended.squeeze(0).transpose(0, 1)


def branch_by_branch(sizes: Sequence[Sequence[int]]) -> Attend:
    """On any device. `sizes` is a `Pack`'s."""
    lengths = list(chain.from_iterable(sizes))

    def attend(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype = torch.float32 if q.is_cpu else q.dtype  # the CPU kernel's backward pass is far slower in bfloat16
        qs, ks, vs = (x.to(dtype).split(lengths) for x in (q, k, v))  # a part for each trunk and each branch
        spans = zip(qs, ks, vs, strict=True)
        attended = []
        for trunk_length, *branch_lengths in sizes:
            trunk_q, trunk_k, trunk_v = next(spans)
            attended.append(causal(trunk_q, trunk_k, trunk_v) if trunk_length else trunk_q)
            for _ in branch_lengths:
                own_q, own_k, own_v = next(spans)
                branch = own_q, trunk_k, own_k, trunk_v, own_v
                if torch.is_grad_enabled() and len(trunk_k) > _LONG_TRUNK * len(own_k):
                    attended.append(checkpoint(_attend_to_branch, *branch, use_reentrant=False))
                else:
                    attended.append(_attend_to_branch(*branch))
        return torch.cat(attended).to(q.dtype)

    return attend


def _attend_to_branch(q: Tensor, trunk_k: Tensor, own_k: Tensor, trunk_v: Tensor, own_v: Tensor) -> Tensor:
    return causal(q, torch.cat((trunk_k, own_k)), torch.cat((trunk_v, own_v)))
