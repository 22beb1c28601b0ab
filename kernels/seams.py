"""Adopting the seam scales of an earlier exchange, provided that this rank's part in it still holds."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import Runs
from mxshard.kernels.copy import CHUNK_SIZE, chunks_of
from mxshard.kernels.launcher import Prepared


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
    """A launch on (packet, offered, agreed): the twin of `SeamExchange.adopt`."""
    chunks = chunks_of(runs, device)
    return Prepared(adopt_seams_kernel, (len(chunks),), device, chunks, STALE=stale, CHUNK=CHUNK_SIZE, warps=16)
