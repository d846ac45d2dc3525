"""Runs the model for the sampler: known tokens into the cache (prefill), or new ones out of it (decode)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import RunStopped
from ..types import Floats
from . import cached_attention
from .cache import Cache, Context
from .decoder import Adapter, Attend, Decoder, by_layer
from .head import Head

Piece = tuple[Context, Sequence[int]]
"""Tokens that come next in a context."""


class Steps(NamedTuple):
    """What each row needs for each draw of a burst, as [rows, draws]."""

    positions: NDArray[Any]
    slots: NDArray[Any]
    uniforms: NDArray[Any]


class Draws(NamedTuple):
    """One row's, from one burst."""

    tokens: list[int]
    logprobs: list[float]
    entropies: list[float]


class Engine:
    """In plain PyTorch. The contexts that it is given must have their pages, with a group's rows side by side."""

    burst = 1
    """The most tokens that one call of `decode` draws for a row."""

    def __init__(self, decoder: Decoder, head: Head, kernels: bool = False) -> None:
        self.decoder, self.head = decoder, head
        layer = decoder.layers[0]
        self._heads, key_heads, _ = layer.heads
        on_plain_cpu = decoder.device.type == "cpu" and not kernels  # whose sparse products take only float32
        dtype = torch.float32 if on_plain_cpu else decoder.dtype
        self.cache = Cache(len(decoder.layers), key_heads, layer.head_dim, dtype, decoder.device)
        self._decoding = decoder.for_decoding(kernels)
        with torch.no_grad():
            adapter = by_layer(decoder.fused_adapter())
        self._adapter = [layer.room_for(lora) for layer, lora in zip(decoder.layers, adapter, strict=True)]

    @torch.no_grad()
    def refresh_adapter(self) -> None:
        """The newest is copied in place, since CUDA graphs hold its address."""
        newest = by_layer(self.decoder.fused_adapter())
        torch._foreach_copy_(_weights(self._adapter), _weights(newest))

    @torch.no_grad()
    def prefill(self, pieces: Sequence[Piece], tokens_per_pass: int) -> None:
        """Computes the tokens into the cache, and counts them in their contexts."""
        for part in _passes(pieces, tokens_per_pass):
            contexts, runs = zip(*part, strict=True)
            counts = [len(run) for run in runs]
            tokens = np.concatenate(runs)  # [tokens], as are the next two
            positions = np.concatenate([context.length + np.arange(len(run)) for context, run in part])
            slots = np.concatenate([own.slots(own.length, own.length + len(run)) for (_, own), run in part])
            attend = self._prefill_attention(contexts, counts, self._tensor(slots))
            self.decoder(self._tensor(tokens), self._tensor(positions), self._adapter, attend)
            for context, count in zip(contexts, counts, strict=True):
                context.own.length += count

    @torch.no_grad()
    def decode(self, contexts: Sequence[Context], tokens: Sequence[int], uniforms: Floats) -> list[Draws]:
        """Feeds each row its token, and draws one more per uniform. The caller counts those that it keeps."""
        rows, burst = uniforms.shape
        lengths = np.array([context.length for context in contexts])
        positions = lengths[:, None] + np.arange(burst)
        slots = np.stack([own.slots(own.length, own.length + burst) for _, own in contexts])
        padded = self._decode(contexts, np.array(tokens), Steps(positions, slots, uniforms))
        drawn = padded[:rows].cpu().numpy()
        drawn_tokens, logprobs, entropies = np.moveaxis(drawn, 2, 0)  # each [rows, draws]
        if not np.isfinite(logprobs).all():
            raise RunStopped(_not_finite(self.decoder.dtype))
        return list(map(Draws, drawn_tokens.astype(int).tolist(), logprobs.tolist(), entropies.tolist()))

    def _prefill_attention(self, contexts: Sequence[Context], counts: Sequence[int], slots: Tensor) -> Attend:
        return cached_attention.for_prefill(self.cache, contexts, counts, slots)

    def _decode(self, contexts: Sequence[Context], tokens: NDArray[Any], steps: Steps) -> Tensor:
        """→ [rows and any padding, draws, (token, log-probability, entropy)]."""
        positions, slots, uniforms = (self._tensor(array[:, 0]) for array in steps)
        attend = cached_attention.for_decode(self.cache, contexts, self._heads, slots)
        _, drawn = draw(self._decoding, self.head, self._adapter, attend, self._tensor(tokens), positions, uniforms)
        return drawn[:, None]

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.decoder.device, non_blocking=True)


def _not_finite(dtype: torch.dtype) -> str:
    if dtype == torch.float16:
        return "This model's activations overflow float16. Set model.policy.dtype to float32 or bfloat16."
    return "The model's probabilities are not finite. If training diverged, try a lower learning rate."


def draw(
    decoder: Decoder, head: Head, adapter: Adapter, attend: Attend, tokens: Tensor, positions: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """One decoding step: the new tokens, and [rows, (token, log-probability, entropy)]."""
    hidden = decoder(tokens, positions, adapter, attend)  # [rows, hidden]
    new_tokens, logprobs, entropies = head.draw(hidden, uniforms)
    return new_tokens, torch.stack((new_tokens.float(), logprobs, entropies), 1)


def _passes(pieces: Sequence[Piece], budget: int) -> Iterator[list[Piece]]:
    """Even shares of the tokens. A piece may be cut between two."""
    total = sum(len(tokens) for _, tokens in pieces)
    passes = math.ceil(total / budget)
    share = math.ceil(total / passes)
    part: list[Piece] = []
    room = share
    for context, tokens in pieces:
        while tokens:
            taken, tokens = tokens[:room], tokens[room:]
            part.append((context, taken))
            room -= len(taken)
            if not room:
                yield part
                part, room = [], share
    if part:
        yield part


def _weights(adapter: Adapter) -> list[Tensor]:
    return [weight for layer in adapter for lora in layer for weight in lora]
