"""All that GRPO asks of a language model: to generate tokens, and to score them. `Policy` does both."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..types import Episode, Floats

T = TypeVar("T")


@dataclass(eq=False)
class Completion:
    """One sequence in the making. Its lists are an `Episode`'s, and are only ever appended to."""

    prompt: tuple[int, ...]
    uniforms: Floats
    """One random number for each token that it may hold, so their count is its limit."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    entropy: float = 0.0

    @property
    def room(self) -> int:
        return len(self.uniforms) - len(self.tokens)

    @property
    def last(self) -> int:
        """The one token that the model has not read yet."""
        return self.tokens[-1] if self.tokens else self.prompt[-1]


class Generation(Protocol):
    """A batch of completions under way: what `TokenGenerator.generate` gives."""

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""

    def advance(self) -> list[Completion]:
        """Decodes a little, and gives the completions that have just paused. `resume` or `close` each."""

    def resume(self, completion: Completion, tokens: Sequence[int] = ()) -> None:
        """Lets it go on, after tokens that it did not write. They must leave it some room."""

    def close(self, completion: Completion) -> None:
        """Ends it, and frees its memory."""


class TokenGenerator(Protocol):
    """Samples from the full softmax of the current adapter. A completion's own uniforms decide its draws."""

    device: torch.device

    def generate(
        self, groups: Sequence[Sequence[Completion]], pause_on: Collection[int]
    ) -> AbstractContextManager[Generation]:
        """A group shares one prompt. A completion pauses when it draws a token of `pause_on`, or has no room left."""


class PromptGroup(NamedTuple):
    """Episodes to score, behind their one prompt."""

    prompt: tuple[int, ...]
    episodes: Sequence[Episode | Completion]


class ScoredTokens(NamedTuple):
    """The tokens of one micro-batch that the policy wrote itself, in any order. Each field is [tokens]."""

    episode: Tensor
    """Which one the token is from, counting on through the groups."""
    logprobs: Tensor
    """Under the current adapter, and differentiable."""
    sampler_logprobs: Tensor
    ref_logprobs: Tensor | None
    """Under the reference, the policy that training started from."""


class TokenScorer(Protocol):
    """Gives the log-probabilities of sampled tokens, at the temperature that they were sampled at.

    Call `score` in a function that you hand to `with_grad` or `without_grad`. They may call it again from the start,
    as after running out of memory.
    """

    device: torch.device
    temperature: float

    @property
    def on_fast_path(self) -> bool:
        """Whether `compile: false` would compute in a plainer way."""

    def score(self, groups: Sequence[PromptGroup], with_reference: bool = False) -> Iterator[ScoredTokens]:
        """Each micro-batch is computed only when it is asked for, so run its backward pass before the next."""

    def with_grad(self, backward: Callable[[float], T]) -> T:
        """`backward` gets the factor to scale its loss by. The adapter is left with the unscaled loss's gradient."""

    def without_grad(self, forward: Callable[[], T]) -> T:
        """Leaves the adapter's gradient as it is."""
