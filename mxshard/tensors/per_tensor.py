"""FP8 with one float32 scale for a whole tensor, which may be cut across ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.formats.format import ELEMENTS
from mxshard.formats.recipe import DEFAULT, check_element
from mxshard.kernels import per_tensor as per_tensor_kernel
from mxshard.runtime.agreement import agree_through_store
from mxshard.runtime.checks import check_dtype, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import reference
from mxshard.tensors.ops import recipe_of
from mxshard.tensors.windows import WINDOW

_LARGEST_SCALE = 2.0**127


def _scalar(x: Tensor, *_: object) -> Tensor:
    return torch.empty((), dtype=torch.float32, device=x.device)


def _empty_cast(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x, dtype=torch.uint8, memory_format=torch.contiguous_format), _scalar(x)


def _encode(x: Tensor, scale: Tensor, element: torch.dtype) -> tuple[Tensor, Tensor]:
    data, _ = _empty_cast(x)
    for piece, codes in zip(x.view(-1).split(WINDOW), data.view(-1).split(WINDOW), strict=True):
        codes.copy_(reference.encode(piece.float() * scale, element))
    return data, scale.reciprocal()


def scale_for(amax: Tensor, element: torch.dtype) -> Tensor:
    """The scale that takes `amax` to the largest element."""
    scale = torch.full_like(amax, torch.finfo(element).max).div_(amax).clamp_(max=_LARGEST_SCALE)
    return scale.masked_fill_(amax == 0, 1).masked_fill_(amax == math.inf, math.nan)


@operator(_scalar)
def joint_amax(x: Tensor, others: Sequence[Tensor]) -> Tensor:
    amax = torch.zeros((), dtype=torch.float32, device=x.device)
    for each in (x, *others):
        if uses_triton(x.device):
            per_tensor_kernel.measure(each, amax, DEFAULT)
        elif each.numel():
            torch.maximum(amax, torch.maximum(each.amax(), -each.amin()), out=amax).abs_()
    return amax


@operator(_empty_cast)
def _cast_to_amax(x: Tensor, amax: Tensor, element: torch.dtype) -> tuple[Tensor, Tensor]:
    """Data bytes and `scale_inv`, under the scale that takes `amax` to the largest element."""
    if uses_triton(x.device):
        data, scale_inv = _empty_cast(x)
        per_tensor_kernel.quantize(x, None, data, scale_inv, amax, recipe_of(DEFAULT.planes, element))
        return data, scale_inv
    return _encode(x, scale_for(amax, element), element)


@operator(lambda x, scale, element: (*_empty_cast(x), _scalar(x)))
def _cast_with_scale(x: Tensor, scale: Tensor, element: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Data bytes, `scale_inv` and amax."""
    if uses_triton(x.device):
        data, scale_inv = _empty_cast(x)
        amax = torch.zeros((), dtype=torch.float32, device=x.device)
        per_tensor_kernel.quantize(x, scale, data, scale_inv, amax, recipe_of(DEFAULT.planes, element))
        return data, scale_inv, amax
    return *_encode(x, scale.view(()), element), joint_amax(x, ())


@operator(lambda data, scale_inv, element, dtype: data.new_empty(data.shape, dtype=dtype))
def _dequantize_per_tensor(data: Tensor, scale_inv: Tensor, element: torch.dtype, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(data, dtype=dtype, memory_format=torch.contiguous_format)
    if uses_triton(data.device):
        per_tensor_kernel.dequantize(data, scale_inv, out, recipe_of(DEFAULT.planes, element))
        return out
    return out.copy_(data.view(element).float().mul_(scale_inv.view(())))


def _check_scalar(name: str, value: Any, device: torch.device) -> None:
    check_tensor(name, value, (torch.float32,), device, meta=True)
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; pass a tensor of one element")


def _check(x: Any, scale: Any, element: Any) -> None:
    check_tensor("x", x, meta=True)
    check_element(element)
    if isinstance(scale, (int, float, np.floating)) and not isinstance(scale, bool):
        if not 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE:
            raise ValueError(f"scale must be between 2^-127 and 2^127, or None to compute one; got {scale}")
    elif scale is not None:
        _check_scalar("scale", scale, x.device)


def _describe(comm: Comm, x: Any, scale: Any, element: Any) -> str:
    _check(x, scale, element)
    comm.check_device("x", x.device)
    return f"{element} on {x.device.type} with {'no' if scale is None else 'a'} scale"


def quantize_per_tensor(
    x: Tensor,
    scale: Tensor | float | None = None,
    element: torch.dtype = torch.float8_e4m3fn,
    group: dist.ProcessGroup | None = None,
    *,
    check: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Casts a contiguous tensor of any shape to FP8 as `x * scale`, without waiting for the device.

    The FP32 product is rounded to nearest-even, saturating, and NaN becomes 0x7F.

    Args:
        scale: A number, or one float32 on the device of `x`; the same pass then records amax, for delayed scaling.
            With None it is the element's largest value over amax, which takes a second pass. That is at most
            2^127; 1 if amax is 0; and NaN if amax is not finite. In compiled code, pass a changing one as a tensor.
        group: Ranks that each pass a shard of one tensor, empty or not, and get the amax of the whole. None means
            this tensor alone, even in a distributed job: pass `torch.distributed.group.WORLD` for all ranks.
        check: With a group, compares the ranks' arguments first, as `all_reduce_amax` does.

    Returns:
        `(data, scale_inv, amax)`: FP8 in the shape of `x`, and two float32 scalars. A NaN in `x` makes amax NaN.
    """
    comm = None if group is None else Comm(group)
    if comm is None:
        _check(x, scale, element)
    else:
        agree_through_store(comm, partial(_describe, comm, x, scale, element), check)
    if scale is None:
        amax = joint_amax(x, ())
    else:
        given = scale if isinstance(scale, Tensor) else x.new_full((), float(scale), dtype=torch.float32)
        data, scale_inv, amax = _cast_with_scale(x, given.detach() if given.requires_grad else given, element)
    if comm is not None:
        comm.max(amax.view(1).view(torch.int32))
    if scale is None:
        data, scale_inv = _cast_to_amax(x, amax, element)
    return data.view(element), scale_inv, amax


def dequantize_per_tensor(data: Tensor, scale_inv: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`data * scale_inv` in float32, converted to `dtype`."""
    check_tensor("data", data, ELEMENTS, meta=True)
    _check_scalar("scale_inv", scale_inv, data.device)
    check_dtype("the result", dtype)
    return _dequantize_per_tensor(data.view(torch.uint8), scale_inv.detach(), data.dtype, dtype)
