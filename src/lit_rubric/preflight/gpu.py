"""A run's GPU memory, by the formulas that divide it up in training."""

from dataclasses import dataclass
from typing import Any

import torch

from ..policy import memory
from ..policy.config import PolicyConfig
from ..policy.loading import compute_dtype
from ..policy.path import fastest

_NF4_BYTES = 0.5 + 4 / 64  # a float32 scale for each block of 64 weights
_DRIVER_BYTES = memory.GIB // 2  # CUDA's own context


@dataclass(frozen=True)
class Card:
    capacity: int
    capability: tuple[int, int]


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    dtype: torch.dtype
    weights: float
    reserve: int
    sampling: int
    updating: int
    plan: memory.Plan
    peak: float
    fits: bool


def footprint(config: PolicyConfig, model: Any, work: memory.Workload, card: Card) -> Footprint:
    """With the card to itself, and the self-test passed. `model` may be a skeleton."""
    dtype = compute_dtype(config, card.capability)
    path = fastest(config, dtype, card.capability)
    sizes = memory.Sizes(model.get_base_model().config, dtype.itemsize, path)

    def bytes_each(name: str, weight: Any) -> float:
        if weight.requires_grad:
            return torch.float32.itemsize
        is_projection = ".layers." in name and weight.ndim == 2
        return _NF4_BYTES if config.quantize and is_projection else dtype.itemsize

    weights = sum(weight.numel() * bytes_each(name, weight) for name, weight in model.named_parameters())
    reserve = _DRIVER_BYTES + memory.reserve_bytes(model)
    free = int(card.capacity - weights - reserve)
    plan = memory.plan(config, sizes, work, free)
    sampling = sizes.sampling(plan.cache_pages, plan.rows, plan.prefill_tokens)
    batch_tokens = work.prompts * work.prompt_tokens + work.rows * work.new_tokens
    tokens = max(min(plan.micro_batch_tokens, batch_tokens), work.length)  # a row is never split
    updating = sizes.updating(tokens, plan.recompute)
    kept_cache = plan.cache_pages * sizes.page if plan.keeps_cache else 0
    peak = weights + reserve + max(sampling, kept_cache + updating)
    return Footprint(dtype, weights, reserve, sampling, updating, plan, peak, fits=peak <= card.capacity)
