"""The policy: a frozen base with a LoRA adapter, which generates tokens and scores them."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from . import attention, flex, memory, packing
from .adapter import with_lora
from .config import PolicyConfig
from .decoder import Adapter, Decoder, by_layer
from .engine import Engine
from .head import Head
from .loading import load_base
from .path import PLAIN, Path
from .protocols import Completion, Generation, PromptGroup, ScoredTokens
from .sampler import Sampler
from .scaling import LossScale

T = TypeVar("T")

log = logging.getLogger(__name__)

TO_SAVE_MEMORY = "Set model.policy.quantize to nf4, or lower model.max_new_tokens or model.max_prompt_tokens."
LEAST_TOKENS = 192
"""Any policy takes a prompt and an answer of this length each, whatever its run needs, for the self-test's sake."""


class Policy:
    """A `TokenGenerator` and a `TokenScorer`.

    It is not an nn.Module, so that Lightning neither casts the base nor writes it into checkpoints.
    It starts on the plain path. `self_test.choose_path` moves it to the fast one.
    """

    @memory.advice("loading", "Set model.policy.quantize to nf4, or name a smaller model.")
    def __init__(
        self, config: PolicyConfig, work: memory.Workload, temperature: float, device: torch.device, seed: int
    ) -> None:
        self.config, self.work, self.temperature = config, work, temperature
        self._limits = replace(
            work, prompt_tokens=max(work.prompt_tokens, LEAST_TOKENS), new_tokens=max(work.new_tokens, LEAST_TOKENS)
        )
        self.model = with_lora(load_base(config, device), config, seed)
        self.decoder = Decoder(self.model, self._limits.length)
        self.device = self.decoder.device
        self.loss_scale = LossScale(enabled=self.decoder.dtype == torch.float16)
        with torch.no_grad():
            self._reference = by_layer(self.decoder.fused_adapter())
        self._free: int | None = None
        if device.type == "cuda":
            self._free = memory.free_bytes(device) - memory.reserve_bytes(self.model)
        self.take(PLAIN)

    def take(self, path: Path) -> None:
        self.path = path
        self.decoder.compile(path.compiled)
        self.head = Head(self.decoder.head, self.temperature, path.compiled)
        self._flex = flex.TreeAttention(path.compiled) if path.flex else None
        if path.kernels:
            from .kernels.engine import KernelEngine

            self.engine: Engine = KernelEngine(self.decoder, self.head, self._limits, path.graphs)
        else:
            self.engine = Engine(self.decoder, self.head)
        self.sizes = memory.Sizes(self.decoder.config, self.engine.cache.stored.itemsize, path)
        self.plan = memory.plan(self.config, self.sizes, self.work, self._free)

    # The two protocols, which say what these do.

    @contextlib.contextmanager
    def generate(self, groups: Sequence[Sequence[Completion]], pause_on: Collection[int]) -> Iterator[Generation]:
        with memory.advice("sampling", TO_SAVE_MEMORY), Sampler(self, groups, pause_on) as sampler:
            yield sampler

    @property
    def on_fast_path(self) -> bool:
        return self.path != PLAIN

    def score(self, groups: Sequence[PromptGroup], with_reference: bool = False) -> Iterator[ScoredTokens]:
        for pack in self.micro_batches(groups):
            # First, while no activations are held for a backward pass.
            ref_logprobs = self.ref_logprobs(pack) if with_reference else None
            yield ScoredTokens(pack.episode, self.logprobs(pack), pack.sampler_logprobs, ref_logprobs)

    @memory.advice("updating", TO_SAVE_MEMORY)
    def with_grad(self, backward: Callable[[float], T]) -> T:
        return memory.retrying(lambda: self.loss_scale.backward(self.model, backward), self.shrink_updating)

    @memory.advice("evaluating", TO_SAVE_MEMORY)
    def without_grad(self, forward: Callable[[], T]) -> T:
        with torch.no_grad():
            return memory.retrying(forward, self.shrink_updating)

    # Scoring, one micro-batch at a time.

    def micro_batches(self, groups: Sequence[PromptGroup]) -> Iterator[packing.Pack]:
        multiple = flex.PACK_MULTIPLE if self._flex else 1
        return packing.pack(groups, self.plan.micro_batch_tokens, self.device, multiple)

    def logprobs(self, pack: packing.Pack) -> Tensor:
        """Of the pack's sampled tokens under the current adapter, with a gradient."""
        return self._logprobs(pack, by_layer(self.decoder.fused_adapter()), self.plan.recompute)

    @torch.no_grad()
    def ref_logprobs(self, pack: packing.Pack) -> Tensor:
        """The same under the policy that training started from."""
        return self._logprobs(pack, self._reference, recompute=False)

    def _logprobs(self, pack: packing.Pack, adapter: Adapter, recompute: bool) -> Tensor:
        attend = self._flex(pack.sizes, self.device) if self._flex else attention.branch_by_branch(pack.sizes)
        hidden = self.decoder(pack.tokens, pack.positions, adapter, attend, recompute)  # [tokens, hidden]
        predicting = hidden.index_select(0, pack.predicted_at)  # [sampled tokens, hidden]
        return self.head.logprobs(predicting, pack.targets)

    # Memory, which sampling and the update take in turns.

    def allocate_cache(self, wanted_pages: int) -> None:
        self.release_cache()
        pages = max(self.work.pages(1), min(wanted_pages, self.plan.cache_pages))
        if self.device.type == "cuda" and not self.plan.keeps_cache:
            self.model.zero_grad()  # gradients would pin the far larger blocks that they were cut from
            # A local judge may have taken some since the plan was made.
            free = memory.free_bytes(self.device) - memory.GRAPH_BYTES // 2
            pages = memory.pages_that_fit(self.sizes, self.work, pages, self.plan.rows, free)
        self.engine.cache.allocate(max(pages, self.engine.cache.pages))

    def release_cache(self) -> None:
        if not self.plan.keeps_cache:
            self.engine.cache.release()
            torch.cuda.empty_cache()  # or small tensors that live on would pin the cache's memory, in pieces

    def shrink_sampling(self) -> bool:
        """After running out of memory. False if there is nothing left to give up."""
        held = self.engine.cache.pages or self.plan.cache_pages
        plan = replace(self.plan, cache_pages=held).with_less_for_sampling(self.work)
        cache_gib = plan.cache_pages * self.sizes.page / memory.GIB
        return self._shrink_to(plan, f"sampling; going on with at most {plan.rows} rows in {cache_gib:.1f} GiB")

    def shrink_updating(self) -> bool:
        may_recompute = self.config.gradient_checkpointing is not False
        plan = self.plan.with_less_for_updating(self.work, may_recompute)
        return self._shrink_to(plan, f"updating; going on with {plan.micro_batches}")

    def _shrink_to(self, plan: memory.Plan, outcome: str) -> bool:
        if plan == self.plan:
            return False
        log.info("The GPU ran out of memory while %s.", outcome)
        self.plan = plan
        self.release_cache()
        return True
