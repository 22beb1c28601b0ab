"""The cast of one shard: fused in one pass, or under scales that are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.blocks import Stack
from mxshard.formats.format import BLOCKS, PlanePart
from mxshard.formats.recipe import Recipe
from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import Prepared, allocator_on, format_of, launch
from mxshard.kernels.tiles import COLWISE, ROWWISE, SQUARE, Extent, Tile
from mxshard.kernels.tiling import is_aligned, shard_launches


@triton.jit
def cast_plane(
    x: tl.tensor,
    tile: Tile,
    data: tl.tensor,
    grid: tl.tensor,
    pitch: tl.tensor,
    global_scales: tl.tensor,
    seam_amax: tl.tensor,
    PLANE: tl.constexpr,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One plane of one tile. With MEASURE the scales come from `x` and go to `grid`; otherwise they come from it.

    NVFP4's always come from `x`, and from `seam_amax`: None, or each block's amax on all ranks if it is a seam.
    With no `grid`, FP8 is decoded at once, and `data` gets the values.
    """
    if FORMAT.global_scale:
        x = tl.reshape(x, (32, TILING.width // 16, 16))
        largest = tiles.block_amax(x, PLANE, FORMAT, TILING)
        if seam_amax is not None:
            largest = formats.as_float(tl.maximum(formats.magnitude(largest), seam_amax))
        byte, inverse = formats.choose_e4m3_scale(largest, tl.load(global_scales + tile.matrix))
    elif MEASURE:
        byte, inverse = formats.choose_scale(tiles.block_amax(x, PLANE, FORMAT, TILING), FORMAT)
    else:
        inverse = formats.scale_inverse(tiles.load_entries(grid, pitch, tile, PLANE, FORMAT, TILING).to(tl.int32))
    if WRITE and FORMAT.four_bits:
        PAIRS: tl.constexpr = TILING.of_pairs
        tiles.store(data, tiles.of_pairs(tile, TILING), formats.encode_pairs(x * inverse, FORMAT), TILING.stores, PAIRS)
    elif grid is None:
        values = formats.decode(formats.encode(x * inverse, FORMAT), FORMAT) * formats.scale_value(byte.to(tl.int32))
        tiles.store(data, tile, formats.narrow(values, data.dtype.element_ty, FORMAT.native), TILING.stores, TILING)
    elif WRITE:
        tiles.store(data, tile, formats.encode(x * inverse, FORMAT), TILING.stores, TILING)
    if grid is not None:  # noqa: SIM102
        if MEASURE or FORMAT.global_scale:  # stored last, because this store makes the warps wait for each other
            tiles.store_entries(grid, pitch, tile, byte, PLANE, FORMAT, TILING)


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
    scale: tl.tensor,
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
    """`scale` holds NVFP4's global scales. With four bits, the shard is the whole tensor."""
    # The pass that measured for the global scales has left the end of the tensor in the cache.
    number = tl.num_programs(0) - 1 - tl.program_id(0) if FORMAT.global_scale else tl.program_id(0)
    tile = tiles.locate_nth(first + number, Extent(rows, cols, top, left, bottom, right), TILING)
    start = top.to(tl.int64) * cols + left
    x = formats.round_through(formats.widen(tiles.load(shard - start, tile, TILING.loads, TILING)), FORMAT)
    if FORMAT.rowwise:
        cast_plane(x, tile, row_data - start, row_grid, row_pitch, scale, None, ROWWISE, MEASURE, True, FORMAT, TILING)
    if FORMAT.colwise:
        cast_plane(x, tile, col_data - start, col_grid, col_pitch, scale, None, COLWISE, MEASURE, True, FORMAT, TILING)
    if FORMAT.square:
        data = square_data - start
        cast_plane(x, tile, data, square_grid, square_pitch, scale, None, SQUARE, MEASURE, True, FORMAT, TILING)


def cast(
    shard: torch.Tensor, stack: Stack, start: int, targets: Sequence[PlanePart], recipe: Recipe, *, measure: bool
) -> None:
    """The twin of `reference.cast` with `write`, for whole grids. `targets` are the recipe's planes."""
    given = {target.format.kind: (target.data, target.grid, target.grid.shape[-1]) for target in targets}
    planes = [argument for plane in BLOCKS for argument in given.get(plane, (None, None, None))]
    planes.append(targets[0].global_scale)
    loads, stores = is_aligned(shard, start), all(is_aligned(target.data, start) for target in targets)
    device = shard.device
    place = targets[0].format.has_four_bits, stack, start, start + shard.numel()
    constants: dict[str, Any] = {"MEASURE": measure, "FORMAT": format_of(recipe, device)}
    for grid, extent, options in shard_launches("cast", *place, loads, stores, measure):
        launch(cast_kernel, grid, device, shard, *planes, *extent, **constants, TILING=options, warps=options.warps)


@functools.lru_cache(maxsize=4096)
def round_trip(
    shape: torch.Size, recipe: Recipe, device: torch.device, given: torch.dtype, wanted: torch.dtype
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Casts to one FP8 plane and decodes it, in one pass. It takes aligned tensors whose rows 16 divides."""
    ((grid, extent, options),) = shard_launches("cast", False, Stack.of(shape), 0, shape.numel(), True, True)
    constants: dict[str, Any] = {"MEASURE": True, "FORMAT": format_of(recipe, device), "TILING": options}
    before = 3 * list(BLOCKS).index(recipe.planes[0])
    earlier_planes, the_rest = [None] * before, [None] * (3 * len(BLOCKS) - before)
    run = Prepared(cast_kernel, grid, device, *the_rest, *extent, **constants, warps=options.warps)
    sizes, strides = tuple(shape), torch.empty(shape, device="meta").stride()

    def cast_and_decode(x: torch.Tensor) -> torch.Tensor:
        out = allocator_on(device)(sizes, strides, wanted)
        run(x, *earlier_planes, out)
        return out

    return cast_and_decode
