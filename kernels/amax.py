"""The largest magnitude that a shard holds in each block or each matrix, and the E8M0 scale byte of such an amax."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxshard.formats.blocks import Stack
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import DEFAULT, Recipe
from mxshard.kernels import formats, global_scales, tiles
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.tiles import COLWISE, ROWWISE, Extent, Tile
from mxshard.kernels.tiling import is_aligned, shard_launches

_CHUNK = 2048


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
    tiles.store_entries(grid, pitch, tile, amax, PLANE, FORMAT, TILING)


@triton.jit(do_not_specialize=["first", "rows", "cols", "top", "left", "bottom", "right"])
def amax_kernel(
    shard: tl.tensor,
    row_grid: tl.tensor,
    row_pitch: tl.tensor,
    col_grid: tl.tensor,
    col_pitch: tl.tensor,
    matrix_amax: tl.tensor,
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
    if matrix_amax is not None:
        own = matrix_amax + tile.matrix
        global_scales.raise_matrix_amax(formats.round_through(x, FORMAT), own, tl.load(own), FORMAT)
    if row_grid is not None:
        _amax_plane(x, tile, row_grid, row_pitch, ROWWISE, FORMAT, TILING)
    if col_grid is not None:
        _amax_plane(x, tile, col_grid, col_pitch, COLWISE, FORMAT, TILING)


def _measure(
    shard: torch.Tensor, stack: Stack, start: int, recipe: Recipe, *outputs: torch.Tensor | int | None
) -> None:
    stop = start + shard.numel()
    device = shard.device
    format = format_of(recipe, device)
    for grid, place, options in shard_launches("amax", False, stack, start, stop, is_aligned(shard, start), True):
        launch(amax_kernel, grid, device, shard, *outputs, *place, FORMAT=format, TILING=options, warps=options.warps)


def partial_amax(shard: torch.Tensor, stack: Stack, start: int, grids: dict[str, torch.Tensor]) -> None:
    """The twin of `reference.partial_amax`."""
    given = {plane: (grid, grid.shape[1]) for plane, grid in grids.items()}
    planes = *given.get("rowwise", (None, None)), *given.get("colwise", (None, None))
    _measure(shard, stack, start, DEFAULT, *planes, None)


def raise_amax(shard: torch.Tensor, stack: Stack, start: int, recipe: Recipe, amax: torch.Tensor) -> None:
    """The twin of `reference.raise_amax`, without seams."""
    _measure(shard, stack, start, recipe, None, None, None, None, amax)


@triton.jit
def scales_kernel(
    amax: tl.tensor, scales: tl.tensor, count: tl.tensor, FORMAT: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    x = formats.round_through(formats.widen(tl.load(amax + index, index < count, other=0.0)), FORMAT)
    tl.store(scales + index, formats.choose_scale(formats.as_float(formats.magnitude(x)), FORMAT)[0], index < count)


def scale_bytes(amax: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """The twin of `reference.scale_bytes`."""
    scales, count = torch.empty_like(amax, dtype=torch.uint8), amax.numel()
    number_format = format_of(recipe, amax.device)
    launch(
        scales_kernel, (ceil_div(count, _CHUNK),), amax.device, amax, scales, count, FORMAT=number_format, CHUNK=_CHUNK
    )
    return scales
