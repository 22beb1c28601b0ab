"""Many ranges copied in one launch: bytes, the seam scales of an earlier exchange, or the ranks' chunks of tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import Runs, ceil_div, expand_ranges, offsets_of
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats
from mxshard.kernels.launcher import Prepared, format_of

CHUNK_SIZE = 4096
SOURCES = tl.constexpr(8)
_PACKED_AT_ONCE = tl.constexpr(4096)


@triton.jit
def copy_kernel(source: tl.tensor, target: tl.tensor, chunks: tl.tensor, CHUNK: tl.constexpr) -> None:
    row = chunks + tl.program_id(0).to(tl.int64) * 3
    start, place, length = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    index = tl.arange(0, CHUNK)
    if (start | place | length) % 16 == 0:
        # These are multiples of 16 already. Rounding tells the compiler so, and it then uses vectors.
        inside = index < length // 16 * 16
        tl.store(target + place // 16 * 16 + index, tl.load(source + start // 16 * 16 + index, inside), inside)
    else:
        tl.store(target + place + index, tl.load(source + start + index, index < length), index < length)


def chunks_of(runs: Runs, device: torch.device) -> torch.Tensor:
    """[chunks, 3]: the runs, cut at multiples of the chunk size in the target so that only their ends are unaligned."""
    end = runs.target + runs.length
    run, chunk = expand_ranges(runs.target // CHUNK_SIZE, ceil_div(end, CHUNK_SIZE))
    first, last = np.maximum(chunk * CHUNK_SIZE, runs.target[run]), np.minimum((chunk + 1) * CHUNK_SIZE, end[run])
    chunks = np.stack([first + (runs.source - runs.target)[run], first, last - first], 1)
    return torch.from_numpy(chunks).to(device)


def prepare_copy(runs: Runs, device: torch.device) -> Prepared:
    chunks = chunks_of(runs, device)
    return Prepared(copy_kernel, (len(chunks),), device, chunks, CHUNK=CHUNK_SIZE)


@triton.jit
def adopt_seams_kernel(
    packet: tl.tensor,
    offered: tl.tensor,
    agreed: tl.tensor,
    chunks: tl.tensor,
    STALE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = chunks + tl.program_id(0).to(tl.int64) * 3
    entry, slot, length = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    index = tl.arange(0, CHUNK)
    inside = index < length
    moved = tl.load(packet + entry + index, inside, other=0) != tl.load(offered + slot + index, inside, other=0)
    scale = tl.where(moved, 255, tl.load(agreed + slot + index, inside))
    tl.store(packet + entry + index, scale.to(tl.uint8), inside)
    tl.store(packet + index * 0, tl.full((CHUNK,), STALE, tl.uint8), moved)


def prepare_adoption(runs: Runs, stale: int, device: torch.device) -> Prepared:
    """A launch on (packet, offered, agreed): the twin of `SeamExchange.adopt`, which says when the scales are stale."""
    chunks = chunks_of(runs, device)
    return Prepared(adopt_seams_kernel, (len(chunks),), device, chunks, STALE=stale, CHUNK=CHUNK_SIZE, warps=16)


@triton.jit
def _move(source: tl.tensor, target: tl.tensor, given: tl.tensor, room: tl.tensor, NATIVE: tl.constexpr) -> None:
    index = tl.max_contiguous(tl.arange(0, _PACKED_AT_ONCE), 4 if target.dtype.element_ty == tl.float32 else 8)
    x = formats.widen(tl.load(source + index, index < given, other=0.0))
    tl.store(target + index, formats.narrow(x, target.dtype.element_ty, NATIVE), index < room)


@triton.jit
def pack_chunks_kernel(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    e: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    h: tl.tensor,
    jobs: tl.tensor,
    NATIVE: tl.constexpr,
) -> None:
    """The sources are arguments, since they move at every step and a table of them would have to be uploaded."""
    number = tl.sum((tl.load(jobs + 5 * tl.arange(0, SOURCES)) <= tl.program_id(0)).to(tl.int32)) - 1
    source = a
    others = b, c, d, e, f, g, h
    job = jobs + 5 * number
    for other in tl.static_range(SOURCES - 1):
        source = tl.where(number == other + 1, others[other], source)
    done = (tl.program_id(0) - tl.load(job)) * _PACKED_AT_ONCE
    length = tl.load(job + 1)
    rank = tl.program_id(1)
    start, place = rank * length + done, tl.load(job + 2) + rank * tl.load(job + 3) + done
    room = tl.minimum(length - done, _PACKED_AT_ONCE).to(tl.int32)
    given = tl.minimum(tl.maximum(tl.load(job + 4) - start, 0), room).to(tl.int32)
    if (start | place | room | given) % 8 == 0:
        _move(source + start // 8 * 8, out + place // 8 * 8, given // 8 * 8, room // 8 * 8, NATIVE)
    else:
        _move(source + start, out + place, given, room, NATIVE)


def prepare_packing(shapes: Sequence[torch.Size], ranks: int, device: torch.device) -> list[Prepared]:
    """A launch for every `SOURCES` tensors, on (out, *those). Together they do what `torch._chunk_cat` does."""
    sizes = np.array([shape.numel() for shape in shapes])
    lengths = np.array([ceil_div(shape[0], ranks) * shape[1:].numel() for shape in shapes])
    # A job is a tensor's first program, its chunk's length and place in a rank's row, the row's length, and its size.
    jobs = np.stack(np.broadcast_arrays(0, lengths, offsets_of(lengths), lengths.sum(), sizes), 1)
    launches = []
    for own in np.split(jobs, range(SOURCES.value, len(jobs), SOURCES.value)):
        counts = ceil_div(own[:, 1], _PACKED_AT_ONCE.value)
        own[:, 0] = offsets_of(counts)
        table = np.pad(own, ((0, SOURCES.value - len(own)), (0, 0)), constant_values=counts.sum())
        grid = int(counts.sum()), ranks
        native = format_of(SQUARE, device).native
        launches.append(Prepared(pack_chunks_kernel, grid, device, torch.from_numpy(table).to(device), NATIVE=native))
    return launches
