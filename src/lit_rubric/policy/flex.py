"""Attention over a whole pack of trees in one FlexAttention kernel, for a GPU."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .compiling import over_tokens
from .decoder import Attend

BLOCK = 128
"""The mask is kept for squares of this many queries and keys."""
PACK_MULTIPLE = 2 * BLOCK  # a pack of one block would compile anew


class TreeMask(NamedTuple):
    """A token sees two runs of keys: its tree's trunk, and its own branch up to itself."""

    trunk_start: Tensor  # [tokens]
    trunk_end: Tensor
    own_start: Tensor
    blocks: dict[str, Tensor]
    """A BlockMask's tables, by its names for them."""


class TreeAttention:
    def __init__(self, compile: bool) -> None:
        self._attend = over_tokens(_attend, compile)

    def __call__(self, sizes: Sequence[Sequence[int]], device: torch.device) -> Attend:
        mask = tree_mask(sizes, device)
        for tensor in (mask.trunk_start, mask.trunk_end, mask.own_start, *mask.blocks.values()):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))
        return lambda _, q, k, v: self._attend(q, k, v, mask)


def tree_mask(sizes: Sequence[Sequence[int]], device: torch.device) -> TreeMask:
    """Makes nothing the size of tokens × tokens, as `create_block_mask` would."""
    lengths = [length for tree in sizes for length in tree]
    starts = accumulate(lengths, initial=0)
    bounds = []  # (trunk_start, trunk_end, own_start) of each trunk and each branch
    for trunk, *branches in sizes:
        root = next(starts)
        bounds.append((root, root, root))  # a trunk is its own branch
        bounds += [(root, root + trunk, next(starts)) for _ in branches]
    per_token = np.repeat(np.array(bounds, np.int32), lengths, axis=0)  # [tokens, 3]
    trunk_start, trunk_end, own_start = (torch.tensor(column).to(device, non_blocking=True) for column in per_token.T)
    own_end = torch.arange(1, len(per_token) + 1, dtype=torch.int32, device=device)

    seen = _keys_per_block(trunk_start, trunk_end) + _keys_per_block(own_start, own_end)  # [tokens, key blocks]
    pairs = seen.view(-1, BLOCK, seen.shape[1]).sum(1)  # [query blocks, key blocks]
    full = pairs == BLOCK**2
    partial = (pairs > 0) & ~full
    blocks = _listed("kv", partial) | _listed("full_kv", full) | _listed("q", partial.T) | _listed("full_q", full.T)
    return TreeMask(trunk_start, trunk_end, own_start, blocks)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: TreeMask) -> Tensor:
    trunk_start, trunk_end, own_start, blocks = mask

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_trunk = (trunk_start[query] <= key) & (key < trunk_end[query])
        return in_trunk | ((own_start[query] <= key) & (key <= query))

    tables: dict[str, Any] = {name: table[None, None] for name, table in blocks.items()}
    block_mask = BlockMask((len(q), len(q)), **tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head_dim]
    options: Any = {"IS_DIVISIBLE": True}  # packs are whole blocks, which the compiler cannot know
    attended: Tensor = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True, kernel_options=options)
    return attended.squeeze(0).transpose(0, 1)


def _keys_per_block(start: Tensor, end: Tensor) -> Tensor:
    """How many of each token's keys from `start` to `end` lie in each block."""
    edges = torch.arange(0, len(start) + 1, BLOCK, dtype=torch.int32, device=start.device)
    return edges.clamp(start[:, None], end[:, None]).diff()


def _listed(name: str, chosen: Tensor) -> dict[str, Tensor]:
    """For each row, how many of its columns are chosen, and all its columns with those first."""
    order = chosen.int().argsort(dim=1, descending=True, stable=True)
    return {f"{name}_num_blocks": chosen.sum(1).int(), f"{name}_indices": order.int().contiguous()}
