"""From scored groups to the gradient of the objective, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .loss import Objective, kl_estimate
from .policy.memory import advice
from .policy.model import Policy
from .policy.packing import Tree
from .types import Group, Scored

_REMEDY = "Lower model.policy.micro_batch_tokens, or set model.policy.gradient_checkpointing to true."


@advice("updating", _REMEDY)
def accumulate_gradient(
    policy: Policy, objective: Objective, scored: Sequence[Scored], max_new_tokens: int
) -> dict[str, float]:
    """Adds the step's gradient to the adapter's, and gives the loss with the objective's figures."""
    trees: list[Tree] = []
    advantages: list[float] = []
    lengths: list[int] = []
    for one in scored:
        trees.append(Tree(one.group.prompt, {}))
        for episode, advantage, graded in zip(one.group.episodes, one.advantage, one.group.graded, strict=True):
            if not graded:
                continue
            if advantage or objective.kl:  # otherwise its gradient is 0, and it only counts in the average
                trees[-1].episodes[len(lengths)] = episode
            advantages.append(advantage)
            lengths.append(episode.length)
    if not lengths:
        return {"loss": 0.0}

    weights = objective.token_weights(np.array(lengths, dtype=np.float64), max_new_tokens)
    advantage_of, weight_of = torch.tensor(np.array([advantages, weights]), device=policy.decoder.device).float()
    total = torch.zeros((), device=policy.decoder.device)
    per_token: dict[str, list[Tensor]] = defaultdict(list)
    for pack in policy.micro_batches(trees):
        start = policy.start_logprobs(pack) if objective.kl else None
        losses, figures = objective.token_losses(
            policy.logprobs(pack), pack.sampler_logprobs, advantage_of[pack.episode], start
        )
        loss = (losses * weight_of[pack.episode]).sum()
        loss.backward()
        total += loss.detach()
        for name, values in figures.items():
            per_token[name].append(values.detach())
    return {"loss": total.item()} | {name: torch.cat(parts).float().mean().item() for name, parts in per_token.items()}


@advice("evaluating", _REMEDY)
@torch.no_grad()
def divergence_from_start(policy: Policy, groups: Sequence[Group]) -> float:
    """KL per token to the starting policy, on some episodes that the current one sampled."""
    packs = policy.micro_batches(Tree(group.prompt, dict(enumerate(group.episodes))) for group in groups[:16])
    return torch.cat([kl_estimate(policy.logprobs(pack), policy.start_logprobs(pack)) for pack in packs]).mean().item()
