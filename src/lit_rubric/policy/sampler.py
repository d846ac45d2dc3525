"""Schedules rows through the engine: groups queue for the cache, and each row stops and goes on by itself."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..types import Floats
from .cache import Place
from .engine import Engine

MAX_ROWS = 256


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
    """

    def __init__(self, engine: Engine, groups: Sequence[Sequence[Row]], pause_on: Collection[int]) -> None:
        self._engine, self._pause_on = engine, pause_on
        longest, limit = max(len(rows[0].prompt) for rows in groups), groups[0][0].room
        # A group that is too large for the cache goes through it in parts.
        self._stride = min(len(groups[0]), (engine.cache.slots - longest) // limit, MAX_ROWS)
        block_size = longest + self._stride * limit
        blocks = min(engine.cache.slots // block_size, MAX_ROWS // self._stride)
        self._free = deque(range(0, blocks * block_size, block_size))
        self._queue = deque(rows[i : i + self._stride] for rows in groups for i in range(0, len(rows), self._stride))
        self._places: dict[Row, Place] = {}
        self._running: list[Row] = []
        self._unfed: list[tuple[Place, Sequence[int]]] = []
        engine.begin(block_size)

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""
        return bool(self._running or (self._queue and self._free))

    def advance(self) -> list[Row]:
        while self._queue and self._free:
            self._admit(self._queue.popleft(), self._free.popleft())
        if self._unfed:
            self._engine.feed(self._unfed)
            self._unfed = []
        rows, self._running, paused = self._running, [], list[Row]()
        burst = min(self._engine.burst, *(row.room for row in rows))
        uniforms = np.stack([row.uniforms[len(row.tokens) :][:burst] for row in rows])
        draws = self._engine.draw([self._place(row) for row in rows], [row.last for row in rows], uniforms)
        for row, drawn in zip(rows, draws, strict=True):
            (self._running if self._append(row, drawn) else paused).append(row)
        return paused

    def resume(self, row: Row, tokens: Sequence[int] = ()) -> None:
        """Lets a paused row go on, after tokens that it did not write. They must leave it some room."""
        if tokens:
            unfed = [row.last, *tokens[:-1]]
            row.tokens += tokens
            row.logprobs += [0.0] * len(tokens)
            row.sampled += [False] * len(tokens)
            self._unfed.append((self._place(row), unfed))
        self._running.append(row)

    def close(self, row: Row) -> None:
        start = self._places.pop(row).start
        if all(place.start != start for place in self._places.values()):
            self._free.append(start)

    def _admit(self, rows: Sequence[Row], start: int) -> None:
        shared = rows[0].prompt[:-1]  # each row takes the last token itself, as its first step
        self._places |= {row: Place(start, len(shared), member, self._stride, 0) for member, row in enumerate(rows)}
        if shared:
            self._unfed.append((self._places[rows[0]], shared))
        self._running += rows

    def _place(self, row: Row) -> Place:
        return self._places[row]._replace(own=len(row.tokens))

    def _append(self, row: Row, drawn: Sequence[Sequence[float]]) -> bool:
        """Whether the row runs on."""
        for token, logprob, entropy in drawn:
            row.tokens.append(int(token))
            row.logprobs.append(logprob)
            row.sampled.append(True)
            row.entropy += entropy
            if row.last in self._pause_on:
                return False
        return row.room > 0
