"""Attention over the paged cache, in two launches.

The first attends to prompts. A group's rows share one tile of queries there, so their prompt is read once. The second
attends to each row's own tokens, and merges the two softmaxes.

A tile is a row of integers: its first token, its count of tokens, the keys that its first token sees, and their pages.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS_TO_FILL_A_GPU = 256
_LEAST_KEYS_IN_A_SPLIT = 256
_MOST_SPLITS = 8


class Tiling(NamedTuple):
    """How a launch is cut up."""

    queries: int
    keys: int
    warps: int
    stages: int


def paged_attention(
    q: Tensor,  # [tokens, heads, head_dim]
    k: Tensor,  # [tokens, key heads, head_dim]
    v: Tensor,
    slots: Tensor,  # [tokens]: where k and v are stored
    addresses: Tensor,  # of this layer's keys and values, each [slots, key heads, head_dim]
    prompt_tiles: Tensor,
    own_tiles: Tensor,
    page_size: int,
    prompt: Tiling,
    own: Tiling,
) -> Tensor:
    """Stores k and v, and attends. The result is undefined for a token that is in no tile."""
    q, k, v = (x.contiguous() for x in (q, k, v))
    tokens, heads, head_dim = q.shape
    key_heads = k.shape[1]
    padded_dim = max(16, triton.next_power_of_2(head_dim))

    # A few long prompts would leave most of the GPU idle, so their keys are split between programs.
    wanted_splits = _PROGRAMS_TO_FILL_A_GPU // (len(prompt_tiles) * key_heads)
    longest_prompt = prompt_tiles.shape[1] * page_size
    splits = max(1, min(wanted_splits, longest_prompt // _LEAST_KEYS_IN_A_SPLIT, _MOST_SPLITS))
    prompt_mixes = q.new_empty((splits, tokens, heads, padded_dim), dtype=torch.float32)
    prompt_norms = q.new_empty((splits, tokens, heads, 2), dtype=torch.float32)
    attended = torch.empty_like(q)

    scale = math.log2(math.e) / math.sqrt(head_dim)  # the kernels take powers of 2
    shared = (q, addresses, prompt_mixes, prompt_norms, tokens, splits, scale)
    shape = (key_heads, heads // key_heads, head_dim, padded_dim, page_size)
    _attend_to_prompts[key_heads, len(prompt_tiles), splits](
        prompt_tiles, prompt_tiles.stride(0), k, v, slots, *shared, *shape, prompt.queries, prompt.keys,
        num_warps=prompt.warps, num_stages=prompt.stages,
    )  # fmt: skip
    _attend_to_own_tokens[key_heads, len(own_tiles)](
        own_tiles, own_tiles.stride(0), attended, *shared, *shape, own.queries, own.keys,
        num_warps=own.warps, num_stages=own.stages,
    )  # fmt: skip
    return attended


@triton.jit(do_not_specialize=["tile_size", "tokens", "splits"], do_not_specialize_on_alignment=["slots"])
def _attend_to_prompts(
    tiles: tl.tensor,
    tile_size: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    q: tl.tensor,
    addresses: tl.tensor,
    prompt_mixes: tl.tensor,
    prompt_norms: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    QUERIES_PER_KEY: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, split = tl.program_id(0), tl.program_id(2)
    tile = tiles + tl.program_id(1) * tile_size
    dims = tl.arange(0, PADDED_DIM)
    token, query, is_query = _lanes(tile, head, KEY_HEADS, QUERIES_PER_KEY, QUERIES)
    queries = tl.load(q + query[:, None] * DIM + dims, is_query[:, None] & (dims < DIM), 0.0)
    keys, values = _cache(addresses, q, head * DIM)

    # The new keys and values are stored here, so that the second launch finds them with no third in between.
    if split == 0:
        stores = is_query & (query % QUERIES_PER_KEY == 0)
        mask = stores[:, None] & (dims < DIM)
        source = (token[:, None] * KEY_HEADS + head) * DIM + dims
        target = tl.load(slots + token, stores, 0)[:, None] * (KEY_HEADS * DIM) + dims
        tl.store(keys + target, tl.load(k + source, mask), mask)
        tl.store(values + target, tl.load(v + source, mask), mask)

    length = tl.load(tile + 2)
    share = tl.cdiv(length, splits * KEYS) * KEYS
    end = tl.minimum((split + 1) * share, length)
    visible = tl.where(is_query, end, 0)
    peak, mass, mix = _attend(
        queries, keys, values, tile + 3, split * share, visible, scale, KEY_HEADS, DIM, PAGE, KEYS
    )

    partial = split * tokens * KEY_HEADS * QUERIES_PER_KEY + query
    tl.store(prompt_mixes + partial[:, None] * PADDED_DIM + dims, mix, is_query[:, None])
    tl.store(prompt_norms + 2 * partial, peak, is_query)
    tl.store(prompt_norms + 2 * partial + 1, mass, is_query)


@triton.jit(do_not_specialize=["tile_size", "tokens", "splits"])
def _attend_to_own_tokens(
    tiles: tl.tensor,
    tile_size: tl.tensor,
    attended: tl.tensor,
    q: tl.tensor,
    addresses: tl.tensor,
    prompt_mixes: tl.tensor,
    prompt_norms: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    QUERIES_PER_KEY: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    tile = tiles + tl.program_id(1) * tile_size
    dims = tl.arange(0, PADDED_DIM)
    token, query, is_query = _lanes(tile, head, KEY_HEADS, QUERIES_PER_KEY, QUERIES)
    queries = tl.load(q + query[:, None] * DIM + dims, is_query[:, None] & (dims < DIM), 0.0)
    keys, values = _cache(addresses, q, head * DIM)

    place_in_tile = token - tl.load(tile)
    visible = tl.where(is_query, tl.load(tile + 2) + place_in_tile, 0)
    peak, mass, mix = _attend(queries, keys, values, tile + 3, 0, visible, scale, KEY_HEADS, DIM, PAGE, KEYS)

    for split in range(splits):
        partial = split * tokens * KEY_HEADS * QUERIES_PER_KEY + query
        prompt_mix = tl.load(prompt_mixes + partial[:, None] * PADDED_DIM + dims, is_query[:, None], 0.0)
        prompt_peak = tl.load(prompt_norms + 2 * partial, is_query, 0.0)
        prompt_mass = tl.load(prompt_norms + 2 * partial + 1, is_query, 1.0)
        new_peak = tl.maximum(peak, prompt_peak)
        decay, prompt_decay = tl.exp2(peak - new_peak), tl.exp2(prompt_peak - new_peak)
        mass = mass * decay + prompt_mass * prompt_decay
        mix = mix * decay[:, None] + prompt_mix * prompt_decay[:, None]
        peak = new_peak
    result = (mix / mass[:, None]).to(queries.dtype)
    tl.store(attended + query[:, None] * DIM + dims, result, is_query[:, None] & (dims < DIM))


@triton.jit
def _lanes(
    tile: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, QUERIES_PER_KEY: tl.constexpr, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A lane is one of a token's queries that share this key head: (its token, its row of q, whether it is in use)."""
    lane = tl.arange(0, QUERIES)
    first_token, count = tl.load(tile), tl.load(tile + 1)
    token = first_token + lane // QUERIES_PER_KEY
    query = (token * KEY_HEADS + head) * QUERIES_PER_KEY + lane % QUERIES_PER_KEY
    return token, query, token < first_token + count


@triton.jit
def _cache(addresses: tl.tensor, like: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The addresses are read at each launch, so a CUDA graph still holds after the cache is freed and made anew."""
    keys = tl.multiple_of(tl.load(addresses).to(like.dtype), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(like.dtype), 16)
    return keys + offset, values + offset


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax over keys from `start` to `visible`: (top logit, sum of weights, weighted values)."""
    tl.static_assert(PAGE % KEYS == 0)
    dims = tl.arange(0, queries.shape[1])
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)  # finite, so that a lane with no keys gives no NaN
    mass = tl.zeros([queries.shape[0]], tl.float32)
    mix = tl.zeros(queries.shape, tl.float32)
    end = tl.max(visible)
    for first in range(start, end, KEYS):
        index = first + tl.arange(0, KEYS)
        slot = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + first % PAGE + tl.arange(0, KEYS)
        at = slot[:, None] * (KEY_HEADS * DIM) + dims
        written = (index < end)[:, None] & (dims < DIM)
        tile_keys, tile_values = tl.load(keys + at, written, 0.0), tl.load(values + at, written, 0.0)
        logits = tl.where(index < visible[:, None], tl.dot(queries, tl.trans(tile_keys)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        mix = mix * decay[:, None] + tl.dot(weights.to(tile_values.dtype), tile_values)
        peak = new_peak
    return peak, mass, mix
