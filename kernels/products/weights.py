"""A weight under one scale, as a GEMM reads it."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div
from mxshard.kernels import formats
from mxshard.kernels.launcher import Prepared
from mxshard.kernels.products.tiles import SHAPES, rows_to_transpose, store_tile, tiled_launch, transposed


@triton.jit
def _ratio(byte: tl.tensor, largest: tl.tensor) -> tl.tensor:
    return formats.as_float(tl.maximum(127 + byte.to(tl.int32) - (formats.as_bits(largest) >> 23), 0) << 23)


@triton.jit
def shift_codes(code: tl.tensor, byte: tl.tensor, largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A tile of codes, moved from the scale `byte` of each 32 columns to the scale `largest`."""
    factor = _ratio(byte, largest)
    x = tl.reshape(formats.decode(code, FORMAT), (code.shape[0], code.shape[1] // 32, 32)) * factor[:, :, None]
    return formats.encode(tl.reshape(x, code.shape), FORMAT)


@triton.jit(do_not_specialize_on_alignment=["a_grid", "a_largest", "b_grid", "b_largest"])
def shift_weights_kernel(
    a: tl.tensor,
    a_grid: tl.tensor,
    a_largest: tl.tensor,
    b: tl.tensor,
    b_grid: tl.tensor,
    b_largest: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    above: tl.tensor,
    all_rows: tl.tensor,
    TRANSPOSE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One weight, or two below each other. Without grids they are plain values, which are cast first, and `largest`
    is a magnitude.

    They go below the first `above` of the result's `all_rows` rows.
    With `groups`, `a` is a stack whose matrices each have a largest scale byte. Those with no rows are left out.
    """
    if groups is not None:
        matrix = tl.program_id(2).to(tl.int64)
        if tl.load(groups + 4 * matrix) == tl.load(groups + 4 * matrix + 1):
            return
        a, out = a + matrix * rows * cols, out + matrix * rows * cols
        a_grid += matrix * tl.cdiv(rows, 32) * tl.cdiv(cols, 32)
    part, across = tl.program_id(1), tl.cdiv(cols, WIDTH)
    top, left = tl.program_id(0) // across * HEIGHT, tl.program_id(0) % across * WIDTH
    IS_REORDERED: tl.constexpr = TRANSPOSE and a_grid is not None  # a cast needs its blocks whole
    row = top + (rows_to_transpose(HEIGHT) if IS_REORDERED else tl.arange(0, HEIGHT)[:, None])
    col = tl.max_contiguous(left + tl.arange(0, WIDTH), VECTOR)[None, :]
    x = tl.load((a if part == 0 else b) + row.to(tl.int64) * cols + col, (row < rows) & (col < cols), other=0)
    if groups is None:
        largest = tl.maximum(formats.magnitude(tl.load(a_largest)), formats.magnitude(tl.load(b_largest)))
        scale = formats.as_float(largest)
    else:
        scale = formats.scale_value(tl.load(a_largest + matrix).to(tl.int32))
    if a_grid is None:
        scale = formats.scale_value(formats.choose_scale(scale, FORMAT)[0].to(tl.int32))
        blocks = tl.reshape(formats.widen(x), (HEIGHT // 32, 32, WIDTH // 32, 32 // VECTOR, VECTOR))
        amax = formats.amax(blocks, 4, FORMAT.native)  # inside each thread first, so that threads exchange little
        amax = formats.amax(formats.amax(amax, 1, FORMAT.native), 3, FORMAT.native)
        byte, factor = formats.choose_scale(amax, FORMAT)
        cast = formats.decode(formats.encode(blocks * factor, FORMAT), FORMAT)
        code = formats.encode(tl.reshape(cast * _ratio(byte, scale), (HEIGHT, WIDTH)), FORMAT)
    else:
        block, grid = left // 32 + tl.arange(0, WIDTH // 32)[None, :], a_grid if part == 0 else b_grid
        is_inside = (row < rows) & (block * 32 < cols)
        byte = tl.load(grid + (row >> 5).to(tl.int64) * tl.cdiv(cols, 32) + block, is_inside, other=0)
        code = shift_codes(x, byte, scale, FORMAT)
    rows, cols = tl.cdiv(rows, 16) * 16, tl.cdiv(cols, 16) * 16
    above += part * rows
    if TRANSPOSE:
        store_tile(out + above, transposed(code) if IS_REORDERED else tl.trans(code), left, top, cols, rows, all_rows)
        outer = left + tl.arange(0, WIDTH)
        if groups is None and top + above == 0:
            tl.store(out_scales + outer, scale, outer < cols)
    else:
        store_tile(out + above.to(tl.int64) * cols, code, top, left, rows, cols, cols)
        outer = top + tl.arange(0, HEIGHT)
        if groups is None and left == 0:
            tl.store(out_scales + above + outer, scale, outer < rows)


@functools.cache
def weight_shifter(
    device: torch.device, dtype: torch.dtype, shape: torch.Size, parts: int, transpose: bool, above: int, all_rows: int
) -> Prepared:
    job = ("shift" if dtype.itemsize == 1 else "cast") + " and transpose" * transpose
    *stack, rows, cols = shape
    grid = ceil_div(rows, SHAPES[job][0]) * ceil_div(cols, SHAPES[job][1]), parts, *stack
    return tiled_launch(shift_weights_kernel, job, grid, device, rows, cols, above, all_rows, TRANSPOSE=transpose)
