"""Attention over the paged cache in plain PyTorch, for any device."""

import warnings
from collections.abc import Sequence
from functools import partial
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


def for_prefill(cache: Cache, contexts: Sequence[Context], counts: Sequence[int], new_slots: Tensor) -> Attend:
    """For `counts` new tokens in each context."""
    seen: list[Tensor] = []  # for each context, the slots that its last token attends to
    for (prompt, own), count in zip(contexts, counts, strict=True):
        slots = np.concatenate((prompt.slots(0, prompt.length), own.slots(0, own.length + count)))
        seen.append(torch.as_tensor(slots, device=new_slots.device))

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = _store(cache, layer, new_slots, k, v)
        queries = q.to(keys.dtype).split(list(counts))
        attended = [causal(own_q, keys[slots], values[slots]) for own_q, slots in zip(queries, seen, strict=True)]
        return torch.cat(attended).to(q.dtype)

    return attend


def for_decode(cache: Cache, contexts: Sequence[Context], heads: int, new_slots: Tensor) -> Attend:
    """For one new token in each context. A group's rows attend to their prompt together, so it is read once."""
    groups = [(prompt, len(list(rows))) for prompt, rows in groupby(context.prompt for context in contexts)]
    prompt_slots = [prompt.slots(0, prompt.length) for prompt, _ in groups]
    group_sizes = [size for _, size in groups]
    own_slots = [own.slots(0, own.length + 1) for _, own in contexts]
    written = int(own_slots[0][-1])  # to pad with, since a slot that was never written may hold NaN
    prompts = _Gathered(cache, prompt_slots, group_sizes, written)
    own: _Gathered | _InPlace
    if cache.stored.is_cpu:
        own = _InPlace(cache, own_slots, heads)
    else:
        own = _Gathered(cache, own_slots, [1] * len(contexts), written)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = _store(cache, layer, new_slots, k, v)
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)  # [slots × key heads, head_dim]
        rows, key_heads, head_dim = k.shape
        scaled = q.float() * head_dim**-0.5
        queries = scaled.view(rows, key_heads, -1, head_dim).transpose(0, 1)  # [key heads, rows, queries, head_dim]
        logits = prompts.logits(queries, keys), own.logits(queries, keys)
        weights = torch.cat(logits, -1).softmax(-1)  # [key heads, rows, queries, longest prompt + longest own]
        of_prompt, of_own = weights.split([part.shape[-1] for part in logits], -1)
        attended = prompts.mix(of_prompt, values) + own.mix(of_own, values)  # shaped as `queries`
        return attended.transpose(0, 1).reshape(q.shape).to(q.dtype)

    return attend


class _Gathered:
    """Copies spans out of the cache, as one padded batch. Consecutive rows, as many as `readers` says, share a span."""

    def __init__(self, cache: Cache, spans: Sequence[Slots], readers: Sequence[int], filler: int) -> None:
        slots, in_span = _padded(spans, filler)  # [spans, longest span]
        first_rows = np.cumsum([0, *readers[:-1]])
        rows_by_span = [first + np.arange(count) for first, count in zip(first_rows, readers, strict=True)]
        rows, is_reader = _padded(rows_by_span, 0)  # [spans, most readers]
        span_bias = np.where(in_span, np.float32(0), -np.inf)
        row_bias = np.repeat(span_bias, readers, axis=0)[:, None]  # [rows, 1, longest span]

        on_device = partial(torch.as_tensor, device=cache.stored.device)
        self._shape = (cache.key_heads, len(spans))
        self._vectors = on_device(_vectors(slots, cache.key_heads).ravel())
        self._rows = on_device(rows.ravel())
        self._readers = on_device(np.flatnonzero(is_reader))
        self._bias = on_device(row_bias)

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self._per_span(queries, self._gather(keys).mT) + self._bias

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        return self._per_span(weights, self._gather(values))

    def _gather(self, stored: Tensor) -> Tensor:
        """→ [key heads, spans, longest span, head_dim]."""
        return stored.index_select(0, self._vectors).float().view(*self._shape, -1, stored.shape[1])

    def _per_span(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[key heads, rows, queries, n] × [key heads, spans, n, m] → [key heads, rows, queries, m]."""
        key_heads, _, queries, width = x.shape
        by_span = x.index_select(1, self._rows).view(*self._shape, -1, width)  # [.., most readers × queries, n]
        by_padded_row = (by_span @ matrices).view(key_heads, len(self._rows), queries, -1)
        return by_padded_row.index_select(1, self._readers)


class _InPlace:
    """Reads each row's span where it lies, by sparse products. On a CPU, a copy costs more than the attention."""

    def __init__(self, cache: Cache, spans: Sequence[Slots], heads: int) -> None:
        slots, in_span = _padded([np.sort(span) for span in spans], 0)  # a sparse row's columns must ascend
        self._shape = (cache.key_heads, len(spans), heads // cache.key_heads, slots.shape[1])
        """Of the logits: [key heads, rows, queries, longest span]."""
        seen = np.broadcast_to(in_span[:, None], self._shape)
        vectors = np.broadcast_to(_vectors(slots, cache.key_heads)[:, :, None], self._shape)
        keys_per_query = seen.sum(-1)

        # A CSR matrix, [all queries, slots × key heads], with an entry for each key that a query sees.
        self._seen = torch.from_numpy(np.flatnonzero(seen))
        self._vectors = torch.from_numpy(vectors[seen])
        self._offsets = torch.from_numpy(np.append(0, keys_per_query.cumsum()))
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
    """Gives all of the layer's keys and values, each [slots, key heads, head_dim]."""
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
