"""Operands of an FP8 GEMM that takes one scale for a tensor, and reads both operands along the summed dimension.

Each kernel writes a matrix as it is, transposed, or both. Sides are padded with zeros as `tensors/operands.py` says.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.per_tensor import scale_for

# (height, width, warps) of a tile, tuned on Hopper
SHAPES = {
    "cast": (32, 256, 4),
    "cast and transpose": (128, 64, 4),
    "shift": (32, 256, 4),
    "shift and transpose": (128, 128, 4),
}


@triton.jit
def _corner(
    number: tl.tensor, cols: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    across = tl.cdiv(cols, WIDTH)
    return number // across * HEIGHT, number % across * WIDTH


@triton.jit
def _store(out: tl.tensor, code: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> None:
    """Stores a tile in a matrix whose `cols` are padded here."""
    row, col = top + tl.arange(0, code.shape[0])[:, None], left + tl.arange(0, code.shape[1])[None, :]
    pitch = tl.cdiv(cols, 16) * 16
    tl.store(out + row.to(tl.int64) * pitch + col, code, (row < rows) & (col < pitch))


@triton.jit
def _opaque(code: tl.tensor, positive: tl.tensor) -> tl.tensor:
    """The same bytes, after an operation that ptxas cannot see through.

    If converted FP8 pairs are both joined into words and split into bytes, ptxas 12.8 reads some before they are made.
    """
    zero = tl.broadcast_to((positive >> 31).to(tl.uint8), code.shape)
    return tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [code, zero], tl.uint8, is_pure=True, pack=4)


@triton.jit(do_not_specialize=["rows"])
def cast_operand_kernel(
    source: tl.tensor,
    amax: tl.tensor,
    scale_inv: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # the pass that measured left the end of the tensor in the cache
    top, left = _corner(number, cols, HEIGHT, WIDTH)
    row, col = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
    x = formats.widen(tl.load(source + row.to(tl.int64) * cols + col, (row < rows) & (col < cols), other=0.0))
    scale = scale_for(tl.load(amax), FORMAT)
    code = formats.encode(x * scale, FORMAT)
    if FORMAT.native and plain is not None and transposed is not None:
        code = _opaque(code, rows)
    if plain is not None:
        _store(plain, code, top, left, rows, cols)
    if transposed is not None:
        _store(transposed, tl.trans(code), left, top, tl.cdiv(cols, 16) * 16, rows)
    if number == 0:
        tl.store(scale_inv, tl.div_rn(1.0, scale))


@triton.jit(do_not_specialize=["rows"])
def shift_plane_kernel(
    data: tl.tensor,
    grid: tl.tensor,
    largest: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TRANSPOSE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    top, left = _corner(tl.program_id(0), cols, HEIGHT, WIDTH)
    row, col = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
    code = tl.load(data + row.to(tl.int64) * cols + col, (row < rows) & (col < cols), other=0)
    block = left // 32 + tl.arange(0, WIDTH // 32)[None, :]
    byte = tl.load(
        grid + (row >> 5).to(tl.int64) * tl.cdiv(cols, 32) + block, (row < rows) & (block * 32 < cols), other=0
    )
    largest_byte = tl.load(largest)
    factor = formats.as_float(tl.maximum(127 + byte.to(tl.int32) - largest_byte, 0) << 23)
    x = tl.reshape(formats.decode(code, FORMAT), (HEIGHT, WIDTH // 32, 32)) * factor[:, :, None]
    code = formats.encode(tl.reshape(x, (HEIGHT, WIDTH)), FORMAT)
    if TRANSPOSE:
        _store(out, tl.trans(code), left, top, tl.cdiv(cols, 16) * 16, rows)
    else:
        _store(out, code, top, left, tl.cdiv(rows, 16) * 16, cols)
    if tl.program_id(0) == 0:
        tl.store(scale, formats.scale_value(largest_byte))


def _launch(kernel: object, job: str, x: torch.Tensor, *tensors: torch.Tensor | None, **constants: object) -> None:
    (height, width, warps), (rows, cols) = SHAPES[job], x.shape
    grid = (ceil_div(rows, height) * ceil_div(cols, width),)
    launch(kernel, grid, x.device, x, *tensors, rows, cols, **constants, HEIGHT=height, WIDTH=width, warps=warps)


def cast(
    x: torch.Tensor,
    amax: torch.Tensor,
    scale_inv: torch.Tensor,
    plain: torch.Tensor | None,
    transposed: torch.Tensor | None,
    recipe: Recipe,
) -> None:
    job = "cast" if transposed is None else "cast and transpose"
    _launch(cast_operand_kernel, job, x, amax, scale_inv, plain, transposed, FORMAT=format_of(recipe, x.device))


def shift(
    data: torch.Tensor,
    grid: torch.Tensor,
    largest: torch.Tensor,
    scale: torch.Tensor,
    out: torch.Tensor,
    transpose: bool,
) -> None:
    job, number_format = "shift and transpose" if transpose else "shift", format_of(SQUARE, data.device)
    _launch(shift_plane_kernel, job, data, grid, largest, scale, out, TRANSPOSE=transpose, FORMAT=number_format)
