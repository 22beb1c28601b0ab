"""A checksum of each of many tensors, in one launch.

tensors   int64 [tensors, 3]: its address, its length in 16-bit words, and its first program
work      int32 [programs]: the tensor of each program, which reads one chunk of it
"""

from __future__ import annotations

import functools

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div, offsets_of
from mxshard.kernels.launcher import Prepared

CHUNK_SIZE = 1 << 13
# Each word is multiplied by an odd number that depends on its place, so any change to one word shows, and so do swaps.
MIXER = tl.constexpr(0x3779B1)


@triton.jit
def checksum_kernel(
    sums: tl.tensor, work: tl.tensor, tensors: tl.tensor, CHUNK: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    number = tl.load(work + tl.program_id(0))
    row = tensors + number * 3
    chunk = tl.program_id(0) - tl.load(row + 2)
    source = tl.load(row).to(tl.pointer_type(tl.int16)) + chunk * CHUNK
    if ALIGNED:
        source = tl.multiple_of(source, 16)
    length = tl.load(row + 1) - chunk * CHUNK
    index = tl.arange(0, CHUNK)
    if length >= CHUNK:  # a mask would stop the compiler from using vectors
        words = tl.load(source + index)
    else:
        words = tl.load(source + index, index < length, other=0)
    terms = tl.reshape(words.to(tl.int32) * (index * MIXER | 1), (CHUNK // 8, 8))
    total = tl.sum(tl.sum(terms, 1).to(tl.int64)).to(tl.int32)  # Triton 3.8's interpreter does not let a scalar wrap
    tl.atomic_add(sums + number, total * (chunk.to(tl.int32) * MIXER | 1), sem="relaxed")


@functools.lru_cache(8)
def prepare(addresses: tuple[int, ...], lengths: tuple[int, ...], device: torch.device) -> Prepared:
    """A launch that adds to an int32 for each tensor."""
    counts = ceil_div(np.array(lengths), CHUNK_SIZE)
    work = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    tensors = np.stack([np.array(addresses), np.array(lengths), offsets_of(counts)], 1)
    tables = (torch.from_numpy(table).to(device) for table in (work, tensors))
    aligned = all(address % 16 == 0 for address in addresses)
    return Prepared(checksum_kernel, (len(work),), device, *tables, warps=8, CHUNK=CHUNK_SIZE, ALIGNED=aligned)
