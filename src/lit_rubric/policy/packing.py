"""Lays groups out as trees, a prompt once and then its episodes, and packs the trees into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from ..types import Episode
from .protocols import Completion, PromptGroup


@dataclass(frozen=True)
class Pack:
    """One micro-batch."""

    sizes: list[list[int]]
    """For each tree, the length of its trunk and then of each branch."""
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    predicted_at: Tensor  # [sampled tokens], as are the rest
    """Which of `tokens` predicts it."""
    targets: Tensor
    sampler_logprobs: Tensor
    episode: Tensor


@dataclass(frozen=True)
class _Tree:
    """The trunk is the prompt less its last token. That token starts each branch, and predicts its first."""

    prompt: tuple[int, ...]
    branches: dict[int, Episode | Completion]
    """By the episode's number."""

    @property
    def sizes(self) -> list[int]:
        return [len(self.prompt) - 1, *(len(episode.tokens) for episode in self.branches.values())]

    @property
    def size(self) -> int:
        return sum(self.sizes)


def pack(groups: Sequence[PromptGroup], budget: int, device: torch.device, multiple: int = 1) -> Iterator[Pack]:
    """First fit, largest first. A group over the budget is split, and only then is its prompt computed again.

    Each pack is padded to a `multiple` of tokens, with a trunk that has no branches.
    """
    bins: list[list[_Tree]] = []
    for tree in sorted(_trees(groups, budget), key=lambda tree: -tree.size):
        for trees_in_bin in bins:
            filled = sum(other.size for other in trees_in_bin)
            if filled + tree.size <= budget:
                trees_in_bin.append(tree)
                break
        else:
            bins.append([tree])
    return (_lay_out(trees_in_bin, device, multiple) for trees_in_bin in bins)


def _trees(groups: Sequence[PromptGroup], budget: int) -> Iterator[_Tree]:
    numbers = count()
    for prompt, episodes in groups:
        tree = _Tree(prompt, {})
        for episode in episodes:
            if tree.branches and tree.size + len(episode.tokens) > budget:
                yield tree
                tree = _Tree(prompt, {})
            tree.branches[next(numbers)] = episode
        if tree.branches:
            yield tree


def _lay_out(trees: Sequence[_Tree], device: torch.device, multiple: int) -> Pack:
    tokens: list[int] = []
    positions: list[int] = []
    predicted_at, targets, sampler_logprobs, numbers = [], [], [], []  # an array for each branch
    for tree in trees:
        *trunk, last = tree.prompt
        tokens += trunk
        positions += range(len(trunk))
        for number, episode in tree.branches.items():
            sampled = np.flatnonzero(episode.sampled)
            predicted_at.append(len(tokens) + sampled)
            targets.append(np.take(episode.tokens, sampled))
            sampler_logprobs.append(np.take(episode.logprobs, sampled).astype(np.float32))
            numbers.append(np.full(len(sampled), number))
            tokens += (last, *episode.tokens[:-1])
            positions += range(len(trunk), len(trunk) + len(episode.tokens))
    sizes = [tree.sizes for tree in trees]
    if padding := -len(tokens) % multiple:
        sizes.append([padding])
        tokens += [0] * padding
        positions += [0] * padding
    per_token = np.array(tokens), np.array(positions)
    per_sampled_token = map(np.concatenate, (predicted_at, targets, sampler_logprobs, numbers))
    # Without waiting for the GPU, so that this pack is laid out while the one before it is computed.
    tensors = (torch.from_numpy(array).to(device, non_blocking=True) for array in (*per_token, *per_sampled_token))
    return Pack(sizes, *tensors)
