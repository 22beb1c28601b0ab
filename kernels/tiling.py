"""The host side of tiles: their shape for each job, and the tiles that a shard owns."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np
import torch

from mxshard.formats.blocks import BAND, Block, Stack
from mxshard.formats.ranges import Ints
from mxshard.kernels.launcher import KernelConstant


class Rows(enum.Enum):
    """What a launch may assume of the rows of its tiles."""

    REGULAR = enum.auto()  # their length, and any cut inside a tile, are multiples of 16
    # Any length, but no cut lies inside a row of a tile. A cast under given scales must use ANY instead: its layout
    # would both join and split FP8 pairs, which ptxas 12.8 miscompiles.
    RAGGED = enum.auto()
    ANY = enum.auto()

    @classmethod
    def of_length(cls, cols: int) -> Rows:
        return cls.RAGGED if cols % 16 else cls.REGULAR


class Tiling(KernelConstant):
    """How a kernel walks memory: the constant `TILING`."""

    width: int
    warp_width: int  # columns that one warp covers
    warps: int
    vector: int  # neighbouring elements in one thread
    regular: bool  # as in `Rows.REGULAR`
    loads: bool  # regular, and element 0 of the input weight would lie on a 16-byte boundary
    stores: bool  # the same for the outputs
    skewed: bool  # regular, and the unaligned input is read with `skew.load_skewed`
    words: bool  # ragged rows: elements are read one at a time, and FP8 is written with `skew.store_as_words`
    in_runs: bool  # the aligned input is read with `skew.load_runs`
    alignment: int  # bytes; that of a regular tile's rows
    of_pairs: Tiling | None  # for the bytes that hold codes of four bits


# (width, warp_width, warps, vector), tuned on Hopper
SHAPES = {
    "cast": (256, 64, 4, 16),
    "cast_many": (128, 64, 2, 16),
    "amax": (128, 32, 4, 8),
    "decode": (256, 256, 4, 16),
    "adamw": (64, 64, 4, 4),
}
FOUR_BIT_SHAPES = SHAPES | {"cast_many": (256, 64, 4, 16), "decode": (256, 256, 4, 8)}
WORD_WARPS = {"cast": 8, "cast_many": 4}  # the jobs that write nothing but FP8, and their warps when they write words


def tile_shape(job: str, four_bits: bool = False) -> Block:
    return BAND, (FOUR_BIT_SHAPES if four_bits else SHAPES)[job][0]


@functools.cache
def tiling(job: str, four_bits: bool, rows: Rows, loads: bool, stores: bool, skew_loads: bool = False) -> Tiling:
    """A caller that allows `skew_loads` must keep regular tiles `skew.OVERREAD` elements from the end of the input."""
    width, warp_width, warps, vector = (FOUR_BIT_SHAPES if four_bits else SHAPES)[job]
    regular = rows is Rows.REGULAR
    loads, stores = regular and loads, regular and stores
    skewed = skew_loads and stores and not loads and vector == 16
    words = rows is Rows.RAGGED and job in WORD_WARPS and not four_bits
    if words:
        warp_width, warps, vector = 128, WORD_WARPS[job], 4
    elif not (loads or stores):
        warp_width, warps, vector = 32, max(warps, width // 32), 1 + four_bits
    elif not (stores and (loads or skewed)):
        vector = min(vector, 8)  # scalar accesses of a warp then fall in fewer cache lines
    fields: dict[str, Any] = {"width": width, "warp_width": warp_width, "warps": warps, "vector": vector}
    fields |= {"regular": regular, "loads": loads, "stores": stores, "skewed": skewed, "words": words}
    fields |= {"in_runs": four_bits and loads and vector == 16, "alignment": 16, "of_pairs": None}
    if four_bits:
        halved = {name: fields[name] // 2 for name in ("width", "warp_width", "vector", "alignment")}
        fields["of_pairs"] = Tiling(**fields | halved | {"skewed": False, "in_runs": False})
    return Tiling(**fields)


def is_aligned(shard: torch.Tensor, start: int) -> bool:
    return (shard.data_ptr() - start * shard.element_size()) % 16 == 0


def extent(stack: Stack, start: Ints, stop: Ints) -> tuple[Any, ...]:
    """The fields of `tiles.Extent`."""
    return stack.rows, stack.cols, *divmod(start, stack.cols), *divmod(stop, stack.cols)


def is_odd_cut(cut: Ints, cols: Ints) -> Ints:
    """Whether the tile that holds this element needs `Rows.ANY` if a shard starts or stops there."""
    return cut % np.where(cols % 16, cols, 16) != 0


def _tile_ranges(stack: Stack, start: int, stop: int, block: Block) -> list[tuple[int, int, Rows]]:
    """A shard's tiles as (first, count, rows). A tile with an odd cut is set apart, so that the rest stay fast."""
    rows = Rows.of_length(stack.cols)
    first, last = stack.span(start, stop, block)
    odd_tiles = {stack.span(cut, cut + 1, block)[0] for cut in (start, stop) if is_odd_cut(cut, stack.cols)}
    ranges = []
    for odd in sorted(tile for tile in odd_tiles if first <= tile < last):
        ranges += [(first, odd - first, rows), (odd, 1, Rows.ANY)]
        first = odd + 1
    return [*ranges, (first, last - first, rows)]


@functools.lru_cache(maxsize=4096)
def shard_launches(
    job: str, four_bits: bool, stack: Stack, start: int, stop: int, loads: bool, stores: bool, measures: bool = True
) -> list[tuple[tuple[int], tuple[int, ...], Tiling]]:
    """The launches that cover a shard, each as its grid, its first tile followed by the extent, and its `TILING`."""
    launches = []
    for first, count, rows in _tile_ranges(stack, start, stop, tile_shape(job, four_bits)):
        rows = Rows.ANY if rows is Rows.RAGGED and not measures else rows
        launches.append(((count,), (first, *extent(stack, start, stop)), tiling(job, four_bits, rows, loads, stores)))
    return launches
