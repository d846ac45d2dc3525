"""Cuts a pass's tokens into the tiles that the Triton attention kernels work on."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ..cache import PAGE, Cache, Context, pages_for
from ..decoder import Attend
from ..memory import Workload
from ..path import AMPERE, capability_of
from .attention import Tiling, paged_attention

_LENGTH, _PAGES = 2, 3  # columns of a table of tiles


class Tile(NamedTuple):
    first_token: int
    tokens: int
    length: int
    """Of the keys that its first token sees."""
    pages: list[int]


class Tiler:
    """For passes with up to `per_prompt` new tokens behind one prompt, and up to `per_row` in one row."""

    def __init__(self, cache: Cache, heads: int, work: Workload, per_prompt: int, per_row: int) -> None:
        self._addresses, self._work = cache.addresses, work
        self._queries_per_key = heads // cache.key_heads
        self._prompt = _tiling(self._queries_per_key, per_prompt, cache.stored.device)
        self._own = _tiling(self._queries_per_key, per_row, cache.stored.device)

    def tables(self, contexts: Sequence[Context], counts: Sequence[int]) -> tuple[NDArray[np.int32], ...]:
        """The prompts' tiles and the rows' own, for `counts` new tokens in each context."""
        edges = list(accumulate(counts, initial=0))  # where each context's tokens start, and the last one's end
        prompt_tiles, own_tiles = [], []
        for prompt, group in groupby(range(len(contexts)), lambda row: contexts[row].prompt):
            rows = list(group)
            start, stop = edges[rows[0]], edges[rows[-1] + 1]
            for first, tokens in self._cut(start, stop, self._prompt):
                prompt_tiles.append(Tile(first, tokens, prompt.length, prompt.pages))
        for (_, own), start, stop in zip(contexts, edges, edges[1:], strict=False):
            for first, tokens in self._cut(start, stop, self._own):
                visible_keys = own.length + (first - start) + 1
                own_tiles.append(Tile(first, tokens, visible_keys, own.pages))
        return _table(prompt_tiles, self._work.prompt_tokens), _table(own_tiles, self._work.length)

    def attend(self, slots: Tensor, prompt_tiles: Tensor, own_tiles: Tensor) -> Attend:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            addresses = self._addresses[layer]
            return paged_attention(q, k, v, slots, addresses, prompt_tiles, own_tiles, PAGE, self._prompt, self._own)

        return attend

    def _cut(self, start: int, stop: int, tiling: Tiling) -> Iterator[tuple[int, int]]:
        """Each tile's first token, and its count of tokens."""
        size = tiling.queries // self._queries_per_key
        return ((first, min(size, stop - first)) for first in range(start, stop, size))


def lengthen(tiles: Tensor) -> None:
    """Lets each see one more key."""
    tiles.select(1, _LENGTH).add_(1)


def _table(tiles: Sequence[Tile], most_keys: int) -> NDArray[np.int32]:
    """Its width is fixed, so that one CUDA graph serves all lengths."""
    table = np.zeros((len(tiles), _PAGES + pages_for(most_keys)), np.int32)
    for row, tile in zip(table, tiles, strict=True):
        row[: _PAGES + len(tile.pages)] = (tile.first_token, tile.tokens, tile.length, *tile.pages)
    return table


def _tiling(queries_per_key: int, tokens: int, device: torch.device) -> Tiling:
    least = max(16, triton.next_power_of_2(queries_per_key))  # 16 is tl.dot's least size
    wanted = triton.next_power_of_2(queries_per_key * tokens)
    if (capability_of(device) or AMPERE) < AMPERE:  # with no tensor cores, larger tiles would not fit in registers
        return Tiling(max(least, min(wanted, 32)), keys=16, warps=8, stages=1)
    if tokens == 1:
        return Tiling(least, keys=32, warps=2, stages=3)
    return Tiling(max(least, min(wanted, 64)), keys=64, warps=4, stages=3)
