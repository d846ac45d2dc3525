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
        self.head: Tensor = language_model.lm_head.weight
        self.device, self.dtype = self.head.device, self.head.dtype
        quantized = getattr(language_model, "is_quantized", False)
        self.layers = [Layer(layer, quantized) for layer in self._body.layers]
        positions = torch.arange(max_length, device=self.device)
        self._cos, self._sin = (table[0, :, None] for table in self._body.rotary_emb(self.head, positions[None]))
        self.compile(False)

    def compile(self, enabled: bool) -> None:
        self._before, self._after = over_tokens(before_attention, enabled), over_tokens(after_attention, enabled)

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
            return self._after(layer, lora, x, attend(index, *self._before(layer, lora, x, cos, sin)))

        # With a gradient from the start, the first layer can use the same compiled code as the others.
        x = self._body.embed_tokens(tokens).requires_grad_(torch.is_grad_enabled())
        for index in range(len(self.layers)):
            x = checkpoint(block, index, x, use_reentrant=False) if recompute else block(index, x)
        hidden: Tensor = self._body.norm(x)
        return hidden

    def fused_adapter(self) -> list[LoRA]:
        """peft's float32 weights as they are now, as one LoRA per projection with the layers on its first axis."""
        return [self._fuse(layers) for layers in zip(*map(fused_parts, self._body.layers), strict=True)]

    def _fuse(self, layers: Sequence[list[Any]]) -> LoRA:
        downs, ups = zip(*(self._stack(part) for part in zip(*layers, strict=True)), strict=True)
        edges = list(accumulate((up.shape[-1] for up in ups), initial=0))
        diagonal = torch.cat([pad(up, (edges[i], edges[-1] - edges[i + 1])) for i, up in enumerate(ups)], 1)
        return LoRA(torch.cat(downs, 1).to(self.device, self.dtype), diagonal.to(self.device, self.dtype))

    def _stack(self, modules: Sequence[Any]) -> LoRA:
        first = modules[0]
        if not hasattr(first, "lora_A"):  # an adapter from elsewhere may leave a projection out
            shapes = (len(modules), 0, first.in_features), (len(modules), first.out_features, 0)
            return LoRA(*(torch.zeros(shape, device=self.device) for shape in shapes))
        down = torch.stack([module.lora_A["default"].weight for module in modules])
        up = torch.stack([module.lora_B["default"].weight for module in modules])
        return LoRA(down, up * first.scaling["default"])


def by_layer(fused: Sequence[LoRA]) -> Adapter:
    """Views of a fused adapter, one per layer."""
    projections = [map(LoRA, lora.down.unbind(), lora.up.unbind()) for lora in fused]
    return [LayerLoRA(*layer) for layer in zip(*projections, strict=True)]
