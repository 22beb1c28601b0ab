"""From the packets that an all-gather delivers to whole weights, all in one launch: decoded, or kept as planes.

jobs   int64 [jobs, FIELDS]: a `GatheredStack` each
work   int32 [programs]: the job of each program, which unpacks one tile of it
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.format import BLOCKS
from mxshard.formats.ranges import ceil_div, offsets_of
from mxshard.formats.recipe import Recipe
from mxshard.kernels import formats
from mxshard.kernels.launcher import Prepared, format_of
from mxshard.kernels.products.weights import shift_codes
from mxshard.kernels.tiles import COLWISE, ROWWISE

_WIDTH = 256  # of a tile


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
    global_scales: int  # where NVFP4's start, in every packet
    weight: int = 0  # the number of the weight that it is, or is a part of
    product: int = -1  # if it can be left ready for a GEMM: the number of that product, and its place there
    partner: int = 0  # the product's other weights; or this one, where it has fewer than three
    second_partner: int = 0
    ready: int = 0  # where the product's codes and scales start
    ready_scales: int = 0
    ready_top: int = 0  # the rows of the product above it, and in all
    ready_rows: int = 0
    first_program: int = 0


FIELDS = tl.constexpr(len(GatheredStack._fields))
# A row of `largest`, in float32s: a weight's largest scale in each of PARTS parts; of all; and 448 times that. The
# compiler wants its inputs 16 bytes apart.
PARTS, BOUND, LARGEST_FIELDS = tl.constexpr(32), tl.constexpr(36), tl.constexpr(40)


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
        tl.load(row + 13).to(tl.int32),
        tl.load(row + 14).to(tl.int32),
        tl.load(row + 15).to(tl.int32),
        tl.load(row + 16),
        tl.load(row + 17).to(tl.int32),
        tl.load(row + 18).to(tl.int32),
        tl.load(row + 19).to(tl.int32),
        tl.load(row + 20).to(tl.int32),
    )


@triton.jit
def _aligned(value: tl.tensor, REGULAR: tl.constexpr) -> tl.tensor:
    """In a regular job this is a multiple of 16 already. Rounding tells the compiler so, and it then uses vectors."""
    return (value >> 4) * 16 if REGULAR else value


@triton.jit
def _grid_row_of(row: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    return row // rows * tl.cdiv(rows, HEIGHT) + row % rows // HEIGHT


@triton.jit
def _largest_of(largest: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    parts = largest + tl.arange(0, PARTS)
    most = formats.as_bits(tl.load(parts + first * LARGEST_FIELDS))
    most = tl.maximum(most, formats.as_bits(tl.load(parts + second * LARGEST_FIELDS)))
    most = tl.maximum(most, formats.as_bits(tl.load(parts + third * LARGEST_FIELDS)))
    return formats.as_float(tl.max(most))


@triton.jit(do_not_specialize=["wanted", "packet_size"])
def unpack_kernel(
    packets: tl.tensor,
    out: tl.tensor,
    largest: tl.tensor,
    ready: tl.tensor,
    ready_scales: tl.tensor,
    wanted: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    packet_size: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    REGULAR: tl.constexpr,
    WHOLE_BANDS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A uint8 `out` keeps a square plane as it is. Any other gets the decoded values. It may be None.

    The products whose bits are in `wanted` also go to `ready`, as `shift_weights_kernel` would write them.
    WHOLE_BANDS says that no band has rows of two ranks, which saves a division for each row when decoding four bits.
    """
    job = _load_job(jobs + tl.load(work + tl.program_id(0)) * FIELDS)
    cols, out_cols = _aligned(job.cols, REGULAR), _aligned(job.out_cols, REGULAR)
    tile = tl.program_id(0) - job.first_program
    across = tl.cdiv(cols, WIDTH)
    bands = tl.cdiv(job.rows, 32)
    band, left = tile // across, tile % across * WIDTH
    top = band // bands * job.rows + band % bands * 32
    part, top_in_part = top // job.part_rows, top % job.part_rows

    down = tl.arange(0, 32)[:, None]
    col = tl.max_contiguous(left + tl.arange(0, WIDTH), VECTOR)[None, :]
    row_exists = down < job.rows - band % bands * 32
    inside = row_exists & (col < cols)
    rank = top_in_part if WHOLE_BANDS else top_in_part + down
    rank = (rank.to(tl.uint32) // job.chunk_rows.to(tl.uint32)).to(tl.int32)
    row_in_chunk = top_in_part + down - rank * job.chunk_rows
    packet_at = rank.to(tl.int64) * _aligned(packet_size, REGULAR)
    row_bytes, place = cols, col
    if FORMAT.four_bits:
        row_bytes = (cols >> 4) * 8 if REGULAR else (cols + 1) // 2
        place = tl.max_contiguous(tile % across * (WIDTH // 2) + tl.arange(0, WIDTH // 2), VECTOR // 2)[None, :]
    row_at = (part * job.chunk_rows + row_in_chunk).to(tl.int64) * row_bytes
    code = tl.load(packets + _aligned(job.data, REGULAR) + packet_at + row_at + place, row_exists & (place < row_bytes))

    scales = packets + job.scales + part * job.scales_in_part
    if PLANE == COLWISE:
        pitch, entry = cols, left + tl.arange(0, WIDTH)[None, :]
    else:
        pitch, entry = tl.cdiv(cols, FORMAT.side), left // FORMAT.side + tl.arange(0, WIDTH // FORMAT.side)[None, :]
    if PLANE == ROWWISE or FORMAT.side == 16:  # each row reads its scales from its own rank
        grid_row = row_in_chunk
        if PLANE != ROWWISE:
            grid_row = _grid_row_of(top_in_part, job.rows, 16) + down // 16
            grid_row -= _grid_row_of(rank * job.chunk_rows, job.rows, 16)
        scales += packet_at + grid_row.to(tl.int64) * pitch
        byte = tl.load(scales + entry, row_exists & (entry < pitch), other=0)
    else:
        # Every rank with a row in the band has its scales. They are read from the first.
        first_rank = top_in_part // job.chunk_rows
        grid_row = _grid_row_of(top_in_part, job.rows, 32) - _grid_row_of(first_rank * job.chunk_rows, job.rows, 32)
        scales += first_rank.to(tl.int64) * packet_size + grid_row.to(tl.int64) * pitch
        byte = tl.load(scales + entry, entry < pitch, other=0)

    if out is not None:
        target = out + _aligned(job.out, REGULAR) + (top + down).to(tl.int64) * out_cols + col
        if out.dtype.element_ty == tl.uint8:
            tl.store(target, code, inside)
            tl.store(out + job.out_scales + band.to(tl.int64) * tl.cdiv(out_cols, 32) + entry, byte, entry < pitch)
        else:
            each = tl.reshape(byte, (byte.shape[0], WIDTH // FORMAT.side, 32 if PLANE == COLWISE else 1))
            global_scales = (packets + job.global_scales).to(tl.pointer_type(tl.float32))
            x = formats.decode_blocks(code, each, global_scales, band // bands, FORMAT)
            tl.store(target, formats.narrow(tl.reshape(x, (32, WIDTH)), out.dtype.element_ty, FORMAT.native), inside)
    if largest is not None:  # noqa: SIM102
        if tile == 0:
            own = _largest_of(largest, job.weight, job.weight, job.weight)
            tl.store(largest + job.weight * LARGEST_FIELDS + PARTS, own)
            tl.store(largest + job.weight * LARGEST_FIELDS + BOUND, own * 448.0)
    if ready is not None:  # noqa: SIM102
        if job.product >= 0 and (wanted >> job.product & 1) == 1:
            scale = _largest_of(largest, job.weight, job.partner, job.second_partner)
            row = _aligned(job.ready_top, True) + top + tl.arange(0, 32)
            shifted = shift_codes(code, byte, scale, FORMAT)
            start = ready + _aligned(job.ready, True)
            if TRANSPOSE:
                outer = left + tl.arange(0, WIDTH)
                pitch_at = outer.to(tl.int64)[:, None] * _aligned(job.ready_rows, True)
                tl.store(
                    start + pitch_at + tl.multiple_of(row, 16)[None, :], tl.trans(shifted), (outer < cols)[:, None]
                )
                if job.ready_top + top == 0:
                    tl.store(ready_scales + job.ready_scales + outer, scale, outer < cols)
            else:
                tl.store(start + row.to(tl.int64)[:, None] * cols + col, shifted, inside)
                if left == 0:
                    tl.store(ready_scales + job.ready_scales + row, scale)


@triton.jit(do_not_specialize=["packet_size"])
def largest_gathered_kernel(
    packets: tl.tensor,
    largest: tl.tensor,
    jobs: tl.tensor,
    first_jobs: tl.tensor,
    packet_size: tl.tensor,
    BANDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The largest scale in a part of a square plane, which is a matrix."""
    number = tl.load(first_jobs + tl.program_id(0))
    most = tl.zeros((BANDS, WIDTH), tl.int32)
    while number < tl.load(first_jobs + tl.program_id(0) + 1):
        job = _load_job(jobs + number * FIELDS)
        bands = tl.cdiv(job.rows, 32)
        pitch = tl.cdiv(job.cols, 32)
        step = tl.program_id(1)
        while step < tl.cdiv(bands, BANDS) * tl.cdiv(pitch, WIDTH):
            band = step // tl.cdiv(pitch, WIDTH) * BANDS + tl.arange(0, BANDS)[:, None]
            entry = step % tl.cdiv(pitch, WIDTH) * WIDTH + tl.arange(0, WIDTH)[None, :]
            rank = band * 32 // job.chunk_rows
            row_at = rank.to(tl.int64) * packet_size + (band - rank * job.chunk_rows // 32).to(tl.int64) * pitch
            byte = tl.load(packets + job.scales + row_at + entry, (band < bands) & (entry < pitch), other=0)
            most = tl.maximum(most, byte.to(tl.int32))
            step += PARTS
        number += 1
    tl.store(largest + tl.program_id(0) * LARGEST_FIELDS + tl.program_id(1), formats.scale_value(tl.max(most)))


def _table(jobs: Sequence[GatheredStack], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(jobs, dtype=np.int64)).to(device)


def prepare_largest(weights: Sequence[Sequence[GatheredStack]], packet_size: int, device: torch.device) -> Prepared:
    """A launch on (packets, largest), given each weight's jobs."""
    first_jobs = torch.tensor([0, *itertools.accumulate(map(len, weights))], dtype=torch.int32, device=device)
    tables = _table([job for jobs in weights for job in jobs], device), first_jobs
    grid = len(weights), PARTS.value
    return Prepared(largest_gathered_kernel, grid, device, *tables, packet_size, BANDS=32, WIDTH=128, warps=16)


def prepare(
    jobs: Sequence[GatheredStack],
    packet_size: int,
    recipe: Recipe,
    device: torch.device,
    transposes: bool,
    dtype: torch.dtype | None,
) -> list[Prepared]:
    """Launches on the kernel's arguments up to `wanted`: one, and a second for rows of irregular length.

    `dtype` is that of `out`, or None.
    """
    launches = []
    warps = 2 if dtype is None else 4
    for regular in (True, False):
        chosen = [job for job in jobs if regular == all(n % 16 == 0 for n in (job.cols, job.out_cols, job.out))]
        if not chosen:
            continue
        counts = np.array([job.matrices * ceil_div(job.rows, 32) * ceil_div(job.cols, _WIDTH) for job in chosen])
        table = [job._replace(first_program=first) for job, first in zip(chosen, offsets_of(counts), strict=True)]
        work = np.repeat(np.arange(len(chosen), dtype=np.int32), counts)
        tables = torch.from_numpy(work).to(device), _table(table, device)
        has_whole_bands = all(job.rows % 32 == job.chunk_rows % 32 == 0 for job in chosen)
        constants: dict[str, Any] = {
            "PLANE": list(BLOCKS).index(recipe.planes[0]),
            "FORMAT": format_of(recipe, device),
            "REGULAR": regular,
            "WHOLE_BANDS": recipe.format.has_four_bits and has_whole_bands,
            "TRANSPOSE": transposes,
            "WIDTH": _WIDTH,
            "VECTOR": 16 // (dtype or torch.uint8).itemsize,
        }
        launches.append(Prepared(unpack_kernel, (len(work),), device, *tables, packet_size, warps=warps, **constants))
    return launches
