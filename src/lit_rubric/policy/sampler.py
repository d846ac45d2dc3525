"""Schedules rows through the engine: as many decode as the cache has pages for, and each stops by itself."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

import numpy as np

from ..types import Floats
from . import memory
from .cache import Context, Span, pages_for
from .engine import Draws, Piece
from .model import Policy

_HEADROOM = 128
"""Rows are let in only while all could grow by this many tokens, so that none is let in just to be evicted."""


@dataclass(eq=False)
class Row:
    """One sequence in the making. Tokens are only ever appended."""

    prompt: tuple[int, ...]
    uniforms: Floats
    """One random number for each token that the row may hold, so their count is its limit."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    entropy: float = 0.0

    @property
    def room(self) -> int:
        return len(self.uniforms) - len(self.tokens)

    @property
    def last(self) -> int:
        """The one token that is not in the cache yet."""
        return self.tokens[-1] if self.tokens else self.prompt[-1]


class Sampler:
    """Samples groups of rows, each group with one prompt, from the adapter as it is when this is made.

    `advance` hands back the rows that drew a token of `pause_on` or ran out of room. `resume` or `close` each.

    The first open rows are in the cache, and the rest wait. When they outgrow it, the last are evicted: they keep
    their tokens, which are computed into the cache again once there is room.
    """

    def __init__(self, policy: Policy, groups: Sequence[Sequence[Row]], pause_on: Collection[int]) -> None:
        self._policy, self._engine, self._cache, self._pause_on = policy, policy.engine, policy.engine.cache, pause_on
        self._open: dict[Row, Context] = {}
        for rows in groups:
            prompt = Span()  # all but its last token, which each row takes itself as its first step
            self._open |= {row: Context(prompt, Span()) for row in rows}
        self._resident: list[Row] = []
        self._paused: set[Row] = set()
        self._allocated = False
        self._engine.refresh_adapter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._policy.release_cache()

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""
        if not self._allocated:
            return bool(self._open)
        return not (self._paused.issuperset(self._resident) and self._paused.issuperset(self._schedule()))

    def advance(self) -> list[Row]:
        return memory.retrying(self._advance, self._shrink)

    def resume(self, row: Row, tokens: Sequence[int] = ()) -> None:
        """Lets a paused row go on, after tokens that it did not write. They must leave it some room."""
        row.tokens += tokens
        row.logprobs += [0.0] * len(tokens)
        row.sampled += [False] * len(tokens)
        self._paused.remove(row)

    def close(self, row: Row) -> None:
        if row in self._resident:
            self._evict(row)
        self._paused.remove(row)
        del self._open[row]

    def _advance(self) -> list[Row]:
        if not self._allocated:
            self._policy.allocate_cache(self._pages_needed(growth=self._policy.work.new_tokens)[-1])
            self._allocated = True
        scheduled = self._schedule()
        for row in self._resident[len(scheduled) :]:
            self._evict(row)
        self._resident = scheduled
        running = [row for row in scheduled if row not in self._paused]
        if not running:
            return []
        burst = min(self._engine.burst, *(row.room for row in running))
        self._prefill(running, burst)
        uniforms = np.stack([row.uniforms[len(row.tokens) :][:burst] for row in running])
        draws = self._engine.decode([self._open[row] for row in running], [row.last for row in running], uniforms)
        stopped = [row for row, drawn in zip(running, draws, strict=True) if not self._append(row, drawn)]
        self._paused.update(stopped)
        return stopped

    def _schedule(self) -> list[Row]:
        """The rows to have in the cache for the next burst."""

        def rows_that_fit(growth: int, most: int) -> int:
            return int(np.searchsorted(self._pages_needed(growth, most), self._cache.pages, side="right"))

        count = rows_that_fit(_HEADROOM, self._policy.plan.rows)
        if count < len(self._resident):
            count = rows_that_fit(self._engine.burst, len(self._resident))
        return list(islice(self._open, count))

    def _pages_needed(self, growth: int, most_rows: int | None = None) -> list[int]:
        """By the first open row, the first two, and so on, if each grew by this many tokens."""
        totals, total, previous = [], 0, None
        for row, context in islice(self._open.items(), most_rows or self._policy.plan.rows):
            if context.prompt is not previous:
                total, previous = total + pages_for(len(row.prompt) - 1), context.prompt
            total += pages_for(len(row.tokens) + min(growth, row.room))
            totals.append(total)
        return totals

    def _prefill(self, rows: Sequence[Row], burst: int) -> None:
        """Gives the rows their pages, and computes what the cache lacks of their prompts and their own tokens."""
        prompts: list[Piece] = []
        answers: list[Piece] = []
        for row in rows:
            prompt, own = context = self._open[row]
            if len(row.prompt) > 1 and not prompt.pages:
                self._cache.grow(prompt, len(row.prompt) - 1)
                prompts.append((Context(Span(), prompt), row.prompt[:-1]))
            self._cache.grow(own, len(row.tokens) + burst)
            if own.length < len(row.tokens):
                answers.append((context, [row.prompt[-1], *row.tokens[:-1]][own.length :]))
        for pieces in filter(None, (prompts, answers)):
            self._engine.prefill(pieces, self._policy.plan.prefill_tokens)

    def _append(self, row: Row, drawn: Draws) -> bool:
        """Whether the row runs on."""
        tokens, logprobs, entropies = drawn
        kept = next((count for count, token in enumerate(tokens, 1) if token in self._pause_on), len(tokens))
        row.tokens += tokens[:kept]
        row.logprobs += logprobs[:kept]
        row.sampled += [True] * kept
        row.entropy += sum(entropies[:kept])
        self._open[row].own.length += kept
        return row.room > 0 and row.last not in self._pause_on

    def _evict(self, row: Row) -> None:
        prompt, own = self._open[row]
        self._resident.remove(row)
        self._cache.free(own)
        if all(self._open[other].prompt is not prompt for other in self._resident):
            self._cache.free(prompt)

    def _shrink(self) -> bool:
        """Starts again from an empty and smaller cache. No row loses a token."""
        for row in list(self._resident):
            self._evict(row)
        self._allocated = False
        return self._policy.shrink_sampling()
