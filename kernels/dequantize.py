"""Decoding a plane, whole or straight from the equal row chunks that an all-gather delivers."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.tiles import ROWWISE, Extent
from mxshard.kernels.tiling import tile_shape, tiling
from mxshard.layout import BAND, Stack, ceil_div
from mxshard.recipe import BLOCKS, Recipe


@triton.jit
def _band_of(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return row // rows * tl.cdiv(rows, 32) + row % rows // 32


@triton.jit(do_not_specialize=["pitch", "stride", "rows", "cols", "chunk_rows", "all_rows"])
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
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    chunk = tl.program_id(1)
    top = chunk * chunk_rows
    bottom = top + tl.minimum(chunk_rows, all_rows - top)
    first_band = _band_of(top, rows)
    index = first_band * tl.cdiv(cols, T.width) + tl.program_id(0)
    tile = tiles.locate_nth(index, Extent(rows, cols, top, top * 0, bottom, top * 0), T)
    if tile.row < bottom:
        skip = chunk.to(tl.int64) * stride
        first_row = top if PLANE == ROWWISE else first_band
        code = tiles.load(data + skip - top.to(tl.int64) * cols, tile, T.loads, T)
        byte = tiles.load_entries(grid + skip - first_row.to(tl.int64) * pitch, pitch, tile, PLANE, T)
        x = formats.decode(code, F) * formats.scale_value(byte.to(tl.int32))
        tiles.store(out, tile, formats.narrow(x, out.dtype.element_ty, F.native), T.stores, T)


def dequantize(
    data: torch.Tensor, grid: torch.Tensor, out: torch.Tensor, recipe: Recipe, chunk_rows: int, stride: int
) -> None:
    """Fills `out` from chunks of `chunk_rows` rows, whose data and grid rows each lie `stride` bytes apart."""
    (plane,), stack = recipe.planes, Stack.of(out.shape)
    all_rows = stack.matrices * stack.rows
    chunks = ceil_div(all_rows, chunk_rows)
    T = tiling("decode", stack.cols % 16 == 0, (data.data_ptr() | stride) % 16 == 0, out.data_ptr() % 16 == 0)
    # A chunk that starts inside a band can reach into one band more than the first chunk does.
    straddles = chunks > 1 and chunk_rows % stack.rows != 0 and (chunk_rows | stack.rows) % BAND != 0
    bands = stack.grid_row(chunk_rows - 1, tile_shape("decode")) + 1 + straddles * (1 + (stack.matrices > 1))
    sizes = stack.grid(BLOCKS[plane])[1], stride, stack.rows, stack.cols, chunk_rows, all_rows
    options: dict[str, Any] = {
        "PLANE": list(BLOCKS).index(plane),
        "F": format_of(recipe, out.device),
        "T": T,
        "warps": T.warps,
    }
    launch(
        dequantize_kernel,
        (bands * stack.grid(tile_shape("decode"))[1], chunks),
        out.device,
        data,
        grid,
        out,
        *sizes,
        **options,
    )
