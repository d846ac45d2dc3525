"""Frozen linear layers that share an input, as one matrix product, with their adapter."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ..errors import require

_ALIGNMENT = 16  # a GPU's fast matrix products need sizes that are multiples of this
_CPU_LANES = 8  # and a CPU's are up to twice as fast for a multiple of this many rows
_FEW_ROWS = 32
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class LoRA(NamedTuple):
    """A fused projection's adapter. It is never merged into the base: bfloat16 would round small updates away."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], scaled


class Projection:
    def __init__(self, bases: Sequence[Any], rank: int) -> None:
        first = bases[0]
        sizes = [base.out_features for base in bases]
        self.bias = None if first.bias is None else torch.cat([base.bias for base in bases])
        aligned_rank = rank + -rank % _ALIGNMENT
        spare_rows = first.weight.new_zeros(aligned_rank, first.in_features)
        self.stacked = torch.cat([*(base.weight for base in bases), spare_rows])
        """The weight, and below it the sampler's copy of the adapter's `down`."""
        self.weight = self.stacked[: sum(sizes)]  # [outputs, inputs]
        for base, view in zip(bases, self.weight.split(sizes), strict=True):
            base.weight.data = view  # so that the weights stand in memory once

    def __call__(self, x: Tensor, lora: LoRA) -> Tensor:
        shift = linear(x @ lora.down.T, lora.up, self.bias)  # [tokens, outputs]
        # addmm rounds once, after the sum, so a shift below bfloat16's resolution still counts on average.
        return shift.addmm_(x, self.weight.T)

    def room_for(self, lora: LoRA) -> LoRA:
        """Where the sampler keeps its copy of such an adapter."""
        spare_rows = self.stacked[len(self.weight) :]
        return LoRA(spare_rows[: len(lora.down)], torch.empty_like(lora.up))

    def for_decoding(self, kernels: bool) -> "AnyProjection":
        """The same result, computed in the way that is fastest for a few rows."""
        return StackedProjection(self) if kernels else WeightFirstProjection(self)


class StackedProjection:
    """Two products in place of three. It reads the adapter's `down` from `room_for`."""

    def __init__(self, source: Projection) -> None:
        from .kernels.lora import stacked_projection

        self.stacked, self.bias, self._project = source.stacked, source.bias, stacked_projection

    def __call__(self, x: Tensor, lora: LoRA) -> Tensor:
        result: Tensor = self._project(x, self.stacked, lora.up)
        return result if self.bias is None else result + self.bias


class WeightFirstProjection:
    def __init__(self, source: Projection) -> None:
        self.weight, self.bias = source.weight, source.bias

    def __call__(self, x: Tensor, lora: LoRA) -> Tensor:
        shift = lora.up @ (lora.down @ x.T)  # [outputs, rows]
        if self.bias is not None:
            shift += self.bias[:, None]
        return weight_first(self.weight, x, shift).T.contiguous()


def weight_first(weight: Tensor, x: Tensor, shift: Tensor | None = None) -> Tensor:
    """weight · xᵀ + shift, for a few rows on a CPU, which copies a product's right operand into a layout of its own."""
    if not (x.is_cpu and x.dtype == torch.float32 and _HAS_ONEDNN) or torch.compiler.is_compiling():
        return weight @ x.T if shift is None else shift.addmm_(weight, x.T)
    rows = len(x)
    padded = pad(x, (0, 0, 0, -rows % _CPU_LANES))
    if rows <= _FEW_ROWS:  # torch calls oneDNN by itself only in 16 bits, and its float32 library copies both operands
        product: Tensor = torch.ops.mkldnn._linear_pointwise(weight, padded, None, "none", [], "")
    else:
        product = weight @ padded.T
    return product[:, :rows] if shift is None else shift.add_(product[:, :rows])


class QuantizedProjection:
    def __init__(self, bases: Sequence[Any]) -> None:
        import bitsandbytes

        self._matmul = bitsandbytes.matmul_4bit  # type: ignore[attr-defined]
        self.bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        weights = [base.weight for base in bases]
        states = [weight.quant_state for weight in weights]
        # Each block of weights has its own scale, so matrices of whole blocks can be joined as they are.
        require(all(s.shape.numel() % s.blocksize == 0 for s in states), "This model's widths do not suit nf4.")
        self.packed = torch.cat([weight.data for weight in weights])
        self.state = copy.copy(states[0])
        self.state.absmax = torch.cat([state.absmax for state in states])
        self.state.shape = torch.Size([sum(base.out_features for base in bases), bases[0].in_features])
        # So that the weights and their scales stand in memory once.
        for weight, view in zip(weights, self.packed.split([len(weight) for weight in weights]), strict=True):
            weight.data = view
        for state, view in zip(states, self.state.absmax.split([len(s.absmax) for s in states]), strict=True):
            state.absmax = view

    def __call__(self, x: Tensor, lora: LoRA) -> Tensor:
        base = self._matmul(x, self.packed, self.state, bias=self.bias)
        return torch.addmm(base, x @ lora.down.T, lora.up.T)

    def room_for(self, lora: LoRA) -> LoRA:
        return LoRA(torch.empty_like(lora.down), torch.empty_like(lora.up))

    def for_decoding(self, kernels: bool) -> "AnyProjection":
        return self


AnyProjection = Projection | StackedProjection | WeightFirstProjection | QuantizedProjection
