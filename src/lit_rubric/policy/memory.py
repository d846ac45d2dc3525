"""Divides the device's memory between the sampler's cache and the update's activations."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import RunStopped, require
from .config import PolicyConfig

GIB = 2**30
_FILL = 0.85  # of the room for activations; the rest is for the backward pass and fragmentation
_MAX_MICRO_BATCH = 12_288  # a GPU is saturated by then


@dataclass(frozen=True)
class Workload:
    """What the run will ask of the policy."""

    prompt_tokens: int
    """Of the longest prompt."""
    new_tokens: int
    cache_slots: int
    """Enough for a whole batch at once."""

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens


@dataclass(frozen=True)
class Plan:
    cache_slots: int
    micro_batch_tokens: int
    recompute: bool


@contextlib.contextmanager
def advice(doing: str, remedy: str) -> Iterator[None]:
    """Turns an out-of-memory error into one line that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunStopped(f"The GPU ran out of memory while {doing}. {remedy}") from error


def free_bytes(device: torch.device) -> int:
    """What this process may still allocate on a GPU."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free, allowed - torch.cuda.memory_reserved(device))


def reserve_bytes(model: Any) -> int:
    """For the head's chunks and CUDA graphs, and the adapter's gradient, Adam's moments and fused copies."""
    return int(1.5 * GIB + 20 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad))


def slot_bytes(shape: Any, itemsize: int) -> int:
    return int(2 * shape.num_hidden_layers * shape.num_key_value_heads * _head_dim(shape) * itemsize)


def activation_bytes(shape: Any, itemsize: int, compiled: bool, recompute: bool) -> int:
    """Per token, counted from what a layer keeps for its backward pass. Eager code keeps about twice as much."""
    attention = (3 * shape.num_attention_heads + 4 * shape.num_key_value_heads) * _head_dim(shape)
    layer = (5 * shape.hidden_size + attention + 3 * shape.intermediate_size) * (1 if compiled else 2)
    kept = shape.num_hidden_layers * (shape.hidden_size if recompute else layer)
    return int((kept + 2 * layer) * itemsize)


def plan(config: PolicyConfig, shape: Any, work: Workload, itemsize: int, compiled: bool, free: int | None) -> Plan:
    """`free` is less the reserve. It is None on a CPU, whose plan must not vary with the load, so that runs repeat."""
    per_slot = slot_bytes(shape, itemsize)
    if config.cache_gib:
        affordable = int(config.cache_gib * GIB) // per_slot
        require(affordable >= work.length, f"model.policy.cache_gib is too small for one row of {work.length} tokens.")
    else:
        affordable = max(work.length, (4 * GIB if free is None else free // 2) // per_slot)
    slots = min(work.cache_slots, affordable)
    if free is None:
        tokens = max(1024, work.prompt_tokens + 512)  # room for several rollouts to share a long prompt
        return Plan(slots, config.micro_batch_tokens or tokens, bool(config.gradient_checkpointing))

    def tokens_that_fit(recompute: bool) -> int:
        return int(_FILL * (free - slots * per_slot)) // activation_bytes(shape, itemsize, compiled, recompute)

    recompute = config.gradient_checkpointing
    if recompute is None:
        recompute = tokens_that_fit(False) < max(work.length, config.micro_batch_tokens or 0)
    fitting = max(work.length, min(tokens_that_fit(recompute), _MAX_MICRO_BATCH))
    return Plan(slots, config.micro_batch_tokens or fitting, recompute)


def _head_dim(shape: Any) -> int:
    return int(getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads)
