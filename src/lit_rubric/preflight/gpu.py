"""A run's GPU memory, by the formulas that divide it up in training."""

from dataclasses import dataclass
from typing import Any

from ..policy import memory
from ..policy.config import PolicyConfig

_NF4_BYTES = 0.5 + 4 / 64  # a float32 scale for each block of 64 weights


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: float
    cache: int
    activations: int
    reserve: int
    plan: memory.Plan

    @property
    def total(self) -> float:
        return self.weights + self.cache + self.activations + self.reserve


def footprint(config: PolicyConfig, model: Any, work: memory.Workload, capacity: int) -> Footprint:
    """On a GPU that has bfloat16 and `capacity` bytes free. `model` may be a skeleton."""
    itemsize = 4 if config.dtype == "float32" else 2
    compiled, shape = config.compile and itemsize == 2, model.get_base_model().config

    def bytes_each(name: str, weight: Any) -> float:
        if weight.requires_grad:
            return 4
        return _NF4_BYTES if config.quantize and ".layers." in name and weight.ndim == 2 else itemsize

    weights = sum(weight.numel() * bytes_each(name, weight) for name, weight in model.named_parameters())
    reserve = memory.reserve_bytes(model)
    plan = memory.plan(config, shape, work, itemsize, compiled, int(capacity - weights - reserve))
    cache = plan.cache_slots * memory.slot_bytes(shape, itemsize)
    tokens = max(plan.micro_batch_tokens, work.length)  # a row is never split
    activations = tokens * memory.activation_bytes(shape, itemsize, compiled, plan.recompute)
    return Footprint(weights, cache, activations, reserve, plan)
