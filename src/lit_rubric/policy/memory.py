"""Plans the device's memory. Sampling and the update take turns, so each may have nearly all that is free."""

import bisect
import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ..errors import RunStopped, require
from .cache import PAGE, pages_for
from .config import PolicyConfig
from .flex import PACK_MULTIPLE
from .head import chunk_tokens
from .path import Path

T = TypeVar("T")

GIB = 2**30
GRAPH_BYTES = GIB // 2
"""For CUDA graphs, kernels and cuBLAS's workspaces."""
_FILL = 0.9  # of the room for activations; the rest is for fragmentation
_MAX_MICRO_BATCH = 12_288  # a GPU is saturated by then
_MAX_ROWS = 256
_PREFILL_TOKENS = 4096
_CPU_CACHE_GIB = 4


@dataclass(frozen=True)
class Workload:
    """What the run will ask of the policy."""

    prompt_tokens: int
    """Of the longest prompt."""
    new_tokens: int
    prompts: int
    group_size: int
    held_out_prompts: int = 0
    val_samples: int = 1

    @property
    def rows(self) -> int:
        """In a training batch."""
        return self.prompts * self.group_size

    @property
    def held_out(self) -> "Workload":
        return Workload(self.prompt_tokens, self.new_tokens, self.held_out_prompts, self.val_samples)

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens

    def pages(self, rows: int) -> int:
        """For this many rows at full length."""
        prompts = math.ceil(rows / self.group_size)
        return prompts * pages_for(self.prompt_tokens) + rows * pages_for(self.new_tokens)


@dataclass(frozen=True)
class Plan:
    cache_pages: int
    rows: int
    """The most that decode at once. Fewer do when they are long enough to fill the cache."""
    prefill_tokens: int
    micro_batch_tokens: int
    recompute: bool
    keeps_cache: bool
    """Whether there is room for the cache beside the update, so that it need not be freed for each."""

    @property
    def micro_batches(self) -> str:
        checkpointing = ", with gradient checkpointing" if self.recompute else ""
        return f"{self.micro_batch_tokens:,} tokens in a micro-batch{checkpointing}"

    def full_rows(self, work: Workload) -> int:
        """Those that decode at once even at full length."""
        return max(rows for rows in range(min(self.rows, work.rows) + 1) if work.pages(rows) <= self.cache_pages)

    def with_less_for_sampling(self, work: Workload) -> "Plan":
        return replace(
            self,
            cache_pages=max(work.pages(1), self.cache_pages * 3 // 4),
            rows=max(1, self.rows * 3 // 4),
            prefill_tokens=max(PAGE, self.prefill_tokens // 2),
            keeps_cache=False,
        )

    def with_less_for_updating(self, work: Workload, may_recompute: bool) -> "Plan":
        """Gives up what costs least first. A row is never split, so a long one needs recomputation."""
        if self.keeps_cache:
            return replace(self, keeps_cache=False)
        if self.micro_batch_tokens > work.length:
            return replace(self, micro_batch_tokens=max(work.length, self.micro_batch_tokens * 2 // 3))
        if may_recompute and not self.recompute:
            return replace(self, recompute=True)
        return replace(self, micro_batch_tokens=max(1, self.micro_batch_tokens // 4))


@dataclass(frozen=True)
class Sizes:
    """What the parts of a step take, in bytes."""

    shape: Any
    itemsize: int
    """Of the dtype that the base computes in."""
    path: Path

    @property
    def page(self) -> int:
        return int(2 * self.shape.num_hidden_layers * self._key_width * self.itemsize * PAGE)

    def sampling(self, cache_pages: int, rows: int, prefill_tokens: int) -> int:
        """With the cache."""
        cache = cache_pages * self.page
        prefill = prefill_tokens * self._layer * self.itemsize
        bytes_per_logit = 6 if self.path.compiled else 16
        decode = rows * self.shape.vocab_size * bytes_per_logit
        if not self.path.kernels:  # a padded float32 copy of one layer's keys
            decode += 4 * cache // self.shape.num_hidden_layers
        return int(cache + max(prefill, decode))

    def updating(self, tokens: int, recompute: bool) -> int:
        padded = tokens + -tokens % PACK_MULTIPLE if self.path.flex else tokens
        kept = self.shape.num_hidden_layers * (self.shape.hidden_size if recompute else self._layer)
        activations = padded * (kept + 2 * self._layer) * self.itemsize
        bytes_per_logit = 6 if self.path.compiled else 12
        logits = chunk_tokens(self.path.compiled) * self.shape.vocab_size * bytes_per_logit
        return int(activations + logits)

    @property
    def _layer(self) -> int:
        """The numbers that a layer keeps per token for its backward pass. Eager code keeps about half as many again."""
        attention = 3 * self._query_width + 4 * self._key_width
        layer = 5 * self.shape.hidden_size + attention + 3 * self.shape.intermediate_size
        copied_keys = 0 if self.path.flex else 6 * self._query_width  # see attention._LONG_TRUNK
        return int(layer * (1 if self.path.compiled else 1.5) + copied_keys)

    @property
    def _query_width(self) -> int:
        return int(self.shape.num_attention_heads * self._head_dim)

    @property
    def _key_width(self) -> int:
        return int(self.shape.num_key_value_heads * self._head_dim)

    @property
    def _head_dim(self) -> int:
        return int(getattr(self.shape, "head_dim", None) or self.shape.hidden_size // self.shape.num_attention_heads)


def plan(config: PolicyConfig, sizes: Sizes, work: Workload, free: int | None) -> Plan:
    """`free` is less the reserve. It is None on a CPU, whose plan must not vary with the load, so that runs repeat."""
    rows = min(max(work.rows, work.held_out.rows), _MAX_ROWS)
    pages = max(batch.pages(min(batch.rows, rows)) for batch in (work, work.held_out))
    if config.cache_gib:
        allowed = int(config.cache_gib * GIB) // sizes.page
        require(allowed >= work.pages(1), f"model.policy.cache_gib is too small for one row of {work.length} tokens.")
        pages = min(pages, allowed)
    if free is None:
        if not config.cache_gib:
            allowed = max(work.pages(1), _CPU_CACHE_GIB * GIB // sizes.page)
            pages = min(pages, allowed)
        tokens = config.micro_batch_tokens or max(1024, work.prompt_tokens + 512)  # rollouts share a long prompt
        return Plan(pages, rows, tokens, tokens, bool(config.gradient_checkpointing), keeps_cache=False)

    pages = pages_that_fit(sizes, work, pages, rows, free)
    usable = _FILL * free

    def tokens_that_fit(recompute: bool) -> int:
        return _most(_MAX_MICRO_BATCH, lambda tokens: sizes.updating(tokens, recompute) <= usable)

    recompute = config.gradient_checkpointing
    if recompute is None:
        least_tokens = max(work.length, config.micro_batch_tokens or 0)
        recompute = sizes.updating(least_tokens, recompute=False) > usable
    tokens = config.micro_batch_tokens or max(work.length, tokens_that_fit(recompute))
    cache_and_update = pages * sizes.page + sizes.updating(max(tokens, work.length), recompute)
    return Plan(pages, rows, _PREFILL_TOKENS, tokens, recompute, keeps_cache=cache_and_update <= usable)


def pages_that_fit(sizes: Sizes, work: Workload, wanted: int, rows: int, free: int) -> int:
    """At least one row's, so that a GPU that is too small fails, and says so."""
    fitting = _most(wanted, lambda pages: sizes.sampling(pages, rows, _PREFILL_TOKENS) <= free)
    return max(work.pages(1), fitting)


def reserve_bytes(model: Any) -> int:
    """For CUDA graphs, and for the adapter's gradient, Adam's moments and fused copies."""
    adapter_weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return int(GRAPH_BYTES + 28 * adapter_weights)


def free_bytes(device: torch.device) -> int:
    """What this process may still allocate on a GPU."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free, allowed - torch.cuda.memory_reserved(device))


def retrying(work: Callable[[], T], shrink: Callable[[], bool]) -> T:
    """Does the work again whenever it runs out of memory, for as long as `shrink` finds something to give up."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if not shrink():
                raise
        gc.collect()  # the error's frames held tensors


@contextlib.contextmanager
def advice(doing: str, remedy: str) -> Iterator[None]:
    """Turns an out-of-memory error into one line that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunStopped(f"The GPU ran out of memory while {doing}. {remedy}") from error


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to the limit that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))
