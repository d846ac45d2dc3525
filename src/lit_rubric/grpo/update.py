"""From scored groups to the gradient of the objective, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..policy.memory import advice, retrying
from ..policy.model import TO_SAVE_MEMORY, Policy
from ..policy.packing import Pack, Tree
from ..types import Group, Scored
from .loss import Objective, kl_estimate


@advice("updating", TO_SAVE_MEMORY)
def accumulate_gradient(
    policy: Policy,
    objective: Objective,
    scored: Sequence[Scored],
    max_new_tokens: int,
    backward: Callable[[Tensor], None] = torch.autograd.backward,
) -> dict[str, float]:
    """Sets the adapter's gradient, and gives the loss with the objective's metrics."""
    trees: list[Tree] = []
    advantages: list[float] = []
    lengths: list[int] = []
    for one in scored:
        if not one.group.graded.any():
            continue
        trees.append(Tree(one.group.prompt, {}))
        for episode, advantage in zip(one.group.episodes, one.advantage, strict=True):
            if advantage or objective.kl:  # otherwise its gradient is 0, and it only counts in the average
                trees[-1].episodes[len(lengths)] = episode
            advantages.append(advantage)
            lengths.append(episode.length)
    if not lengths:
        return {"loss": 0.0, "tokens": 0}

    weights = objective.token_weights(np.array(lengths, dtype=np.float64), max_new_tokens)
    advantage_of, weight_of = torch.tensor(np.array([advantages, weights]), device=policy.decoder.device).float()

    def scaled_backward(scale: float) -> dict[str, float]:
        policy.model.zero_grad()
        total = torch.zeros((), device=policy.decoder.device)
        per_token: dict[str, list[Tensor]] = defaultdict(list)
        for pack in policy.micro_batches(trees):
            reference = policy.ref_logprobs(pack) if objective.kl else None
            losses, metrics = objective.token_losses(
                policy.logprobs(pack), pack.sampler_logprobs, advantage_of[pack.episode], reference
            )
            loss = (losses * weight_of[pack.episode]).sum()
            backward(loss * scale)
            total += loss.detach()
            for name, values in metrics.items():
                per_token[name].append(values.detach())
        means = {name: torch.cat(parts).float().mean().item() for name, parts in per_token.items()}
        return {"loss": total.item(), "tokens": sum(map(len, per_token.get("mismatch", ())))} | means

    return retrying(lambda: policy.loss_scale.backward(policy.model, scaled_backward), policy.shrink_updating)


def kl_to_reference(policy: Policy, groups: Sequence[Group]) -> float:
    """KL per token to the reference, the starting policy, on some episodes that the current one sampled."""
    trees = [Tree(group.prompt, dict(enumerate(group.episodes))) for group in groups[:16]]
    return _mean_over(policy, trees, lambda pack: kl_estimate(policy.logprobs(pack), policy.ref_logprobs(pack)))


def sampler_mismatch(policy: Policy, trees: Sequence[Tree]) -> float:
    """Between the sampler's log-probabilities and the update's, in nats per token."""
    return _mean_over(policy, trees, lambda pack: (policy.logprobs(pack) - pack.sampler_logprobs).abs())


@advice("evaluating", TO_SAVE_MEMORY)
@torch.no_grad()
def _mean_over(policy: Policy, trees: Sequence[Tree], per_token: Callable[[Pack], Tensor]) -> float:
    def mean() -> float:
        return torch.cat([per_token(pack) for pack in policy.micro_batches(trees)]).mean().item()

    return retrying(mean, policy.shrink_updating)
