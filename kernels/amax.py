"""The largest magnitude that a shard holds in each block."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxshard.formats.blocks import Stack
from mxshard.formats.recipe import DEFAULT
from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.tiles import COLWISE, ROWWISE, Extent, Tile
from mxshard.kernels.tiling import extent, is_aligned, tile_ranges, tiling


@triton.jit
def _amax_plane(
    x: tl.tensor,
    tile: Tile,
    grid: tl.tensor,
    pitch: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    amax = formats.narrow(tiles.block_amax(x, PLANE, FORMAT, TILING), grid.dtype.element_ty, FORMAT.native)
    tiles.store_entries(grid, pitch, tile, amax, PLANE, TILING)


@triton.jit(do_not_specialize=["first", "rows", "cols", "top", "left", "bottom", "right"])
def amax_kernel(
    shard: tl.tensor,
    row_grid: tl.tensor,
    row_pitch: tl.tensor,
    col_grid: tl.tensor,
    col_pitch: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    right: tl.tensor,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    tile = tiles.locate_nth(first + tl.program_id(0), Extent(rows, cols, top, left, bottom, right), TILING)
    x = formats.widen(tiles.load(shard - (top.to(tl.int64) * cols + left), tile, TILING.loads, TILING))
    if row_grid is not None:
        _amax_plane(x, tile, row_grid, row_pitch, ROWWISE, FORMAT, TILING)
    if col_grid is not None:
        _amax_plane(x, tile, col_grid, col_pitch, COLWISE, FORMAT, TILING)


def partial_amax(shard: torch.Tensor, stack: Stack, start: int, grids: dict[str, torch.Tensor]) -> None:
    """The twin of `reference.partial_amax`."""
    given = {plane: (grid, grid.shape[1]) for plane, grid in grids.items()}
    planes = *given.get("rowwise", (None, None)), *given.get("colwise", (None, None))
    stop = start + shard.numel()
    for first, count, rows in tile_ranges(stack, start, stop, "amax"):
        tile_options = tiling("amax", rows, is_aligned(shard, start), True)
        arguments = shard, *planes, first, *extent(stack, start, stop)
        launch(
            amax_kernel,
            (count,),
            shard.device,
            *arguments,
            FORMAT=format_of(DEFAULT, shard.device),
            TILING=tile_options,
            warps=tile_options.warps,
        )
