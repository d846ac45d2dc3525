"""One decoder layer over a flat run of tokens, in two halves, with attention left to the caller."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LoRA(NamedTuple):
    """A fused projection's adapter. It is never merged into the base: bfloat16 would round small updates away."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], scaled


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


class Projection:
    """Frozen linear layers that share an input, as one matrix product."""

    def __init__(self, bases: Sequence[Any]) -> None:
        self.bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        self.weight = torch.cat([base.weight for base in bases])
        for base, view in zip(bases, self.weight.split([base.out_features for base in bases]), strict=True):
            base.weight.data = view  # so that the weights stand in memory once

    def __call__(self, x: Tensor, lora: LoRA) -> Tensor:
        shift = torch.nn.functional.linear(x @ lora.down.T, lora.up, self.bias)
        # addmm rounds once, after the sum, so a shift below bfloat16's resolution still counts on average.
        return shift.addmm_(x, self.weight.T)


class QuantizedProjection:
    def __init__(self, bases: Sequence[Any]) -> None:
        self.bases = bases

    def __call__(self, x: Tensor, lora: LoRA) -> Tensor:
        return torch.addmm(torch.cat([base(x) for base in self.bases], -1), x @ lora.down.T, lora.up.T)


class Layer:
    def __init__(self, source: Any, quantized: bool) -> None:
        fuse = QuantizedProjection if quantized else Projection
        self.qkv, self.out, self.gate_up, self.down = (
            fuse([getattr(part, "base_layer", part) for part in parts]) for parts in fused_parts(source)
        )
        attention = source.self_attn
        self.head_dim = attention.head_dim
        self.heads = (attention.config.num_attention_heads, *[attention.config.num_key_value_heads] * 2)
        self.attention_norm, self.mlp_norm = source.input_layernorm, source.post_attention_layernorm
        self.q_norm, self.k_norm = (getattr(attention, name, torch.nn.Identity()) for name in ("q_norm", "k_norm"))
        self.activation = source.mlp.act_fn


def before_attention(layer: Layer, lora: LayerLoRA, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """[tokens, hidden] → queries, keys and values, each [tokens, heads, head_dim]."""
    q, k, v = layer.qkv(layer.attention_norm(x), lora.qkv).unflatten(-1, (-1, layer.head_dim)).split(layer.heads, 1)
    return _rotate(layer.q_norm(q), cos, sin), _rotate(layer.k_norm(k), cos, sin), v.contiguous()


def after_attention(layer: Layer, lora: LayerLoRA, x: Tensor, attended: Tensor) -> Tensor:
    x = x + layer.out(attended.flatten(1), lora.out)
    gate, up = layer.gate_up(layer.mlp_norm(x), lora.gate_up).chunk(2, -1)
    return x + layer.down(layer.activation(gate) * up, lora.down)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
