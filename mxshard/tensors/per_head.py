"""INT8 with one float32 scale for each attention head."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.recipe import INPUTS
from mxshard.kernels import per_head as per_head_kernel
from mxshard.runtime.checks import check_dtype, check_sides, check_tensor
from mxshard.runtime.dispatch import operator, uses_triton


def _check_heads(name: str, x: Any, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    check_tensor(name, x, dtypes, device, contiguous=False, meta=True)
    shape = x.shape
    if len(shape) != 4 or shape[3] == 0:
        raise ValueError(f"{name} has shape {tuple(shape)}; view it as [batch, seq, heads, head_size > 0]")
    check_sides(name, shape)
    if x.stride(3) != 1 and shape[3] > 1 and x.numel():
        raise ValueError(f"{name} has strides {x.stride()}; the last must be 1, so that each head is contiguous")


def _check_no_overlap(out: Tensor) -> None:
    reach = 0
    for stride, side in sorted(zip(out.stride(), out.shape, strict=True)):
        if side > 1 and stride <= reach:
            raise ValueError(f"out has strides {out.stride()}, under which heads may overlap; pass a slice of a buffer")
        reach += (side - 1) * stride


def _empty_scale(x: Tensor, *_: Any) -> Tensor:
    return torch.empty(*x.shape[:3], dtype=torch.float32, device=x.device)


@operator(_empty_scale, mutates=("out",))
def _quantize_per_head(x: Tensor, out: Tensor) -> Tensor:
    if not out.is_contiguous():  # here, because a tracer's symbolic strides cannot be sorted
        _check_no_overlap(out)
    scale = _empty_scale(x)
    if uses_triton(x.device):
        per_head_kernel.quantize(x, out, scale)
        return scale
    amax = x.abs().amax(3).float()
    torch.div(amax, 127, out=scale).clamp_(min=2.0**-126).masked_fill_(amax == math.inf, math.nan)
    out.copy_((x * scale.reciprocal()[..., None]).round_().nan_to_num_(0))
    return scale.masked_fill_(amax == 0, 0)


@operator(lambda data, scale, dtype: data.new_empty(data.shape, dtype=dtype))
def _dequantize_per_head(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(data, dtype=dtype, memory_format=torch.contiguous_format)
    if uses_triton(data.device):
        per_head_kernel.dequantize(data, scale, out)
        return out
    return out.copy_(data * scale[..., None])


def quantize_per_head(x: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Casts [batch, seq, heads, head_size] to INT8, with `scale = amax / 127` for each head.

    The scale is at least 2^-126, and `data = round(x * (1 / scale))` with ties to even.

    `x` and `out` may have any strides that keep each head contiguous, as slices of a fused QKV tensor or of a cache
    do. An all-zero head gets scale 0. A head that holds NaN or Inf gets a NaN scale and zeros, and decodes to NaN.

    Returns:
        The int8 data, which is `out` if that is given, and the float32 scales, of shape [batch, seq, heads].
    """
    _check_heads("x", x, INPUTS)
    if out is None:
        out = torch.empty_like(x, dtype=torch.int8, memory_format=torch.contiguous_format)
    else:
        _check_heads("out", out, (torch.int8,), x.device)
        if out.shape != x.shape:
            raise ValueError(f"out has shape {tuple(out.shape)}; give it the shape of x, {tuple(x.shape)}")
    return out, _quantize_per_head(x, out)


def dequantize_per_head(data: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each head times its scale in float32, converted to `dtype`. `data` may be strided; the result is contiguous."""
    _check_heads("data", data, (torch.int8,))
    check_tensor("scale", scale, (torch.float32,), data.device, meta=True)
    if scale.shape != data.shape[:3]:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; pass one for each head, {tuple(data.shape[:3])}")
    check_dtype("the result", dtype)
    return _dequantize_per_head(data, scale.detach(), dtype)
