"""A residual sum with its RMS norm, and their derivative. Each leaves its result in the forms that a product reads.

A program holds a whole token in registers. Any pointer but the first may be None.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.layers import Norm
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats, turns
from mxshard.kernels.launcher import Prepared, format_of
from mxshard.kernels.products.tokens import store_scale, store_values

_COLUMNS_OF_A_WARP = 1024
_MOST_WARPS = 16  # with more, a thread has only 64 registers
_SUMMED_AT_ONCE = 128, 32


@triton.jit
def load_values(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return formats.widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def _store_row(
    y: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    col: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    if values is not None:
        store_values(values + token * width + col, y, col < width, FORMAT)
    if codes is not None:
        factor = store_scale(scales + token, tl.max(formats.magnitude(y)), FORMAT)
        store_values(codes + token * width + col, y * factor, col < width, FORMAT)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    factor: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`summed` is x + factor * delta. Its rounded value is normalized, as it will be in the backward pass."""
    token = tl.program_id(0).to(tl.int64)
    col = tl.max_contiguous(tl.arange(0, BLOCK), AT_ONCE)
    place, is_inside = token * width + col, col < width
    y = load_values(x + place, is_inside)
    if delta is not None:
        y = formats.narrow(y + factor * load_values(delta + place, is_inside), summed.dtype.element_ty, FORMAT.native)
        tl.store(summed + place, y, is_inside)
        y = formats.widen(y)
    if weight is not None:
        y = y * tl.rsqrt(tl.sum(y * y) / width + eps) * (load_values(weight + col, is_inside) + offset)
    _store_row(y, values, codes, scales, token, col, width, FORMAT)


@triton.jit(do_not_specialize=["tokens"])
def norm_derivative_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    summed: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    weight_grads: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    factor: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`summed` is the gradient of x plus `residual`, and the other forms are that times `factor`.

    The programs take the tokens in turn, and each leaves its part of the weight's gradient in a row of `weight_grads`.
    """
    col = tl.max_contiguous(tl.arange(0, BLOCK), AT_ONCE)
    is_inside = col < width
    of_weight = tl.zeros((BLOCK,), tl.float32)
    if weight is not None:
        gain = tl.load(weight + col, is_inside, other=0.0)
    for token in tl.range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0), num_stages=STAGES):
        place = token * width + col
        y = load_values(grad + place, is_inside)
        if residual is not None:
            passing = tl.load(residual + place, is_inside, other=0.0)
        if weight is not None:
            unit = load_values(x + place, is_inside)
            inverse = tl.rsqrt(tl.sum(unit * unit) / width + eps)
            unit *= inverse
            of_weight += y * unit
            y *= formats.widen(gain) + offset
            y = (y - unit * (tl.sum(y * unit) / width)) * inverse
        if residual is not None:
            y += formats.widen(passing)
        if summed is not None:
            store_values(summed + place, y, is_inside, FORMAT)
        _store_row(y * factor, values, codes, scales, token, col, width, FORMAT)
    if weight_grads is not None:
        tl.store(weight_grads + tl.program_id(0) * width + col, of_weight, is_inside)


@functools.cache
def norm_launch(
    is_derivative: bool, device: torch.device, width: int, norm: Norm | None, factor: float, *forms: Any
) -> Prepared:
    """`forms` tell apart the calls whose buffers differ."""
    block = max(triton.next_power_of_2(width), 16)
    numbers = map(float, (*(norm or (0, 0)), factor))
    # A thread holds the same columns of every buffer, so that no row passes through shared memory.
    at_once = 4 if torch.float32 in forms else 8
    constants: dict[str, Any] = {"FORMAT": format_of(SQUARE, device), "BLOCK": block, "AT_ONCE": at_once}
    warps = min(max(block // _COLUMNS_OF_A_WARP, 1), _MOST_WARPS)
    if not is_derivative:
        return Prepared(norm_kernel, (), device, width, *numbers, **constants, warps=warps)
    constants["STAGES"] = turns.stages_for(device, 3 * block * (4 if torch.float32 in forms else 2))
    grid = (turns.one_wave(device, warps, 8),)
    return Prepared(norm_derivative_kernel, grid, device, width, *numbers, **constants, warps=warps)


@triton.jit(do_not_specialize=["rows"])
def sum_parts_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adds the rows that the programs of a derivative have left, in a fixed order."""
    col = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    top = rows * 0
    while top < rows:
        row = top + tl.arange(0, HEIGHT)[:, None]
        sums += tl.load(parts + row * width + col[None, :], (row < rows) & (col[None, :] < width), other=0.0)
        top += HEIGHT
    store_values(out + col, tl.sum(sums, 0), col < width, FORMAT)


@functools.cache
def sum_launch(device: torch.device, width: int, dtype: torch.dtype) -> Prepared:
    height, columns = _SUMMED_AT_ONCE
    constants: dict[str, Any] = {"FORMAT": format_of(SQUARE, device), "HEIGHT": height, "WIDTH": columns}
    return Prepared(sum_parts_kernel, (triton.cdiv(width, columns),), device, width, **constants, warps=8)
