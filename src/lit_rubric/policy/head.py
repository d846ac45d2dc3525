"""From hidden states to tokens and log-probabilities, without ever keeping tokens × vocabulary logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .compiling import over_tokens
from .projection import weight_first

_PROBABILITY_SCALE = 2.0**10  # keeps a large vocabulary's small probabilities inside float16's range


class Head:
    def __init__(self, weight: Tensor, temperature: float, compile: bool) -> None:
        self.weight, self.temperature = weight, temperature
        # A tensor, so that it can change under compiled code and CUDA graphs. At 1 there is nothing to divide by.
        self._divisor = None if temperature == 1 else weight.new_full((), temperature, dtype=torch.float32)
        self.chunk = chunk_tokens(compile)
        self._draw = over_tokens(_draw, compile, constants=2)
        self._logprobs_and_grad = over_tokens(_logprobs_and_grad, compile, constants=2)

    def set_temperature(self, temperature: float) -> None:
        """A head that was made with 1 must stay at 1."""
        self.temperature = temperature
        if self._divisor is not None:
            self._divisor.fill_(temperature)

    def draw(self, hidden: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A token from each row's full softmax, with its log-probability and the softmax's entropy.

        Each row brings its own uniform number, so its sample does not depend on the rest of the batch.
        """
        return self._draw(self.weight, self._divisor, hidden, uniforms)

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[tokens, hidden], [tokens] → [tokens], differentiable in `hidden`."""
        count = math.ceil(len(hidden) / self.chunk)
        with torch.no_grad():
            chunks = zip(hidden.detach().tensor_split(count), targets.tensor_split(count), strict=True)
            results = [
                self._logprobs_and_grad(self.weight, self._divisor, *chunk, hidden.requires_grad) for chunk in chunks
            ]
            logprobs, grad = map(torch.cat, zip(*results, strict=True))  # [tokens], [tokens, hidden]
        attach: Callable[..., Tensor] = _KnownGradient.apply
        return attach(hidden, logprobs, grad)


def chunk_tokens(compiled: bool) -> int:
    """Those whose logits exist at one time."""
    return 1024 if compiled else 256


def _logprobs_and_grad(
    weight: Tensor, temperature: Tensor | None, hidden: Tensor, targets: Tensor, with_grad: bool
) -> tuple[Tensor, Tensor]:
    """The head is frozen, so d log p(target) / d hidden = (one-hot - p) · weight / T is known at once."""
    logprobs = _tempered(hidden @ weight.T, temperature).log_softmax(1, torch.float32)  # [tokens, vocabulary]
    chosen = logprobs.gather(1, targets[:, None])  # [tokens, 1]
    if not with_grad:
        return chosen[:, 0], hidden
    # The target's term is apart and in float32, since 1 - p would cancel in bfloat16 where p is near 1.
    probs, scale = logprobs.exp_(), 1.0
    if hidden.dtype == torch.float16:
        probs, scale = probs.mul_(_PROBABILITY_SCALE), _PROBABILITY_SCALE
    others_term = probs.to(hidden.dtype).scatter_(1, targets[:, None], 0.0) @ weight  # [tokens, hidden]
    target_term = -chosen.expm1() * weight[targets]
    grad = _tempered(target_term - others_term.float() / scale, temperature)
    return chosen[:, 0], grad.to(hidden.dtype)


def _draw(
    weight: Tensor, temperature: Tensor | None, hidden: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Inverts the distribution in two levels, which is faster and more exact than one sum over the vocabulary."""
    logits = weight_first(weight, hidden).T if hidden.is_cpu else hidden @ weight.T  # [rows, vocabulary]
    logits = _tempered(logits.float(), temperature)
    logits -= logits.amax(1, keepdim=True)
    odds = logits.exp()  # in proportion to the probabilities

    width = math.gcd(len(weight), 128)
    block_odds = odds.unflatten(1, (-1, width)).sum(2)  # [rows, blocks]
    block, rest = _invert(block_odds, uniforms[:, None])  # each [rows, 1]
    candidates = block * width + torch.arange(width, device=block.device)  # [rows, width]
    within, _ = _invert(logits.gather(1, candidates).exp(), rest)
    tokens = candidates.gather(1, within)[:, 0]

    total = block_odds.sum(1)  # [rows]
    logprobs = logits.gather(1, tokens[:, None])[:, 0] - total.log()
    entropies = total.log() - odds.mul_(logits).sum(1) / total
    return tokens, logprobs, entropies


def _tempered(logits: Tensor, temperature: Tensor | None) -> Tensor:
    return logits if temperature is None else logits.float() / temperature


def _invert(masses: Tensor, quantile: Tensor) -> tuple[Tensor, Tensor]:
    """The bin in which a quantile in [0, 1) falls, and how far into that bin."""
    ends = masses.double().cumsum(1)  # [rows, bins]
    point = quantile * ends[:, -1:]
    index = (ends <= point).sum(1, keepdim=True).clamp_max(masses.shape[1] - 1)
    to_its_end = ends.gather(1, index) - point
    return index, 1 - to_its_end / masses.gather(1, index)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, value: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (grad,) = ctx.saved_tensors
        return (upstream[:, None] * grad).to(grad.dtype), None, None
