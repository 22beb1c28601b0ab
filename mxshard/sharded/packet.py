"""Where a rank's fragments lie in its packet, the one byte buffer that it casts into and sends. Integers only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxshard.formats.ranges import Ints, offsets_of, round_up
from mxshard.formats.recipe import BLOCKS
from mxshard.sharded.plan import Cuts

VECTOR = 16  # bytes in the widest load or store
_LINE = 128  # bytes in a cache line
_LARGE = 1 << 16  # a fragment this large can spare the padding to a cache line


class Packing(NamedTuple):
    """Byte offsets, each [planes, ranks, weights]. A fragment's scales are the whole grid rows that it touches."""

    data: Ints
    scales: Ints
    size: int


def _scale_bytes(cuts: Cuts, plane: str) -> Ints:
    """[ranks, patterns]"""
    stack, starts, stops, *_ = cuts.patterns
    first, last = stack.grid_rows(starts, stops, BLOCKS[plane])
    return (last - first) * stack.grid(BLOCKS[plane])[1]


def pack_tightly(cuts: Cuts, planes: Sequence[str], with_scales: bool, ranks: slice) -> Packing:
    """Each rank's fragments end to end, after one vector that is left for the caster's status.

    A fragment starts at the same offset from an alignment boundary as its shard does in the weight, so stores are
    aligned wherever the weight is cut. Offsets are worked out for `ranks` only; the size fits every rank.
    """
    length = cuts.patterns.stops - cuts.patterns.starts
    align = np.select([length == 0, length < _LARGE], [1, VECTOR], default=_LINE)
    room = length + align - 1
    sizes = np.stack([room + _scale_bytes(cuts, plane) * with_scales for plane in planes])
    bytes_of_each_rank = sizes.sum(0) @ np.bincount(cuts.pattern)
    largest = VECTOR + bytes_of_each_rank.max()
    start, align, room, sizes = (
        v[..., ranks, :][..., cuts.pattern] for v in (cuts.patterns.starts, align, room, sizes)
    )
    plane_sizes = sizes.sum(2, keepdims=True)
    plane_starts = VECTOR + plane_sizes.cumsum(0) - plane_sizes
    base = plane_starts + offsets_of(sizes)
    return Packing(base + (start - base) % align, base + room, int(round_up(largest, VECTOR)))


def pack_evenly(cuts: Cuts, planes: Sequence[str]) -> Packing:
    """Any one of `planes`, in a slice for each weight that has the same place and size on every rank."""
    room = round_up((cuts.patterns.stops - cuts.patterns.starts).max(0), VECTOR)[cuts.pattern]
    scales = np.max([_scale_bytes(cuts, plane) for plane in planes], axis=(0, 1))[cuts.pattern]
    sizes = round_up(room + scales, np.where(room >= _LARGE, _LINE, VECTOR))
    data = offsets_of(sizes)[None, None]
    return Packing(data, data + room, int(sizes.sum()))
