"""Where a rank's fragments lie in its packet, the one byte buffer that it casts into and sends. Integers only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxshard.layout import Ints, offsets_of, round_up
from mxshard.plan import Cuts
from mxshard.recipe import BLOCKS

VECTOR = 16  # bytes in the widest load or store
_LINE = 128  # bytes in a cache line
_LARGE = 1 << 16  # a fragment this large can spare the padding to a cache line


class Packing(NamedTuple):
    """Byte offsets, each [planes, ranks, weights]. A fragment's scales are the whole grid rows that it touches."""

    data: Ints
    scales: Ints
    size: int


class Runs(NamedTuple):
    """Byte ranges to copy from one buffer to another."""

    source: Ints
    target: Ints
    length: Ints

    @classmethod
    def of(cls, source: Ints, target: Ints, length: Ints) -> Runs:
        """The non-empty runs among arrays of any one shape."""
        source, target, length = np.broadcast_arrays(source, target, length)
        return cls(source[length > 0], target[length > 0], length[length > 0])


def _scale_bytes(cuts: Cuts, plane: str) -> Ints:
    """[ranks, patterns]"""
    stack, starts, stops, *_ = cuts.patterns
    first, last = stack.grid_rows(starts, stops, BLOCKS[plane])
    return (last - first) * stack.grid(BLOCKS[plane])[1]


def pack_tightly(cuts: Cuts, planes: Sequence[str], with_scales: bool, ranks: slice) -> Packing:
    """Each rank's fragments end to end, after one vector that is left for the caster's status.

    Data is placed as far past a boundary as its shard is, so stores are aligned wherever the weight is cut. Offsets
    are worked out for `ranks` only; the size fits every rank.
    """
    length = cuts.patterns.stops - cuts.patterns.starts
    align = np.where(length >= _LARGE, _LINE, VECTOR) * (length > 0) + (length == 0)
    room = length + align - 1
    sizes = np.stack([room + _scale_bytes(cuts, plane) * with_scales for plane in planes])
    largest = VECTOR + (sizes.sum(0) @ np.bincount(cuts.pattern)).max()
    start, align, room, sizes = (
        v[..., ranks, :][..., cuts.pattern] for v in (cuts.patterns.starts, align, room, sizes)
    )
    totals = sizes.sum(2, keepdims=True)
    base = VECTOR + totals.cumsum(0) - totals + offsets_of(sizes)
    return Packing(base + (start - base) % align, base + room, int(round_up(largest, VECTOR)))


def pack_evenly(cuts: Cuts, planes: Sequence[str]) -> Packing:
    """Any one of `planes`, in a slice for each weight that has the same place and size on every rank."""
    room = round_up((cuts.patterns.stops - cuts.patterns.starts).max(0), VECTOR)[cuts.pattern]
    scales = np.max([_scale_bytes(cuts, plane) for plane in planes], axis=(0, 1))[cuts.pattern]
    sizes = round_up(room + scales, np.where(room >= _LARGE, _LINE, VECTOR))
    data = offsets_of(sizes)[None, None]
    return Packing(data, data + room, int(sizes.sum()))
