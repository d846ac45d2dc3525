"""The objective: a clipped surrogate against the sampler's log-probabilities, with an optional KL penalty."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..errors import require
from ..types import Floats
from . import reward


@dataclass(frozen=True)
class Objective:
    """What an update maximises.

    Args:
        clip_low: The ratio to the sampler's probability is clipped below at 1 minus this.
        clip_high: It is clipped above at 1 plus this.
        average: Over all the step's tokens (DAPO), per sequence (GRPO), or by max_new_tokens (Dr. GRPO).
        kl: The weight of the KL penalty to the starting policy.
        scale_advantage: Divide by the group's standard deviation. False only centres, as Dr. GRPO does.
        std_floor: The least standard deviation to divide by, so that tiny differences stay tiny.
    """

    clip_low: float = 0.2
    clip_high: float = 0.28
    average: Literal["token", "sequence", "constant"] = "token"
    kl: float = 0.0
    scale_advantage: bool = True
    std_floor: float = 0.0

    def __post_init__(self) -> None:
        for name in ("clip_low", "clip_high", "kl", "std_floor"):
            require(getattr(self, name) >= 0, f"model.objective.{name} cannot be negative.")
        require(
            self.average in ("token", "sequence", "constant"), f"model.objective.average cannot be {self.average!r}."
        )

    def advantage(self, rewards: Floats) -> Floats:
        return reward.advantage(rewards, self.scale_advantage, self.std_floor)

    def token_weights(self, lengths: Floats, max_new_tokens: int) -> Floats:
        """Each episode's weight per token. It is fixed for the whole step, so micro-batches simply add up."""
        if self.average == "sequence":
            return 1 / (lengths * len(lengths))
        total = lengths.sum() if self.average == "token" else len(lengths) * max_new_tokens
        return np.ones_like(lengths) / total

    def token_losses(
        self, logprobs: Tensor, sampler_logprobs: Tensor, advantage: Tensor, ref_logprobs: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of each token, and metrics per token to log. Every tensor is [tokens]."""
        log_ratio = logprobs - sampler_logprobs
        ratio = log_ratio.exp()
        unclipped = ratio * advantage
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantage
        loss = -torch.minimum(unclipped, clipped)
        metrics = {"clip_fraction": clipped < unclipped, "mismatch": log_ratio.abs()}
        if ref_logprobs is not None:
            metrics["kl"] = kl_estimate(logprobs, ref_logprobs)
            loss = loss + self.kl * metrics["kl"]
        return loss, metrics


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Schulman's k3, for tokens drawn from the policy."""
    log_ratio = ref_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
