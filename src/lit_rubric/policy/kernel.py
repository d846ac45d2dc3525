"""Decode attention in Triton: each row stores its new key and value, and attends to its prompt and its own past."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def step_attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor) -> Tensor:
    """q, k, v: [rows, heads, head_dim]. keys, values: [slots, key heads, head_dim]. places: a table of `Place`."""
    q, k, v, places = (x.contiguous() for x in (q, k, v, places))
    rows, key_heads, dim = k.shape
    queries = q.shape[1] // key_heads
    tile_queries, tile_dim = (max(16, triton.next_power_of_2(n)) for n in (queries, dim))  # tl.dot's least size
    out = torch.empty_like(q)
    _step_attention[rows, key_heads](
        q, k, v, keys, values, places, out, dim**-0.5, key_heads, queries, dim, tile_queries, tile_dim, 64,
        num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _step_attention(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    places_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    DIM: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    place = places_ptr + row * 5
    start, shared, member = tl.load(place), tl.load(place + 1), tl.load(place + 2)
    stride, own = tl.load(place + 3), tl.load(place + 4)
    dims, queries = tl.arange(0, TILE_DIM), tl.arange(0, TILE_QUERIES)
    in_dim = dims < DIM

    q_at = ((row * KEY_HEADS + head) * QUERIES + queries[:, None]) * DIM + dims[None, :]
    is_query = (queries[:, None] < QUERIES) & in_dim[None, :]
    q = tl.load(q_ptr + q_at, mask=is_query, other=0.0)
    new_k = tl.load(k_ptr + (row * KEY_HEADS + head) * DIM + dims, mask=in_dim, other=0.0)
    new_v = tl.load(v_ptr + (row * KEY_HEADS + head) * DIM + dims, mask=in_dim, other=0.0)
    new_at = ((start + shared + member + own * stride) * KEY_HEADS + head) * DIM + dims
    tl.store(keys_ptr + new_at, new_k, mask=in_dim)
    tl.store(values_ptr + new_at, new_v, mask=in_dim)

    # An online softmax, which starts from the new token.
    peak = tl.sum(q.to(tl.float32) * new_k.to(tl.float32)[None, :], 1) * scale
    mass = tl.full([TILE_QUERIES], 1.0, tl.float32)
    mix = tl.zeros([TILE_QUERIES, TILE_DIM], tl.float32) + new_v.to(tl.float32)[None, :]
    for first in range(0, shared + own, TILE_KEYS):
        position = first + tl.arange(0, TILE_KEYS)
        seen = position < shared + own
        slot = start + tl.where(position < shared, position, shared + member + (position - shared) * stride)
        at = (slot[:, None] * KEY_HEADS + head) * DIM + dims[None, :]
        keys = tl.load(keys_ptr + at, mask=seen[:, None] & in_dim[None, :], other=0.0)
        values = tl.load(values_ptr + at, mask=seen[:, None] & in_dim[None, :], other=0.0)
        logits = tl.where(seen[None, :], tl.dot(q, tl.trans(keys)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        mix = mix * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        peak = new_peak
    tl.store(out_ptr + q_at, (mix / mass[:, None]).to(out_ptr.dtype.element_ty), mask=is_query)
