"""Many byte ranges copied in one launch: as they are, or as the seam scales of an earlier exchange."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import Runs, ceil_div, expand_ranges
from mxshard.kernels.launcher import Prepared

CHUNK_SIZE = 4096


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
