"""The sampler's keys and values, allocated once.

The slots are cut into equal blocks, one per group. A block holds the prompt once, and then its rows' own tokens
interleaved, so that the part in use is always a prefix:

    prompt … | row 0, row 1, row 2 | row 0, row 1, row 2 | …
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import causal, sdpa
from .decoder import Attend, Decoder


class Place(NamedTuple):
    """Where a row's keys are. A table of rows has these as its columns."""

    start: int
    shared: int
    """Tokens of the prompt, from `start` on."""
    member: int
    stride: int
    """Rows in the block."""
    own: int
    """Tokens of its own that the row has in the cache."""

    def slots(self) -> Tensor:
        own = self.shared + self.member + self.stride * torch.arange(self.own)
        return self.start + torch.cat((torch.arange(self.shared), own))


class Cache:
    def __init__(self, decoder: Decoder, slots: int) -> None:
        layer = decoder.layers[0]
        self.slots, self.queries_per_key = slots, layer.heads[0] // layer.heads[1]
        self.scratch = Place(slots, 0, 0, 0, 0)
        """For the rows that only pad a batch to a CUDA graph's size."""
        shape = (len(decoder.layers), slots + 1, layer.heads[1], layer.head_dim)
        # Zeros, because a masked slot is still multiplied by 0, and must be finite.
        self.keys, self.values = (torch.zeros(shape, dtype=decoder.dtype, device=decoder.device) for _ in "kv")

    def extending(self, sequences: Sequence[Tensor], counts: Sequence[int]) -> Attend:
        """For many new tokens at once: they fill the last `counts` of each sequence's slots."""
        sequences = [slots.to(self.keys.device) for slots in sequences]
        new = torch.cat([slots[-count:] for slots, count in zip(sequences, counts, strict=True)])

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self._write(layer, new, k, v)
            parts = zip(q.split(list(counts)), sequences, strict=True)
            return torch.cat([causal(queries, keys[slots], values[slots]) for queries, slots in parts])

        return attend

    def stepping(self, places: Tensor, block_size: int) -> Attend:
        """For one new token per row, on any device. A block's rows attend together, so its prompt is read once."""
        start, shared, member, strides, own = places.unbind(1)
        stride, device = int(strides[0]), places.device
        offset = shared + own * stride + member
        first, blocks = int(start.min()) // block_size, int(start.max()) // block_size + 1
        length = int(offset.max()) + 1
        seat = (start // block_size - first) * stride + member
        # A seat whose row has finished borrows row 0's query and mask, and its result is dropped.
        row = torch.zeros((blocks - first) * stride, dtype=torch.long, device=device)
        row[seat] = torch.arange(len(places), device=device)
        past = torch.arange(length, device=device) - shared[:, None]
        sees = (past < 0) | ((past % stride == member[:, None]) & (past // stride <= own[:, None]))
        mask = torch.where(sees, 0.0, -torch.inf).to(self.keys.dtype)[row].unflatten(0, (-1, 1, stride))
        mask, new = mask.repeat_interleave(self.queries_per_key, 2), start + offset

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = (
                stored[: blocks * block_size].unflatten(0, (blocks, -1))[first:, :length].transpose(1, 2)
                for stored in self._write(layer, new, k, v)
            )
            seated = q[row].view(blocks - first, stride, k.shape[1], -1, q.shape[2]).transpose(1, 2)
            attended = sdpa(seated.flatten(2, 3), keys, values, mask)  # [blocks, key heads, queries, head_dim]
            return torch.unflatten(attended, 2, (stride, -1)).transpose(1, 2).reshape(-1, *q.shape[1:])[seat]

        return attend

    def stepping_in_triton(self, places: Tensor) -> Attend:
        """The same with no host synchronisation, so that a CUDA graph can hold it."""
        from .kernel import step_attention  # Triton is not installed beside a CPU build of torch

        return lambda layer, q, k, v: step_attention(q, k, v, self.keys[layer], self.values[layer], places)

    def _write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys[layer].index_copy_(0, slots, k), self.values[layer].index_copy_(0, slots, v)
