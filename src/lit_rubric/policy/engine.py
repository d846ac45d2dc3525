"""Runs the model for the sampler: many known tokens into the cache, or a few new ones out of it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..types import Floats
from .cache import Cache, Place
from .decoder import Decoder, by_layer
from .graphs import Graphed, bucket
from .head import Head

_FEED_TOKENS = 8192


class Engine:
    def __init__(self, decoder: Decoder, head: Head, slots: int, graphs: bool) -> None:
        self.decoder, self.head, self.graphs = decoder, head, graphs
        self.cache = Cache(decoder, slots)
        self.burst = 8 if graphs else 1
        """Tokens to draw between two looks from the host. What a row draws past its end is thrown away."""
        self._block_size = slots
        with torch.no_grad():
            self._fused = decoder.fused_adapter()
        self._adapter = by_layer(self._fused)
        self._step = Graphed(self._draw_once) if graphs else self._draw_once

    @torch.no_grad()
    def begin(self, block_size: int) -> None:
        """Takes up the newest adapter. It is copied in place, since CUDA graphs hold its address."""
        self._block_size = block_size
        for held, newest in zip(self._fused, self.decoder.fused_adapter(), strict=True):
            held.down.copy_(newest.down)
            held.up.copy_(newest.up)

    @torch.no_grad()
    def feed(self, pieces: Sequence[tuple[Place, Sequence[int]]]) -> None:
        """Computes tokens into the cache. Each place already counts its tokens, which are its last."""
        per_pass = max(1, _FEED_TOKENS // max(len(tokens) for _, tokens in pieces))
        for first in range(0, len(pieces), per_pass):
            places, runs = zip(*pieces[first : first + per_pass], strict=True)
            slots, counts = [place.slots() for place in places], [len(run) for run in runs]
            positions = np.concatenate([np.arange(len(s) - n, len(s)) for s, n in zip(slots, counts, strict=True)])
            attend = self.cache.extending(slots, counts)
            self.decoder(self._tensor(np.concatenate(runs)), self._tensor(positions), self._adapter, attend)

    @torch.no_grad()
    def draw(self, places: Sequence[Place], tokens: Sequence[int], uniforms: Floats) -> list[list[list[float]]]:
        """Feeds each row its token and draws one more per uniform: [rows][draws][token, log-probability, entropy]."""
        padding = bucket(len(places)) - len(places) if self.graphs else 0
        table = self._tensor([*places, *[self.cache.scratch] * padding])
        last = self._tensor([*tokens, *[0] * padding])
        draws = []
        for column in self._tensor(np.pad(uniforms, ((0, padding), (0, 0)))).unbind(1):
            last, drawn = self._step(table, last, column)
            table[:, -1] += 1
            draws.append(drawn)
        return torch.stack(draws, 1)[: len(places)].tolist()

    def _draw_once(self, places: Tensor, tokens: Tensor, uniforms: Tensor) -> tuple[Tensor, ...]:
        _, shared, _, _, own = places.unbind(1)
        attend = self.cache.stepping_in_triton(places) if self.graphs else self.cache.stepping(places, self._block_size)
        hidden = self.decoder(tokens, shared + own, self._adapter, attend)
        tokens, logprobs, entropies = self.head.draw(hidden, uniforms)
        return tokens, torch.stack((tokens.float(), logprobs, entropies), 1)

    def _tensor(self, values: object) -> Tensor:
        return torch.as_tensor(values, device=self.decoder.device)
