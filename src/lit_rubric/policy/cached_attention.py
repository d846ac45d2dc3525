"""Attention over the paged cache in plain PyTorch, for any device."""

import warnings
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from .attention import causal
from .cache import Cache, Context
from .decoder import Attend

Slots = NDArray[np.int64]


def prefilling(cache: Cache, contexts: Sequence[Context], counts: Sequence[int], new_slots: Tensor) -> Attend:
    """For `counts` new tokens in each context."""
    sequences = [
        np.concatenate((prompt.slots(0, prompt.length), own.slots(0, own.length + count)))
        for (prompt, own), count in zip(contexts, counts, strict=True)
    ]
    seen = [torch.as_tensor(slots, device=new_slots.device) for slots in sequences]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = _store(cache, layer, new_slots, k, v)
        parts = zip(q.to(keys.dtype).split(list(counts)), seen, strict=True)
        return torch.cat([causal(queries, keys[slots], values[slots]) for queries, slots in parts]).to(q.dtype)

    return attend


def decoding(cache: Cache, contexts: Sequence[Context], heads: int, new_slots: Tensor) -> Attend:
    """For one new token in each context. A group's rows attend to their prompt together, so it is read once."""
    groups = [(prompt, len(list(rows))) for prompt, rows in groupby(context.prompt for context in contexts)]
    own_slots = [own.slots(0, own.length + 1) for _, own in contexts]
    written = int(own_slots[0][-1])
    prompts = _Gathered(cache, [p.slots(0, p.length) for p, _ in groups], [rows for _, rows in groups], written)
    own: _Gathered | _InPlace
    if cache.stored.is_cpu:
        own = _InPlace(cache, own_slots, heads)
    else:
        own = _Gathered(cache, own_slots, [1] * len(contexts), written)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (stored.flatten(0, 1) for stored in _store(cache, layer, new_slots, k, v))
        rows, key_heads, head_dim = k.shape
        scaled = q.float() * head_dim**-0.5
        queries = scaled.view(rows, key_heads, -1, head_dim).transpose(0, 1)  # [key heads, rows, queries, head_dim]
        logits = prompts.logits(queries, keys), own.logits(queries, keys)
        weights = torch.cat(logits, -1).softmax(-1)
        of_prompt, of_own = weights.split([part.shape[-1] for part in logits], -1)
        attended = prompts.mix(of_prompt, values) + own.mix(of_own, values)
        return attended.transpose(0, 1).reshape(q.shape).to(q.dtype)

    return attend


class _Gathered:
    """Copies spans out of the cache, as one padded batch. Consecutive rows, as many as `readers` says, share a span."""

    def __init__(self, cache: Cache, spans: Sequence[Slots], readers: Sequence[int], filler: int) -> None:
        slots, in_span = _padded(spans, filler)
        first_rows = np.cumsum([0, *readers[:-1]])
        rows, is_reader = _padded([first + np.arange(n) for first, n in zip(first_rows, readers, strict=True)], 0)
        bias = np.repeat(np.where(in_span, np.float32(0), -np.inf), readers, axis=0)[:, None]
        self._shape = (cache.key_heads, len(spans))
        self._vectors, self._rows, self._readers, self._bias = (
            torch.as_tensor(array, device=cache.stored.device)
            for array in (_vectors(slots, cache.key_heads).ravel(), rows.ravel(), np.flatnonzero(is_reader), bias)
        )

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self._per_span(queries, self._gather(keys).mT) + self._bias

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        return self._per_span(weights, self._gather(values))

    def _gather(self, stored: Tensor) -> Tensor:
        return stored.index_select(0, self._vectors).float().view(*self._shape, -1, stored.shape[1])

    def _per_span(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[key heads, rows, queries, n] × [key heads, spans, n, m] → [key heads, rows, queries, m]."""
        key_heads, _, queries, width = x.shape
        products = x.index_select(1, self._rows).view(*self._shape, -1, width) @ matrices
        return products.view(key_heads, len(self._rows), queries, -1).index_select(1, self._readers)


class _InPlace:
    """Reads each row's span where it lies, by sparse products. On a CPU, a copy costs more than the attention."""

    def __init__(self, cache: Cache, spans: Sequence[Slots], heads: int) -> None:
        slots, in_span = _padded([np.sort(span) for span in spans], 0)  # a sparse row's columns must ascend
        self._shape = (cache.key_heads, len(spans), heads // cache.key_heads, slots.shape[1])
        seen = np.broadcast_to(in_span[:, None], self._shape)
        self._seen = torch.from_numpy(np.flatnonzero(seen))
        self._vectors = torch.from_numpy(
            np.broadcast_to(_vectors(slots, cache.key_heads)[:, :, None], seen.shape)[seen]
        )
        self._offsets = torch.from_numpy(np.append(0, seen.sum(-1).cumsum()))
        size = (len(spans) * heads, cache.stored.shape[2] * cache.key_heads)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # that they are in beta, and unchecked
            self._pattern = torch.sparse_csr_tensor(self._offsets, self._vectors, torch.zeros(len(self._seen)), size)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        logits = torch.sparse.sampled_addmm(self._pattern, queries.flatten(0, 2), keys.T).values()
        return torch.full(self._shape, -torch.inf).put_(self._seen, logits)

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        weights = weights.reshape(-1).index_select(0, self._seen)
        mixed = embedding_bag(self._vectors, values, self._offsets[:-1], mode="sum", per_sample_weights=weights)
        return mixed.view(*self._shape[:3], -1)


def _store(cache: Cache, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = cache.stored[layer]
    return keys.index_copy_(0, slots, k.to(keys.dtype)), values.index_copy_(0, slots, v.to(values.dtype))


def _vectors(slots: Slots, key_heads: int) -> Slots:
    """[spans, n] → [key heads, spans, n]: indices into a layer's keys, seen as [slots × key heads, head_dim]."""
    return slots * key_heads + np.arange(key_heads)[:, None, None]


def _padded(rows: Sequence[Slots], filler: int) -> tuple[Slots, NDArray[np.bool_]]:
    """The rows as one table, and which of its entries are theirs."""
    lengths = np.array([len(row) for row in rows])
    own = np.arange(max(1, lengths.max())) < lengths[:, None]
    table = np.full(own.shape, filler)
    table[own] = np.concatenate(rows)
    return table, own
