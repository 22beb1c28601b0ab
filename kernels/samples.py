"""Evenly spaced 16-bit words from many tensors, collected in one launch."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div, expand_ranges, offsets_of
from mxshard.kernels.launcher import Prepared

CHUNK_SIZE = 512


@triton.jit
def sample_kernel(target: tl.tensor, chunks: tl.tensor, CHUNK: tl.constexpr) -> None:
    row = chunks + tl.program_id(0).to(tl.int64) * 4
    source = tl.load(row).to(tl.pointer_type(tl.int16))
    stride, place, length = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    index = tl.arange(0, CHUNK)
    tl.store(target + place + index, tl.load(source + index * stride, index < length), index < length)


def prepare_sampling(addresses: np.ndarray, strides: np.ndarray, counts: np.ndarray, device: torch.device) -> Prepared:
    """The launch writes each tensor's `count` words, `stride` words apart, after those of the tensor before it."""
    tensor, chunk = expand_ranges(np.zeros_like(counts), ceil_div(counts, CHUNK_SIZE))
    first, stride = chunk * CHUNK_SIZE, strides[tensor]
    place, length = offsets_of(counts)[tensor] + first, np.minimum(counts[tensor] - first, CHUNK_SIZE)
    chunks = np.stack([addresses[tensor] + 2 * first * stride, stride, place, length], 1)
    return Prepared(sample_kernel, (len(chunks),), device, torch.from_numpy(chunks).to(device), CHUNK=CHUNK_SIZE)
