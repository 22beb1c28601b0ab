"""From the packets that an all-gather delivers to whole weights, all in one launch: decoded, or kept as planes.

jobs   int64 [jobs, FIELDS]: a `GatheredStack` each
work   int32 [programs]: the job of each program, which unpacks one tile of it
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div, offsets_of
from mxshard.formats.recipe import BLOCKS, Recipe
from mxshard.kernels import formats
from mxshard.kernels.launcher import Prepared, format_of
from mxshard.kernels.tiles import COLWISE, ROWWISE

SHAPE = 256, 4  # the width of a tile, and its warps


class GatheredStack(NamedTuple):
    """A stack of matrices whose rows are sharded across the ranks in chunks, part by part."""

    matrices: int
    rows: int
    cols: int
    part_rows: int
    chunk_rows: int
    data: int  # where the first rank's first part starts in the gathered packets
    scales: int
    scales_in_part: int
    out: int  # where the first element goes, and the length of a row there
    out_cols: int
    out_scales: int  # for a plane that is kept: the byte where its first scale goes
    out_largest: int  # and the float32 that is raised to its largest scale
    first_program: int = 0


FIELDS = tl.constexpr(len(GatheredStack._fields))


@triton.jit
def _load_job(row: tl.tensor) -> GatheredStack:
    return GatheredStack(
        tl.load(row).to(tl.int32),
        tl.load(row + 1).to(tl.int32),
        tl.load(row + 2).to(tl.int32),
        tl.load(row + 3).to(tl.int32),
        tl.load(row + 4).to(tl.int32),
        tl.load(row + 5),
        tl.load(row + 6),
        tl.load(row + 7),
        tl.load(row + 8),
        tl.load(row + 9).to(tl.int32),
        tl.load(row + 10),
        tl.load(row + 11),
        tl.load(row + 12).to(tl.int32),
    )


@triton.jit
def _aligned(value: tl.tensor, REGULAR: tl.constexpr) -> tl.tensor:
    """In a regular job this is a multiple of 16 already. Rounding tells the compiler so, and it then uses vectors."""
    return (value >> 4) * 16 if REGULAR else value


@triton.jit
def _band_of(row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return row // rows * tl.cdiv(rows, 32) + row % rows // 32


@triton.jit(do_not_specialize=["packet_size"])
def unpack_kernel(
    packets: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    packet_size: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    REGULAR: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A uint8 `out` keeps a square plane as it is. Any other gets the decoded values."""
    job = _load_job(jobs + tl.load(work + tl.program_id(0)) * FIELDS)
    cols, out_cols = _aligned(job.cols, REGULAR), _aligned(job.out_cols, REGULAR)
    tile, across, bands = tl.program_id(0) - job.first_program, tl.cdiv(cols, WIDTH), tl.cdiv(job.rows, 32)
    band, left = tile // across, tile % across * WIDTH
    top = band // bands * job.rows + band % bands * 32
    part, top_in_part = top // job.part_rows, top % job.part_rows

    down = tl.arange(0, 32)[:, None]
    col = tl.max_contiguous(left + tl.arange(0, WIDTH), VECTOR)[None, :]
    row_exists = down < job.rows - band % bands * 32
    inside = row_exists & (col < cols)
    rank = ((top_in_part + down).to(tl.uint32) // job.chunk_rows.to(tl.uint32)).to(tl.int32)
    row_in_chunk = top_in_part + down - rank * job.chunk_rows
    packet_at = rank.to(tl.int64) * _aligned(packet_size, REGULAR)
    row_at = (part * job.chunk_rows + row_in_chunk).to(tl.int64) * cols
    code = tl.load(packets + _aligned(job.data, REGULAR) + packet_at + row_at + col, inside)

    scales = packets + job.scales + part * job.scales_in_part
    if PLANE == COLWISE:
        pitch, entry = cols, left + tl.arange(0, WIDTH)[None, :]
    else:
        pitch, entry = tl.cdiv(cols, 32), left // 32 + tl.arange(0, WIDTH // 32)[None, :]
    if PLANE == ROWWISE:
        scales += packet_at + row_in_chunk.to(tl.int64) * pitch
        byte = tl.load(scales + entry, row_exists & (entry < pitch), other=0)
    else:
        # Every rank with a row in the band has its scales. They are read from the first.
        first_rank = top_in_part // job.chunk_rows
        grid_row = _band_of(top_in_part, job.rows) - _band_of(first_rank * job.chunk_rows, job.rows)
        scales += first_rank.to(tl.int64) * packet_size + grid_row.to(tl.int64) * pitch
        byte = tl.load(scales + entry, entry < pitch, other=0)

    target = out + _aligned(job.out, REGULAR) + (top + down).to(tl.int64) * out_cols + col
    if out.dtype.element_ty == tl.uint8:
        tl.store(target, code, inside)
        tl.store(out + job.out_scales + band.to(tl.int64) * tl.cdiv(out_cols, 32) + entry, byte, entry < pitch)
        largest = out.to(tl.pointer_type(tl.int32)) + job.out_largest + entry * 0
        bits = formats.as_bits(formats.scale_value(byte.to(tl.int32)))  # in the order of the bytes, with NaN on top
        raises = bits > tl.load(largest, cache_modifier=".cg")  # few do, so the atomics rarely queue
        tl.atomic_max(largest, bits, raises, sem="relaxed")
    else:
        byte = tl.reshape(byte, (32 if PLANE == ROWWISE else 1, WIDTH // 32, 32 if PLANE == COLWISE else 1))
        x = tl.reshape(formats.decode(code, FORMAT), (32, WIDTH // 32, 32)) * formats.scale_value(byte.to(tl.int32))
        tl.store(target, formats.narrow(tl.reshape(x, (32, WIDTH)), out.dtype.element_ty, FORMAT.native), inside)


def prepare(
    jobs: Sequence[GatheredStack], packet_size: int, recipe: Recipe, dtype: torch.dtype, device: torch.device
) -> list[Prepared]:
    """Launches on (packets, out): one, and a second if some rows' lengths are not multiples of 16."""
    (width, warps), launches = SHAPE, []
    for regular in (True, False):
        chosen = [job for job in jobs if regular == all(n % 16 == 0 for n in (job.cols, job.out_cols, job.out))]
        if not chosen:
            continue
        counts = np.array([job.matrices * ceil_div(job.rows, 32) * ceil_div(job.cols, width) for job in chosen])
        table = [job._replace(first_program=first) for job, first in zip(chosen, offsets_of(counts), strict=True)]
        work = np.repeat(np.arange(len(chosen), dtype=np.int32), counts)
        tables = torch.from_numpy(work).to(device), torch.from_numpy(np.array(table, dtype=np.int64)).to(device)
        constants = {
            "PLANE": list(BLOCKS).index(recipe.planes[0]),
            "FORMAT": format_of(recipe, device),
            "REGULAR": regular,
            "WIDTH": width,
            "VECTOR": 16 // dtype.itemsize,
        }
        launches.append(Prepared(unpack_kernel, (len(work),), device, *tables, packet_size, warps=warps, **constants))
    return launches
