"""The scheduler: as many completions decode as the cache has pages for, and each stops by itself."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Self

import numpy as np

from . import memory
from .cache import Context, Span, pages_for
from .engine import Draws, Piece
from .protocols import Completion

if TYPE_CHECKING:
    from .model import Policy

_HEADROOM = 128
"""Completions are let in only while all could grow by this many tokens, so that none is let in just to be evicted."""


class Sampler:
    """A `Generation`, from the adapter as it is when this is made. It counts pages, and the engine runs the model.

    The first open completions are running, with their tokens in the cache, and the rest are waiting. When the running
    ones outgrow the cache, the last are evicted: they keep their tokens, which are prefilled again once there is room.
    """

    def __init__(self, policy: "Policy", groups: Sequence[Sequence[Completion]], pause_on: Collection[int]) -> None:
        self._policy = policy
        self._engine = policy.engine
        self._cache = policy.engine.cache
        self._pause_on = pause_on
        self._open: dict[Completion, Context] = {}
        """The running ones, and then the waiting ones."""
        for group in groups:
            prompt = Span()  # all but its last token, which each completion takes itself as its first step
            self._open |= {completion: Context(prompt, Span()) for completion in group}
        self._running: list[Completion] = []
        self._paused: set[Completion] = set()
        """They keep their place, and do not decode."""
        self._allocated = False
        self._engine.refresh_adapter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._policy.release_cache()

    @property
    def busy(self) -> bool:
        if not self._allocated:
            return bool(self._open)
        if not self._paused.issuperset(self._running):
            return True
        return not self._paused.issuperset(self._schedule())  # a waiting one may fit by now

    def advance(self) -> list[Completion]:
        return memory.retrying(self._advance, self._shrink)

    def resume(self, completion: Completion, tokens: Sequence[int] = ()) -> None:
        completion.tokens += tokens
        completion.logprobs += [0.0] * len(tokens)
        completion.sampled += [False] * len(tokens)
        self._paused.remove(completion)

    def close(self, completion: Completion) -> None:
        if completion in self._running:
            self._evict(completion)
        self._paused.remove(completion)
        del self._open[completion]

    def _advance(self) -> list[Completion]:
        if not self._allocated:
            pages_at_full_length = self._pages_needed(growth=self._policy.work.new_tokens)[-1]
            self._policy.allocate_cache(pages_at_full_length)
            self._allocated = True
        scheduled = self._schedule()
        for completion in self._running[len(scheduled) :]:
            self._evict(completion)
        self._running = scheduled
        batch = [completion for completion in scheduled if completion not in self._paused]
        if not batch:
            return []

        burst = min(self._engine.burst, *(completion.room for completion in batch))
        self._prefill(batch, burst)
        for completion, drawn in zip(batch, self._decode(batch, burst), strict=True):
            self._append(completion, drawn)
        stopped = [completion for completion in batch if not completion.room or completion.last in self._pause_on]
        self._paused.update(stopped)
        return stopped

    def _schedule(self) -> list[Completion]:
        """Those to be running in the next burst."""

        def count_that_fit(growth: int, most: int) -> int:
            return int(np.searchsorted(self._pages_needed(growth, most), self._cache.pages, side="right"))

        count = count_that_fit(_HEADROOM, self._policy.plan.rows)
        if count < len(self._running):  # none is evicted for the headroom's sake
            count = count_that_fit(self._engine.burst, len(self._running))
        return list(islice(self._open, count))

    def _pages_needed(self, growth: int, most_rows: int | None = None) -> list[int]:
        """By the first open completion, the first two, and so on, if each grew by this many tokens."""
        totals: list[int] = []
        total = 0
        counted_prompt = None
        for completion, context in islice(self._open.items(), most_rows or self._policy.plan.rows):
            if context.prompt is not counted_prompt:
                total += pages_for(len(completion.prompt) - 1)
                counted_prompt = context.prompt
            total += pages_for(len(completion.tokens) + min(growth, completion.room))
            totals.append(total)
        return totals

    def _prefill(self, batch: Sequence[Completion], burst: int) -> None:
        """Gives out pages for the burst, and computes what the cache lacks of the prompts and their own tokens."""
        prompts: list[Piece] = []
        answers: list[Piece] = []
        for completion in batch:
            context = self._open[completion]
            prompt, own = context
            if len(completion.prompt) > 1 and not prompt.pages:
                shared_tokens = completion.prompt[:-1]
                self._cache.grow(prompt, len(shared_tokens))
                prompts.append((Context(Span(), prompt), shared_tokens))
            self._cache.grow(own, len(completion.tokens) + burst)
            if own.length < len(completion.tokens):  # it has read an observation, or was evicted
                own_tokens = [completion.prompt[-1], *completion.tokens[:-1]]
                answers.append((context, own_tokens[own.length :]))
        for pieces in (prompts, answers):  # in this order, as answers attend to prompts
            if pieces:
                self._engine.prefill(pieces, self._policy.plan.prefill_tokens)

    def _decode(self, batch: Sequence[Completion], burst: int) -> list[Draws]:
        contexts = [self._open[completion] for completion in batch]
        last_tokens = [completion.last for completion in batch]
        unused_uniforms = [completion.uniforms[len(completion.tokens) :] for completion in batch]
        uniforms = np.stack([unused[:burst] for unused in unused_uniforms])  # [rows, burst]
        return self._engine.decode(contexts, last_tokens, uniforms)

    def _append(self, completion: Completion, drawn: Draws) -> None:
        """Keeps the draws up to the first that pauses it."""
        tokens, logprobs, entropies = drawn
        pauses = (count for count, token in enumerate(tokens, 1) if token in self._pause_on)
        kept = next(pauses, len(tokens))
        completion.tokens += tokens[:kept]
        completion.logprobs += logprobs[:kept]
        completion.sampled += [True] * kept
        completion.entropy += sum(entropies[:kept])
        self._open[completion].own.length += kept

    def _evict(self, completion: Completion) -> None:
        prompt, own = self._open[completion]
        self._running.remove(completion)
        self._cache.free(own)
        prompt_in_use = any(self._open[other].prompt is prompt for other in self._running)
        if not prompt_in_use:
            self._cache.free(prompt)

    def _shrink(self) -> bool:
        """Starts again from an empty and smaller cache. No completion loses a token."""
        for completion in list(self._running):
            self._evict(completion)
        self._allocated = False
        return self._policy.shrink_sampling()
