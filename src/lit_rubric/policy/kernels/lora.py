"""A projection and its adapter in two matrix products, for decoding, where each launch counts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _OUTPUTS, _RANKS = 32, 64, 16


@torch.library.custom_op("lit_rubric::stacked_projection", mutates_args=())
def stacked_projection(x: Tensor, stacked: Tensor, up: Tensor) -> Tensor:
    """`stacked` is the base weight with the adapter's `down` below it, so that one product gives both results.

    They stay in float32 until the adapter's shift is added, which rounding would otherwise erase while it is small.
    """
    rows, (outputs, rank) = len(x), up.shape
    both = torch.mm(x, stacked.T, out_dtype=torch.float32)  # [rows, outputs + rank and padding]
    result = x.new_empty(rows, outputs)
    grid = triton.cdiv(outputs, _OUTPUTS), triton.cdiv(rows, _ROWS)
    _add_shift[grid](both, up.contiguous(), result, rows, len(stacked), outputs, rank, _ROWS, _OUTPUTS, _RANKS)
    return result


@stacked_projection.register_fake
def _(x: Tensor, stacked: Tensor, up: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], up.shape[0])


@triton.jit(do_not_specialize=["rows"])
def _add_shift(
    both: tl.tensor,
    up: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    outputs: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    in_use = (row < rows) & (output < outputs)
    total = tl.load(both + row * width + output, in_use, 0.0)
    for first in tl.static_range(0, RANK, RANKS):
        rank = first + tl.arange(0, RANKS)
        low_rank = tl.load(both + row * width + outputs + rank[None, :], (row < rows) & (rank[None, :] < RANK), 0.0)
        weights = tl.load(up + output * RANK + rank[:, None], (output < outputs) & (rank[:, None] < RANK), 0.0)
        total += tl.dot(low_rank.to(weights.dtype), weights)
    tl.store(result + row * outputs + output, total.to(result.dtype.element_ty), in_use)
