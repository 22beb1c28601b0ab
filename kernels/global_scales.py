"""NVFP4's global scales, and the amax that ranks exchange for it: each matrix's, and each seam's.

An amax is kept as the bits of a float32, in an int32. These order like the floats, with NaN on top.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxshard.formats.format import GLOBAL_RANGE
from mxshard.formats.ranges import ceil_div
from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import launch
from mxshard.kernels.tiles import Tile

_CHUNK = 256
_GLOBAL_RANGE = tl.constexpr(GLOBAL_RANGE)


@triton.jit
def raise_matrix_amax(x: tl.tensor, amax: tl.tensor, earlier: tl.tensor, FORMAT: tl.constexpr) -> None:
    """`earlier` is any value that `amax` has had. Few tiles exceed it, and so few queue for the one address."""
    largest = formats.amax(formats.amax(formats.amax(x, 2, FORMAT.native), 0, FORMAT.native), 1, FORMAT.native)
    bits = formats.magnitude(tl.reshape(largest, ()))
    tl.atomic_max(amax, bits, mask=bits > earlier, sem="relaxed")


@triton.jit
def locate_seams(
    amax: tl.tensor,
    runs: tl.tensor,
    pitch: tl.tensor,
    tile: Tile,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The slot in `amax` of each of a tile's blocks, and the mask of those that are seams.

    `runs` points at the entry, slot and length of the seams at the shard's head, and then of those at its tail.
    """
    entry, exists = tiles.locate_entries(pitch * 0, pitch, tile, PLANE, FORMAT, TILING)
    in_head, in_tail = entry - tl.load(runs), entry - tl.load(runs + 3)
    is_head = (in_head >= 0) & (in_head < tl.load(runs + 2))
    is_tail = (in_tail >= 0) & (in_tail < tl.load(runs + 5))
    slot = tl.where(is_head, tl.load(runs + 1) + in_head, tl.load(runs + 4) + in_tail)
    return (amax + slot)[:, :, None], (exists & (is_head | is_tail))[:, :, None]


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["amax", "out"])
def global_scales_kernel(amax: tl.tensor, out: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> None:
    index = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    bits = formats.magnitude(tl.load(amax + index, index < count, other=0))
    scale = tl.minimum(formats.as_bits(tl.div_rn(_GLOBAL_RANGE, formats.as_float(bits))), 0x7F7FFFFF)
    scale = tl.where(bits == 0, 127 << 23, tl.where(bits < 0x7F800000, scale, 0x7FC00000))
    tl.store(out + index, formats.as_float(scale), index < count)


def fill(amax: torch.Tensor, out: torch.Tensor) -> None:
    """The twin of `reference.global_scales`, from the first entries of `amax`."""
    count = out.numel()
    launch(global_scales_kernel, (ceil_div(count, _CHUNK),), out.device, amax, out, count, CHUNK=_CHUNK)
