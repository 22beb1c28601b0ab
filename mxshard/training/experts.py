"""A stack of experts on FP8 tensor cores, with its derivative."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mxshard.formats.ranges import round_up
from mxshard.tensors import grouped, operands
from mxshard.training.linear import check_first_derivative
from mxshard.training.products import E4M3, Casts, Operand, amax_of

if TYPE_CHECKING:
    from mxshard.training.plane_weight import PlaneWeight


def _padded_groups(ends: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Pads each expert's tokens to a positive multiple of 16, without waiting for the device.

    Returns the new ends, and for each padded row its token, or -1.
    """
    counts = ends - torch.nn.functional.pad(ends[:-1], (1, 0))
    padded_counts = round_up(counts, 16).clamp(min=16)
    padded_ends = padded_counts.cumsum(0, dtype=torch.int32)
    rows = torch.arange(round_up(tokens, 16) + 16 * ends.shape[0], dtype=torch.int32, device=ends.device)
    expert = torch.searchsorted(padded_ends, rows, right=True).clamp(max=ends.shape[0] - 1)
    place = rows - (padded_ends - padded_counts)[expert]
    return padded_ends, torch.where(place < counts[expert], (ends - counts)[expert] + place, -1)


def _cast(x: Tensor, token_of_row: Tensor) -> Casts:
    """Rows of `x` beyond the last expert's may hold anything, so the scale comes from the padded copy."""
    padded = torch.where(token_of_row[:, None] >= 0, x.index_select(0, token_of_row.clamp(min=0)), 0)
    amax = amax_of(padded)
    plain, _, scale = operands.cast_operand(x.contiguous(), amax, E4M3, True, False)
    _, transposed, _ = operands.cast_operand(padded, amax, E4M3, False, True)
    return Casts(Operand(plain, scale), Operand(transposed, scale))


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: PlaneWeight, ends: Tensor) -> Tensor:
        padded_ends, token_of_row = _padded_groups(ends, x.shape[0])
        casts = _cast(x, token_of_row)
        ctx.save_for_backward(ends, padded_ends, token_of_row, *casts.over_tokens, *weight.bytes())
        ctx.in_dim, ctx.dtype = int(weight.is_transposed), x.dtype
        return grouped.multiply_by_stack(*casts.over_features, *weight.bytes(), ctx.in_dim, ends, True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        check_first_derivative()
        ends, padded_ends, token_of_row, x, x_scale, *weight = ctx.saved_tensors
        casts, grad_x, grad_weight = _cast(grad, token_of_row), None, None
        if ctx.needs_input_grad[0]:
            grad_x = grouped.multiply_by_stack(*casts.over_features, *weight, 1 - ctx.in_dim, ends, False).to(ctx.dtype)
        if ctx.needs_input_grad[1]:
            factors = (*casts.over_tokens, x, x_scale) if ctx.in_dim else (x, x_scale, *casts.over_tokens)
            as_stored = grouped.multiply_groups(*factors, padded_ends).to(ctx.dtype)
            grad_weight = as_stored.transpose(1, 2) if ctx.in_dim else as_stored
        return grad_x, grad_weight, None


def experts(x: Tensor, weight: PlaneWeight, ends: Tensor) -> Tensor:
    """`torch._grouped_mm` of [tokens, in] and [experts, in, out]. The caller has checked the arguments."""
    return _Experts.apply(x, weight, ends)
