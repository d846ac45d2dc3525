"""The policy: a frozen base with a LoRA adapter, which samples through `engine` and is scored by `logprobs`."""

import logging
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.utils._triton import has_triton

from . import attention, memory, packing
from .adapter import with_lora
from .config import PolicyConfig
from .decoder import Adapter, Decoder, by_layer
from .engine import Engine
from .head import Head
from .loading import compute_dtype, has_bfloat16, load_base

log = logging.getLogger(__name__)


class Policy:
    """Not an nn.Module, so that Lightning neither casts the base nor writes it into checkpoints."""

    @memory.advice("loading", "Set model.policy.quantize to nf4, or lower model.policy.cache_gib.")
    def __init__(
        self, config: PolicyConfig, work: memory.Workload, temperature: float, device: torch.device, seed: int
    ) -> None:
        on_gpu = device.type == "cuda"
        in_bfloat16 = has_bfloat16(device) and compute_dtype(config, device) == torch.bfloat16
        self.compiled = on_gpu and config.compile and in_bfloat16 and has_triton()
        if on_gpu and config.compile and not self.compiled:
            log.info("Running without compilation or CUDA graphs, which need bfloat16 and Triton.")
        self.model = with_lora(load_base(config, device), config, seed)
        self.decoder = Decoder(self.model, work.length, self.compiled)
        self.head = Head(self.decoder.head, temperature, self.compiled)
        with torch.no_grad():
            self._start = by_layer(self.decoder.fused_adapter())
        free = memory.free_bytes(device) - memory.reserve_bytes(self.model) if on_gpu else None
        self.plan = memory.plan(config, self.decoder.config, work, self.decoder.dtype.itemsize, self.compiled, free)
        self._capacity = -(-max(self.plan.micro_batch_tokens, work.length) // 128) * 128
        self.engine = Engine(self.decoder, self.head, self.plan.cache_slots, graphs=self.compiled)

    def micro_batches(self, trees: Iterable[packing.Tree]) -> Iterator[packing.Pack]:
        return packing.pack(trees, self.plan.micro_batch_tokens, self.decoder.device)

    def logprobs(self, pack: packing.Pack) -> Tensor:
        """Of the pack's sampled tokens under the current adapter, with a gradient."""
        return self._logprobs(pack, by_layer(self.decoder.fused_adapter()), self.plan.recompute)

    @torch.no_grad()
    def start_logprobs(self, pack: packing.Pack) -> Tensor:
        """The same under the policy that training started from."""
        return self._logprobs(pack, self._start, recompute=False)

    def _logprobs(self, pack: packing.Pack, adapter: Adapter, recompute: bool) -> Tensor:
        if self.compiled:
            attend = attention.all_at_once(pack.sizes, self._capacity, self.decoder.device)
        else:
            attend = attention.branch_by_branch(pack.sizes)
        hidden = self.decoder(pack.tokens, pack.positions, adapter, attend, recompute)
        return self.head.logprobs(hidden[pack.at], pack.targets)
