"""From scored groups to the gradient of the objective, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ..policy.protocols import PromptGroup, TokenScorer
from ..types import Group, Scored
from .loss import Objective, kl_estimate

_KL_GROUPS = 16


def accumulate_gradient(
    policy: TokenScorer,
    objective: Objective,
    scored: Sequence[Scored],
    max_new_tokens: int,
    backward: Callable[[Tensor], None] = torch.autograd.backward,
) -> dict[str, float]:
    """Sets the adapter's gradient, and gives the loss with the objective's metrics."""
    graded = [one for one in scored if one.group.graded.any()]
    if not graded:
        return {"loss": 0.0, "tokens": 0}
    advantages = np.concatenate([one.advantage for one in graded])  # [episodes]
    lengths = np.array([episode.length for one in graded for episode in one.group.episodes], dtype=np.float64)
    weights = objective.token_weights(lengths, max_new_tokens)  # [episodes]

    # An episode whose gradient is 0 has now counted in the average, and need not be computed.
    with_kl = bool(objective.kl)
    has_grad = [(one.advantage != 0) | with_kl for one in graded]
    groups = [
        PromptGroup(one.group.prompt, list(compress(one.group.episodes, mask)))
        for one, mask in zip(graded, has_grad, strict=True)
    ]
    per_episode = np.stack((advantages, weights))[:, np.concatenate(has_grad)]  # [2, computed episodes]

    def scaled_backward(scale: float) -> dict[str, float]:
        advantage_of, weight_of = torch.tensor(per_episode, device=policy.device).float()
        total_loss = torch.zeros((), device=policy.device)
        token_count = 0
        per_token: dict[str, list[Tensor]] = defaultdict(list)
        for tokens in policy.score(groups, with_reference=with_kl):
            losses, metrics = objective.token_losses(
                tokens.logprobs, tokens.sampler_logprobs, advantage_of[tokens.episode], tokens.ref_logprobs
            )
            loss = (losses * weight_of[tokens.episode]).sum()
            backward(loss * scale)
            total_loss += loss.detach()
            token_count += len(losses)
            for name, values in metrics.items():
                per_token[name].append(values.detach())
        means = {name: _mean(parts) for name, parts in per_token.items()}
        return {"loss": total_loss.item(), "tokens": token_count} | means

    return policy.with_grad(scaled_backward)


def kl_to_reference(policy: TokenScorer, groups: Sequence[Group]) -> float:
    """KL per token to the reference, the starting policy, on some episodes that the current one sampled."""
    some = [PromptGroup(group.prompt, group.episodes) for group in groups[:_KL_GROUPS]]

    def mean_kl() -> float:
        parts = []
        for tokens in policy.score(some, with_reference=True):
            assert tokens.ref_logprobs is not None
            parts.append(kl_estimate(tokens.logprobs, tokens.ref_logprobs))
        return _mean(parts)

    return policy.without_grad(mean_kl)


def sampler_mismatch(policy: TokenScorer, groups: Sequence[PromptGroup]) -> float:
    """Between the sampler's log-probabilities and the update's, in nats per token."""

    def mean_mismatch() -> float:
        return _mean([(tokens.logprobs - tokens.sampler_logprobs).abs() for tokens in policy.score(groups)])

    return policy.without_grad(mean_mismatch)


def _mean(per_token: list[Tensor]) -> float:
    """Over the tokens of all micro-batches."""
    return torch.cat(per_token).float().mean().item()
