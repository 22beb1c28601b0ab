"""The cast of many shards in one launch, driven by tables on the device.

    jobs     int64 [weights, FIELDS]: the shard's Extent, then for each plane the offset of element 0 in the packet,
             the offset of grid row 0 in the scales, and the grid's pitch
    masters  int64 [weights]: the address that element 0 of the weight would have
    work     int32 [programs, 3]: weight, band, and place along the band

Shapes are data, so a new model compiles nothing new.
"""

from __future__ import annotations

import triton
import triton.language as tl

from mxshard.kernels import formats, tiles
from mxshard.kernels.cast import cast_plane
from mxshard.kernels.tiles import COLWISE, ROWWISE, SQUARE, Extent, Tile

FIELDS = tl.constexpr(16)
FIRST_PLANE, PLANE_FIELDS = tl.constexpr(6), tl.constexpr(3)  # where a job's planes start, and the fields of each


@triton.jit
def _side(job: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(job + FIELD).to(tl.int32)


@triton.jit
def find_tile(jobs: tl.tensor, work: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, Tile]:
    """This program's weight, and its tile."""
    item = work + tl.program_id(0).to(tl.int64) * 3
    weight = tl.load(item)
    job = jobs + weight * FIELDS
    shard = Extent(_side(job, 0), _side(job, 1), _side(job, 2), _side(job, 3), _side(job, 4), _side(job, 5))
    return weight, tiles.locate(tl.load(item + 1), tl.load(item + 2), shard, TILING)


@triton.jit
def cast_planes(
    x: tl.tensor,
    tile: Tile,
    job: tl.tensor,
    packet: tl.tensor,
    scales: tl.tensor,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    x = formats.round_through(x, FORMAT)
    for PLANE in tl.static_range(3):
        if (PLANE == ROWWISE and FORMAT.rowwise) or (
            (PLANE == COLWISE and FORMAT.colwise) or (PLANE == SQUARE and FORMAT.square)
        ):
            place = job + FIRST_PLANE + PLANE_FIELDS * PLANE
            data, grid = packet + tl.load(place), scales + tl.load(place + 1)
            cast_plane(x, tile, data, grid, tl.load(place + 2), PLANE, MEASURE, WRITE, FORMAT, TILING)


@triton.jit
def cast_many_kernel(
    packet: tl.tensor,
    scales: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    masters: tl.tensor,
    DTYPE: tl.constexpr,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    weight, tile = find_tile(jobs, work, TILING)
    master = tl.load(masters + weight).to(tl.pointer_type(DTYPE))
    x = formats.widen(tiles.load(master, tile, TILING.loads, TILING))
    cast_planes(x, tile, jobs + weight * FIELDS, packet, scales, MEASURE, WRITE, FORMAT, TILING)
