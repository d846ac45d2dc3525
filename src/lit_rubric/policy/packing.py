"""Lays groups out as trees, a prompt once and then its episodes, and packs the trees into micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Branch(Protocol):
    """An episode, or a row of the sampler."""

    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def logprobs(self) -> Sequence[float]: ...
    @property
    def sampled(self) -> Sequence[bool]: ...


@dataclass(frozen=True)
class Tree:
    """The trunk is the prompt less its last token. That token starts each branch, and predicts its first."""

    prompt: tuple[int, ...]
    episodes: dict[int, Branch]
    """By the caller's own numbering."""

    @property
    def sizes(self) -> list[int]:
        return [len(self.prompt) - 1, *(len(episode.tokens) for episode in self.episodes.values())]


@dataclass(frozen=True)
class Pack:
    """One micro-batch. The tensors from `at` on have an entry for each token that the policy sampled."""

    sizes: list[list[int]]
    """For each tree, the length of its trunk and then of each branch."""
    tokens: Tensor
    positions: Tensor
    at: Tensor
    """Which of `tokens` predicts it."""
    targets: Tensor
    sampler_logprobs: Tensor
    episode: Tensor


def pack(trees: Iterable[Tree], budget: int, device: torch.device, multiple: int = 1) -> Iterator[Pack]:
    """First fit, largest first. A tree over the budget is split, and only then is its prompt computed again.

    Each pack is padded to a `multiple` of tokens, with a trunk that has no branches.
    """
    bins: list[list[Tree]] = []
    for tree in sorted((part for whole in trees for part in _split(whole, budget)), key=lambda t: -sum(t.sizes)):
        for trees_in_bin in bins:
            if sum(sum(other.sizes) for other in (*trees_in_bin, tree)) <= budget:
                trees_in_bin.append(tree)
                break
        else:
            bins.append([tree])
    return (_lay_out(trees_in_bin, device, multiple) for trees_in_bin in bins)


def _split(tree: Tree, budget: int) -> Iterator[Tree]:
    part: dict[int, Branch] = {}
    for number, episode in tree.episodes.items():
        if part and sum(Tree(tree.prompt, part).sizes) + len(episode.tokens) > budget:
            yield Tree(tree.prompt, part)
            part = {}
        part[number] = episode
    if part:
        yield Tree(tree.prompt, part)


def _lay_out(trees: Sequence[Tree], device: torch.device, multiple: int) -> Pack:
    tokens: list[int] = []
    positions: list[int] = []
    sampled: list[tuple[NDArray[np.generic], ...]] = []
    for tree in trees:
        *trunk, last = tree.prompt
        tokens += trunk
        positions += range(len(trunk))
        for number, episode in tree.episodes.items():
            own = np.flatnonzero(episode.sampled)
            targets, logprobs = np.take(episode.tokens, own), np.take(episode.logprobs, own).astype(np.float32)
            sampled.append((len(tokens) + own, targets, logprobs, np.full(len(own), number)))
            tokens += (last, *episode.tokens[:-1])
            positions += range(len(trunk), len(trunk) + len(episode.tokens))
    sizes = [tree.sizes for tree in trees]
    if padding := -len(tokens) % multiple:
        sizes.append([padding])
        tokens += [0] * padding
        positions += [0] * padding
    columns = np.array(tokens), np.array(positions), *map(np.concatenate, zip(*sampled, strict=True))
    # Without waiting for the GPU, so that this pack is laid out while the one before it is computed.
    return Pack(sizes, *(torch.from_numpy(column).to(device, non_blocking=True) for column in columns))
