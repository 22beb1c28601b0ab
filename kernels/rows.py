"""Rowwise MXFP8 of a whole matrix, with padded rows and with scales in linear or swizzled order."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div, round_up
from mxshard.formats.recipe import Recipe
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch

# (height, width, warps, bytes of output in a thread's vector). Height is 4 to 128, and width at least 128.
SHAPES = {"quantize": (32, 256, 4, 16), "dequantize": (16, 256, 8, 16)}


@triton.jit
def _locate(
    rows: tl.tensor,
    blocks: tl.tensor,
    SWIZZLED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns; then the indices of its scales, and the mask of those that exist."""
    across = tl.cdiv(blocks, WIDTH // 32)
    down, left = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    n = tl.arange(0, HEIGHT)[:, None]
    if SWIZZLED:
        # Rows 32 apart are neighbours in the swizzle. A tile takes them together, so its scales form long runs.
        panel, first = down // (128 // HEIGHT), down % (128 // HEIGHT) * (HEIGHT // 4)
        row = panel * 128 + first + n // 4 + n % 4 * 32
        group, groups = left // 128 + tl.arange(0, WIDTH // 128)[:, None], tl.cdiv(blocks, 4)
        entry = (panel.to(tl.int64) * groups + group) * 512 + first * 16 + tl.arange(0, 4 * HEIGHT)[None, :]
        exists = group < groups
    else:
        row = down * HEIGHT + n
        block = left // 32 + tl.arange(0, WIDTH // 32)[None, :]
        entry = row.to(tl.int64) * blocks + block
        exists = (row < rows) & (block < blocks)
    return row, tl.max_contiguous(left + tl.arange(0, WIDTH), VECTOR)[None, :], entry, exists


@triton.jit(do_not_specialize=["rows"])
def quantize_rows_kernel(
    source: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    cols: tl.tensor,
    FORMAT: tl.constexpr,
    SWIZZLED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    row, col, entry, exists = _locate(rows, blocks, SWIZZLED, HEIGHT, WIDTH, VECTOR)
    x = tl.load(source + row.to(tl.int64) * cols + col, (row < rows) & (col < cols), other=0.0)
    x = tl.reshape(formats.round_through(formats.widen(x), FORMAT), (HEIGHT, WIDTH // 32, 32))
    byte, inverse = formats.choose_scale(formats.amax(x, 2, FORMAT.native), FORMAT)
    code = tl.reshape(formats.encode(x * inverse, FORMAT), (HEIGHT, WIDTH))
    tl.store(data + row.to(tl.int64) * (blocks * 32) + col, code, (row < rows) & (col < blocks * 32))
    if SWIZZLED:
        byte = tl.permute(tl.reshape(byte, (HEIGHT, WIDTH // 128, 4)), (1, 0, 2))
    tl.store(scales + entry, tl.reshape(byte, entry.shape), exists)


@triton.jit(do_not_specialize=["rows"])
def dequantize_rows_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    FORMAT: tl.constexpr,
    SWIZZLED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    row, col, entry, exists = _locate(rows, blocks, SWIZZLED, HEIGHT, WIDTH, VECTOR)
    index, inside = row.to(tl.int64) * (blocks * 32) + col, (row < rows) & (col < blocks * 32)
    code, byte = tl.load(data + index, inside), tl.load(scales + entry, exists)
    if SWIZZLED:
        byte = tl.permute(tl.reshape(byte, (WIDTH // 128, HEIGHT, 4)), (1, 0, 2))
    scale = formats.scale_value(tl.reshape(byte, (HEIGHT, WIDTH // 32, 1)).to(tl.int32))
    x = tl.reshape(tl.reshape(formats.decode(code, FORMAT), (HEIGHT, WIDTH // 32, 32)) * scale, (HEIGHT, WIDTH))
    tl.store(out + index, formats.narrow(x, out.dtype.element_ty, FORMAT.native), inside)


def _run(kernel: Any, job: str, out: torch.Tensor, recipe: Recipe, swizzled: bool, *arguments: Any) -> None:
    height, width, warps, vector = SHAPES[job]
    rows, cols = out.shape
    device = out.device
    tiles = ceil_div(round_up(rows, 128) if swizzled else rows, height) * ceil_div(cols, width)
    options: dict[str, Any] = {"FORMAT": format_of(recipe, device), "SWIZZLED": swizzled}
    options.update(HEIGHT=height, WIDTH=width, VECTOR=vector // out.itemsize)
    launch(kernel, (tiles,), device, *arguments, warps=warps, **options)


def quantize(x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, recipe: Recipe, swizzled: bool) -> None:
    """Writes every byte of `data` and `scales`, their padding included."""
    rows, cols = data.shape
    _run(quantize_rows_kernel, "quantize", data, recipe, swizzled, x, data, scales, rows, cols // 32, x.shape[-1])


def dequantize(data: torch.Tensor, scales: torch.Tensor, out: torch.Tensor, recipe: Recipe, swizzled: bool) -> None:
    rows, cols = data.shape
    _run(dequantize_rows_kernel, "dequantize", out, recipe, swizzled, data, scales, out, rows, cols // 32)
