"""The host side of tiles: their shape for each job, and the tiles that a shard owns."""

from __future__ import annotations

import functools
from typing import Any

import torch

from mxshard.formats.blocks import BAND, Block, Stack
from mxshard.formats.ranges import Ints
from mxshard.kernels.launcher import KernelConstant


class Tiling(KernelConstant):
    """How a kernel walks memory: the constant `TILING`."""

    width: int
    warp_width: int  # columns that one warp covers
    warps: int
    vector: int  # neighbouring elements in one thread
    regular: bool  # the row length, and any cut inside a tile, are multiples of 16
    loads: bool  # regular, and element 0 of the input weight would lie on a 16-byte boundary
    stores: bool  # the same for the outputs
    skewed: bool  # regular, and the unaligned input is read with `skew.load_skewed`


# (width, warp_width, warps, vector), tuned on Hopper
SHAPES = {
    "cast": (256, 64, 4, 16),
    "cast_many": (128, 64, 2, 16),
    "amax": (128, 32, 4, 8),
    "decode": (256, 256, 4, 16),
    "adamw": (64, 64, 4, 4),
}


def tile_shape(job: str) -> Block:
    return BAND, SHAPES[job][0]


@functools.cache
def tiling(job: str, regular: bool, loads: bool, stores: bool, skew_loads: bool = False) -> Tiling:
    """A caller that allows `skew_loads` must keep regular tiles `skew.OVERREAD` elements from the end of the input."""
    width, warp_width, warps, vector = SHAPES[job]
    loads, stores = regular and loads, regular and stores
    skewed = skew_loads and stores and not loads and vector == 16
    if not (loads or stores):
        warp_width, warps, vector = 32, max(warps, width // 32), 1
    elif not (stores and (loads or skewed)):
        vector = min(vector, 8)  # scalar accesses of a warp then fall in fewer cache lines
    return Tiling(
        width=width,
        warp_width=warp_width,
        warps=warps,
        vector=vector,
        regular=regular,
        loads=loads,
        stores=stores,
        skewed=skewed,
    )


def is_aligned(shard: torch.Tensor, start: int) -> bool:
    return (shard.data_ptr() - start * shard.element_size()) % 16 == 0


def extent(stack: Stack, start: Ints, stop: Ints) -> tuple[Any, ...]:
    """The fields of `tiles.Extent`."""
    return stack.rows, stack.cols, *divmod(start, stack.cols), *divmod(stop, stack.cols)


@functools.lru_cache(maxsize=4096)
def tile_ranges(stack: Stack, start: int, stop: int, job: str) -> list[tuple[int, int, bool]]:
    """A shard's tiles as (first, count, regular). A tile with an odd cut is set apart, so the rest stay regular."""
    block = tile_shape(job)
    first, last = stack.span(start, stop, block)
    if start == stop or stack.cols % 16 or not (start % 16 or stop % 16):
        return [(first, last - first, stack.cols % 16 == 0)]
    ranges = []
    for odd in sorted({stack.span(cut, cut + 1, block)[0] for cut in (start, stop) if cut % 16}):
        ranges += [(first, odd - first, True), (odd, 1, False)]
        first = odd + 1
    return [*ranges, (first, last - first, True)]
