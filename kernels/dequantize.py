"""Decoding a plane, whole or straight from the equal row chunks that an all-gather delivers."""

from __future__ import annotations

import functools

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.blocks import Stack
from mxshard.formats.recipe import BLOCKS, Recipe
from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import Prepared, format_of
from mxshard.kernels.tiles import ROWWISE, Extent
from mxshard.kernels.tiling import tile_shape, tiling


@triton.jit
def _band_of(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return row // rows * tl.cdiv(rows, 32) + row % rows // 32


@triton.jit(
    do_not_specialize=["pitch", "stride", "rows", "cols", "chunk_rows", "all_rows"],
    do_not_specialize_on_alignment=["grid"],
)
def dequantize_kernel(
    data: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    pitch: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    chunk_rows: tl.tensor,
    all_rows: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    chunk = tl.program_id(1)
    top = chunk * chunk_rows
    bottom = top + tl.minimum(chunk_rows, all_rows - top)
    first_band = _band_of(top, rows)
    index = first_band * tl.cdiv(cols, TILING.width) + tl.program_id(0)
    tile = tiles.locate_nth(index, Extent(rows, cols, top, top * 0, bottom, top * 0), TILING)
    if tile.row < bottom:
        skip = chunk.to(tl.int64) * stride
        first_row = top if PLANE == ROWWISE else first_band
        code = tiles.load(data + skip - top.to(tl.int64) * cols, tile, TILING.loads, TILING)
        byte = tiles.load_entries(grid + skip - first_row.to(tl.int64) * pitch, pitch, tile, PLANE, TILING)
        x = formats.decode(code, FORMAT) * formats.scale_value(byte.to(tl.int32))
        tiles.store(out, tile, formats.narrow(x, out.dtype.element_ty, FORMAT.native), TILING.stores, TILING)


@functools.lru_cache(maxsize=4096)
def prepare(
    shape: tuple[int, ...],
    plane: str,
    element: torch.dtype,
    chunk_rows: int,
    stride: int,
    device: torch.device,
    dtype: torch.dtype,
    skews: tuple[int, int],
) -> Prepared:
    """A launch on (data, grid, out), for chunks of `chunk_rows` rows that lie `stride` bytes apart.

    `dtype` is that of `out`, and `skews` are the addresses of `data` and `out` modulo 16: each needs its own launch.
    """
    stack, block = Stack.of(shape), tile_shape("decode")
    all_rows = stack.matrices * stack.rows
    tops = np.arange(0, all_rows, chunk_rows)
    first, last = stack.grid_rows(tops * stack.cols, np.minimum(tops + chunk_rows, all_rows) * stack.cols, block)
    programs = int((last - first).max()) * stack.grid(block)[1], len(tops)
    sizes = stack.grid(BLOCKS[plane])[1], stride, stack.rows, stack.cols, chunk_rows, all_rows
    tile_options = tiling("decode", stack.cols % 16 == 0, (skews[0] | stride) % 16 == 0, skews[1] == 0)
    plane_number, number_format = list(BLOCKS).index(plane), format_of(Recipe((plane,), element), device)
    return Prepared(
        dequantize_kernel,
        programs,
        device,
        *sizes,
        PLANE=plane_number,
        FORMAT=number_format,
        TILING=tile_options,
        warps=tile_options.warps,
    )
