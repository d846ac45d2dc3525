"""One decoder layer over a flat run of tokens, in two halves, with attention left to the caller."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .projection import AnyProjection, LoRA, Projection, QuantizedProjection


class LayerLoRA(NamedTuple):
    qkv: LoRA
    out: LoRA
    gate_up: LoRA
    down: LoRA


def fused_parts(layer: Any) -> tuple[list[Any], ...]:
    """A transformers layer's linear modules, grouped by the input that they share, in LayerLoRA's order."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]


class Layer:
    qkv: AnyProjection
    out: AnyProjection
    gate_up: AnyProjection
    down: AnyProjection

    def __init__(self, source: Any, quantized: bool) -> None:
        self._projections = [_fuse(parts, quantized) for parts in fused_parts(source)]
        self.qkv, self.out, self.gate_up, self.down = self._projections
        attention = source.self_attn
        self.head_dim = attention.head_dim
        key_heads = attention.config.num_key_value_heads
        self.heads = (attention.config.num_attention_heads, key_heads, key_heads)  # of queries, keys and values
        self.attention_norm, self.mlp_norm = source.input_layernorm, source.post_attention_layernorm
        self.q_norm = getattr(attention, "q_norm", torch.nn.Identity())
        self.k_norm = getattr(attention, "k_norm", torch.nn.Identity())
        self.activation = source.mlp.act_fn

    def room_for(self, lora: LayerLoRA) -> LayerLoRA:
        """Where the sampler keeps its copy of such an adapter."""
        return LayerLoRA(*(projection.room_for(part) for projection, part in zip(self._projections, lora, strict=True)))

    def for_decoding(self, kernels: bool) -> "Layer":
        layer = copy.copy(self)
        layer.qkv, layer.out, layer.gate_up, layer.down = (p.for_decoding(kernels) for p in self._projections)
        return layer


def before_attention(layer: Layer, lora: LayerLoRA, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """[tokens, hidden] → queries, keys and values, each [tokens, heads, head_dim]."""
    qkv = layer.qkv(layer.attention_norm(x), lora.qkv)  # [tokens, all heads × head_dim]
    q, k, v = qkv.unflatten(-1, (-1, layer.head_dim)).split(layer.heads, 1)
    return _rotate(layer.q_norm(q), cos, sin), _rotate(layer.k_norm(k), cos, sin), v.contiguous()


def after_attention(layer: Layer, lora: LayerLoRA, x: Tensor, attended: Tensor) -> Tensor:
    """[tokens, hidden], [tokens, heads, head_dim] → [tokens, hidden]."""
    x = x + layer.out(attended.flatten(1), lora.out)
    gate, up = layer.gate_up(layer.mlp_norm(x), lora.gate_up).chunk(2, -1)
    return x + layer.down(layer.activation(gate) * up, lora.down)


def _fuse(parts: list[Any], quantized: bool) -> Projection | QuantizedProjection:
    bases = [getattr(part, "base_layer", part) for part in parts]
    if quantized:
        return QuantizedProjection(bases)
    return Projection(bases, rank=sum(part.r["default"] for part in parts if hasattr(part, "lora_A")))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
