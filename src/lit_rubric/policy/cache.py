"""The sampler's keys and values, in pages that are given out as rows grow."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAGE = 64
"""Tokens in a page."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Span:
    """A run of tokens in the cache."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    """Tokens whose keys and values are stored. The pages may have room for more."""

    def slots(self, start: int, stop: int) -> NDArray[np.int64]:
        """Where its tokens from `start` to `stop` lie in the cache."""
        page, offset = np.divmod(np.arange(start, stop), PAGE)
        return np.array(self.pages, dtype=np.int64)[page] * PAGE + offset


class Context(NamedTuple):
    """What a row's next token attends to."""

    prompt: Span
    """Shared with the rest of its group."""
    own: Span

    @property
    def length(self) -> int:
        return self.prompt.length + self.own.length


class Cache:
    """Holds memory only between `allocate` and `release`, so that the update can have it in between."""

    def __init__(self, layers: int, key_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> None:
        self.key_heads = key_heads
        self.stored: Tensor = torch.empty((layers, 2, 0, key_heads, head_dim), dtype=dtype, device=device)
        """[layers, keys and values, slots, key heads, head_dim]. A slot that was never written holds anything."""
        self.addresses: Tensor = torch.zeros((layers, 2), dtype=torch.int64, device=device)
        """[layers, keys and values]: where the kernels find each layer's keys and values."""
        self._free: list[int] = []
        """A stack of pages."""

    @property
    def pages(self) -> int:
        return self.stored.shape[2] // PAGE

    def allocate(self, pages: int) -> None:
        """Leaves this many pages, all free."""
        if pages != self.pages:
            self.release()
            self._resize(pages)
            addresses = [[keys.data_ptr(), values.data_ptr()] for keys, values in self.stored]
            self.addresses.copy_(torch.tensor(addresses))  # in place, since CUDA graphs read it there
        self._free = list(reversed(range(pages)))

    def release(self) -> None:
        self._resize(0)
        self._free = []

    def grow(self, span: Span, tokens: int) -> None:
        """Gives the span room for this many tokens in all."""
        while len(span.pages) < pages_for(tokens):
            span.pages.append(self._free.pop())

    def free(self, span: Span) -> None:
        self._free += reversed(span.pages)
        span.pages = []
        span.length = 0

    def _resize(self, pages: int) -> None:
        layers, _, _, key_heads, head_dim = self.stored.shape
        self.stored = self.stored.new_empty((layers, 2, pages * PAGE, key_heads, head_dim))
