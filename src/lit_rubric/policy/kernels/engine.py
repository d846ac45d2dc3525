"""The engine of the fast path. A decoding step never waits for the host, so it can be a CUDA graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ..cache import Context
from ..decoder import Adapter, Attend, Decoder
from ..engine import Engine, Steps, draw
from ..head import Head
from ..memory import Workload
from .graphs import Graphed, bucket
from .tiles import Tiler, lengthen


class KernelEngine(Engine):
    burst = 16  # the host looks only this often, and what a row draws past its end is thrown away

    def __init__(self, decoder: Decoder, head: Head, work: Workload, graphs: bool) -> None:
        super().__init__(decoder, head, kernels=True)
        tiler = partial(Tiler, self.cache, self._heads, work)
        self._prefill_tiler = tiler(per_prompt=work.length, per_row=work.length)
        self._decode_tiler = tiler(per_prompt=work.group_size, per_row=1)
        # Not a method, which would tie the engine and its memory up in a cycle.
        step = partial(_step, self._decoding, head, self._adapter, self._decode_tiler)
        self._step = Graphed(step) if graphs else step

    def _prefill_attention(self, contexts: Sequence[Context], counts: Sequence[int], slots: Tensor) -> Attend:
        prompt_tiles, own_tiles = self._prefill_tiler.tables(contexts, counts)
        return self._prefill_tiler.attend(slots, self._tensor(prompt_tiles), self._tensor(own_tiles))

    def _decode(self, contexts: Sequence[Context], tokens: NDArray[Any], steps: Steps) -> Tensor:
        prompt_tiles, own_tiles = self._decode_tiler.tables(contexts, [1] * len(contexts))
        # Padded to a few sizes, since each takes a CUDA graph of its own.
        rows = bucket(len(contexts))
        prompt_rows = max(4, triton.next_power_of_2(len(prompt_tiles)))
        last = self._tensor(_padded(tokens, rows))
        own = self._tensor(_padded(own_tiles, rows))
        prompts = self._tensor(_padded(prompt_tiles, prompt_rows))
        by_draw = (self._tensor(_padded(array, rows).T) for array in steps)  # each [draws, rows]
        draws = []
        for positions, slots, uniforms in zip(*by_draw, strict=True):
            last, drawn = self._step(last, positions, slots, uniforms, prompts, own)
            lengthen(own)
            draws.append(drawn)
        return torch.stack(draws, 1)


def _step(
    decoder: Decoder,
    head: Head,
    adapter: Adapter,
    tiler: Tiler,
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    uniforms: Tensor,
    *tiles: Tensor,
) -> tuple[Tensor, Tensor]:
    return draw(decoder, head, adapter, tiler.attend(slots, *tiles), tokens, positions, uniforms)


def _padded(array: NDArray[Any], rows: int) -> NDArray[Any]:
    """With rows of zeros. As a tile, such a row has no tokens."""
    zeros = np.zeros((rows - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate((array, zeros))
