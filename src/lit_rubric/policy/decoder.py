"""The forward pass that sampling and training share. It reads the weights of a peft model."""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from .compiling import over_tokens
from .layer import Layer, LayerLoRA, after_attention, before_attention, fused_parts
from .projection import LoRA

Adapter = Sequence[LayerLoRA]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values) → attended values. It alone knows which tokens belong together."""


class Decoder:
    def __init__(self, model: Any, max_length: int) -> None:
        language_model = model.get_base_model()
        self._body = language_model.model
        self.config = language_model.config
        self.head: Tensor = language_model.lm_head.weight  # [vocabulary, hidden]
        self.device, self.dtype = self.head.device, self.head.dtype
        quantized = getattr(language_model, "is_quantized", False)
        self.layers = [Layer(layer, quantized) for layer in self._body.layers]
        positions = torch.arange(max_length, device=self.device)
        cos, sin = self._body.rotary_emb(self.head, positions[None])  # it reads only the head's dtype and device
        self._cos, self._sin = cos[0, :, None], sin[0, :, None]  # [positions, 1, head_dim]
        self.compile(False)

    def compile(self, enabled: bool) -> None:
        self._before = over_tokens(before_attention, enabled)
        self._after = over_tokens(after_attention, enabled)

    def for_decoding(self, kernels: bool) -> "Decoder":
        """Shares the weights, and is faster for one token in each of a few rows."""
        decoder = copy.copy(self)
        decoder.layers = [layer.for_decoding(kernels) for layer in self.layers]
        return decoder

    def __call__(
        self, tokens: Tensor, positions: Tensor, adapter: Adapter, attend: Attend, recompute: bool = False
    ) -> Tensor:
        """[tokens] → [tokens, hidden], ready for the head."""
        cos, sin = self._cos[positions], self._sin[positions]

        def block(index: int, x: Tensor) -> Tensor:
            layer, lora = self.layers[index], adapter[index]
            attended = attend(index, *self._before(layer, lora, x, cos, sin))  # [tokens, heads, head_dim]
            return self._after(layer, lora, x, attended)

        # With a gradient from the start, the first layer can use the same compiled code as the others.
        x = self._body.embed_tokens(tokens).requires_grad_(torch.is_grad_enabled())
        for index in range(len(self.layers)):
            x = checkpoint(block, index, x, use_reentrant=False) if recompute else block(index, x)
        hidden: Tensor = self._body.norm(x)
        return hidden

    def fused_adapter(self) -> list[LoRA]:
        """peft's float32 weights as they are now, as one LoRA per projection with the layers on its first axis."""
        parts_by_layer = [fused_parts(layer) for layer in self._body.layers]
        return [self._fuse(layers) for layers in zip(*parts_by_layer, strict=True)]

    def _fuse(self, layers: Sequence[list[Any]]) -> LoRA:
        """Joins a projection's parts, such as q, k and v. `up` is block-diagonal, so each keeps its own ranks."""
        parts = [self._stack(modules) for modules in zip(*layers, strict=True)]
        edges = list(accumulate((part.up.shape[-1] for part in parts), initial=0))
        total_rank = edges[-1]
        blocks = [pad(part.up, (edges[i], total_rank - edges[i + 1])) for i, part in enumerate(parts)]
        up = torch.cat(blocks, 1)  # [layers, outputs, total rank]
        down = torch.cat([part.down for part in parts], 1)  # [layers, total rank, inputs]
        return LoRA(down.to(self.device, self.dtype), up.to(self.device, self.dtype))

    def _stack(self, modules: Sequence[Any]) -> LoRA:
        """One linear module's adapter in every layer."""
        first = modules[0]
        if not hasattr(first, "lora_A"):  # an adapter from elsewhere may leave a projection out
            return LoRA(
                down=torch.zeros((len(modules), 0, first.in_features), device=self.device),
                up=torch.zeros((len(modules), first.out_features, 0), device=self.device),
            )
        down = torch.stack([module.lora_A["default"].weight for module in modules])
        up = torch.stack([module.lora_B["default"].weight for module in modules])
        return LoRA(down, up * first.scaling["default"])


def by_layer(fused: Sequence[LoRA]) -> Adapter:
    """Views of a fused adapter, one per layer."""
    projections = [map(LoRA, lora.down.unbind(), lora.up.unbind()) for lora in fused]
    return [LayerLoRA(*layer) for layer in zip(*projections, strict=True)]
