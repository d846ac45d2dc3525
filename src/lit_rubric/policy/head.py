"""From hidden states to tokens and log-probabilities, without ever keeping tokens × vocabulary logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .compiling import over_tokens


class Head:
    def __init__(self, weight: Tensor, temperature: float, compile: bool) -> None:
        self.weight, self.temperature = weight, temperature
        self.chunk = 1024 if compile else 128
        self.draw = over_tokens(self._draw, compile)
        self._chunk_logprobs = over_tokens(self._logprobs_and_slope, compile)

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[tokens, hidden], [tokens] → [tokens], differentiable in `hidden`."""
        with torch.no_grad():
            chunks = zip(hidden.detach().split(self.chunk), targets.split(self.chunk), strict=True)
            results = [self._chunk_logprobs(*chunk, hidden.requires_grad) for chunk in chunks]
            logprobs, slope = map(torch.cat, zip(*results, strict=True))
        attach: Callable[..., Tensor] = _KnownSlope.apply
        return attach(hidden, logprobs, slope)

    def _logprobs_and_slope(self, hidden: Tensor, targets: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
        """The head is frozen, so d log p(target) / d hidden = (one-hot - p) · weight / T is known at once."""
        logprobs = self._log_softmax(hidden)
        chosen = logprobs.gather(1, targets[:, None])
        if not with_slope:
            return chosen[:, 0], hidden
        # The target's term is apart and in float32, since 1 - p would cancel in bfloat16 where p is near 1.
        others = logprobs.exp_().to(hidden.dtype).scatter_(1, targets[:, None], 0.0) @ self.weight
        slope = (-chosen.expm1() * self.weight[targets] - others) / self.temperature
        return chosen[:, 0], slope.to(hidden.dtype)

    def _draw(self, hidden: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A token from each row's full softmax, with its log-probability and the softmax's entropy.

        Each row brings its own uniform number, so its sample does not depend on the rest of the batch. The
        distribution is inverted in two levels, which is faster and more exact than one sum over the vocabulary.
        """
        logprobs = self._log_softmax(hidden)
        probs = logprobs.exp()
        width = math.gcd(len(self.weight), 128)
        blocks = probs.unflatten(1, (-1, width))
        block, rest = _invert(blocks.sum(2), uniforms[:, None])
        within, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, 1, width))[:, 0], rest)
        tokens = block * width + within
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], -(probs * logprobs).sum(1)

    def _log_softmax(self, hidden: Tensor) -> Tensor:
        logits = hidden @ self.weight.T
        return (logits if self.temperature == 1 else logits.float() / self.temperature).log_softmax(-1, torch.float32)


def _invert(masses: Tensor, quantile: Tensor) -> tuple[Tensor, Tensor]:
    """The bin in which a quantile in [0, 1) falls, and how far into that bin."""
    ends = masses.double().cumsum(1)
    point = quantile * ends[:, -1:]
    index = (ends <= point).sum(1, keepdim=True).clamp_max(masses.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - point) / masses.gather(1, index)


class _KnownSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        return (gradient[:, None] * slope).to(slope.dtype), None, None
