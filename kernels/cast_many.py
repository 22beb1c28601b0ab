"""The cast of many shards in one launch, driven by tables on the device.

    jobs     int64 [weights, FIELDS]: the shard's Extent, then for each plane the offset of element 0 in the packet,
             the offset of grid row 0 in the scales, and the grid's pitch; then for NVFP4 the slot of the first
             matrix in `amax` and among the packet's global scales, and the runs of `global_scales.locate_seams`
    masters  int64 [weights]: the address that element 0 of the weight would have
    work     int32 [programs, 3]: weight, band, and place along the band

Shapes are data, so a new model compiles nothing new.
"""

from __future__ import annotations

import triton
import triton.language as tl

from mxshard.formats.format import STATUS_BYTES
from mxshard.kernels import formats, global_scales, tiles
from mxshard.kernels.cast import cast_plane
from mxshard.kernels.tiles import COLWISE, ROWWISE, SQUARE, Extent, Tile

FIELDS = tl.constexpr(22)
FIRST_PLANE, PLANE_FIELDS = tl.constexpr(6), tl.constexpr(3)  # where a job's planes start, and the fields of each
FIRST_SLOT = tl.constexpr(15)
GLOBAL_SCALES_AT = tl.constexpr(STATUS_BYTES)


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
    amax: tl.tensor,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    SEAMS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """NVFP4 has no scale before the exchange, so without WRITE it fills `amax`. SEAMS says if a tile may hold any."""
    x = formats.round_through(x, FORMAT)
    for PLANE in tl.static_range(3):
        if (PLANE == ROWWISE and FORMAT.rowwise) or (
            (PLANE == COLWISE and FORMAT.colwise) or (PLANE == SQUARE and FORMAT.square)
        ):
            place = job + FIRST_PLANE + PLANE_FIELDS * PLANE
            data, grid, pitch = packet + tl.load(place), scales + tl.load(place + 1), tl.load(place + 2)
            if not FORMAT.global_scale:
                cast_plane(x, tile, data, grid, pitch, None, None, PLANE, MEASURE, WRITE, FORMAT, TILING)
            else:
                slot = tl.load(job + FIRST_SLOT)
                if SEAMS:
                    runs = job + FIRST_SLOT + 1
                    seams, is_seam = global_scales.locate_seams(amax, runs, pitch, tile, PLANE, FORMAT, TILING)
                if WRITE:
                    scale = (packet + GLOBAL_SCALES_AT).to(tl.pointer_type(tl.float32)) + slot
                    agreed = tl.load(seams, is_seam, other=0) if SEAMS else None
                    cast_plane(x, tile, data, grid, pitch, scale, agreed, PLANE, MEASURE, WRITE, FORMAT, TILING)
                else:
                    own = amax + slot + tile.matrix
                    global_scales.raise_matrix_amax(x, own, tl.load(own), FORMAT)
                    if SEAMS:
                        largest = tiles.block_amax(tl.reshape(x, (32, TILING.width // 16, 16)), PLANE, FORMAT, TILING)
                        tl.store(seams, formats.magnitude(largest), is_seam)


@triton.jit
def cast_many_kernel(
    packet: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    masters: tl.tensor,
    DTYPE: tl.constexpr,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    SEAMS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    weight, tile = find_tile(jobs, work, TILING)
    master = tl.load(masters + weight).to(tl.pointer_type(DTYPE))
    x = formats.widen(tiles.load(master, tile, TILING.loads, TILING))
    cast_planes(x, tile, jobs + weight * FIELDS, packet, scales, amax, MEASURE, WRITE, SEAMS, FORMAT, TILING)
