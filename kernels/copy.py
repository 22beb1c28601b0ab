"""Many byte ranges copied in one launch."""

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
