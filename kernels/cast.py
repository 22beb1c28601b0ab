"""The cast of one shard: fused in one pass, or under scales that are given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.blocks import Stack
from mxshard.formats.format import PlanePart
from mxshard.formats.recipe import BLOCKS, Recipe
from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.tiles import COLWISE, ROWWISE, SQUARE, Extent, Tile
from mxshard.kernels.tiling import is_aligned, shard_launches


@triton.jit
def cast_plane(
    x: tl.tensor,
    tile: Tile,
    data: tl.tensor,
    grid: tl.tensor,
    pitch: tl.tensor,
    PLANE: tl.constexpr,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One plane of one tile. With MEASURE the scales come from `x` and go to `grid`; otherwise they come from it."""
    if MEASURE:
        byte, inverse = formats.choose_scale(tiles.block_amax(x, PLANE, FORMAT, TILING), FORMAT)
    else:
        inverse = formats.scale_inverse(tiles.load_entries(grid, pitch, tile, PLANE, TILING).to(tl.int32))
    if WRITE:
        tiles.store(data, tile, formats.encode(x * inverse, FORMAT), TILING.stores, TILING)
    if MEASURE:  # stored last, because this store makes the warps wait for each other
        tiles.store_entries(grid, pitch, tile, byte, PLANE, TILING)


@triton.jit(do_not_specialize=["first", "rows", "cols", "top", "left", "bottom", "right"])
def cast_kernel(
    shard: tl.tensor,
    row_data: tl.tensor,
    row_grid: tl.tensor,
    row_pitch: tl.tensor,
    col_data: tl.tensor,
    col_grid: tl.tensor,
    col_pitch: tl.tensor,
    square_data: tl.tensor,
    square_grid: tl.tensor,
    square_pitch: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    right: tl.tensor,
    MEASURE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    tile = tiles.locate_nth(first + tl.program_id(0), Extent(rows, cols, top, left, bottom, right), TILING)
    start = top.to(tl.int64) * cols + left
    x = formats.round_through(formats.widen(tiles.load(shard - start, tile, TILING.loads, TILING)), FORMAT)
    if FORMAT.rowwise:
        cast_plane(x, tile, row_data - start, row_grid, row_pitch, ROWWISE, MEASURE, True, FORMAT, TILING)
    if FORMAT.colwise:
        cast_plane(x, tile, col_data - start, col_grid, col_pitch, COLWISE, MEASURE, True, FORMAT, TILING)
    if FORMAT.square:
        cast_plane(x, tile, square_data - start, square_grid, square_pitch, SQUARE, MEASURE, True, FORMAT, TILING)


def cast(
    shard: torch.Tensor, stack: Stack, start: int, targets: Sequence[PlanePart], recipe: Recipe, *, measure: bool
) -> None:
    """The twin of `reference.cast` with `write`, for whole grids. `targets` are the recipe's planes."""
    given = {target.format.kind: (target.data, target.grid, target.grid.shape[-1]) for target in targets}
    planes = [argument for plane in BLOCKS for argument in given.get(plane, (None, None, None))]
    loads, stores = is_aligned(shard, start), all(is_aligned(target.data, start) for target in targets)
    device = shard.device
    constants: dict[str, Any] = {"MEASURE": measure, "FORMAT": format_of(recipe, device)}
    for grid, place, options in shard_launches("cast", stack, start, start + shard.numel(), loads, stores, measure):
        launch(cast_kernel, grid, device, shard, *planes, *place, **constants, TILING=options, warps=options.warps)
