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
    first, last = cuts.stack.grid_rows(cuts.starts, cuts.stops, BLOCKS[plane])
    return (last - first) * cuts.stack.grid(BLOCKS[plane])[1]


def pack_tightly(cuts: Cuts, planes: Sequence[str], with_scales: bool) -> Packing:
    """Each rank's fragments end to end, after one vector that is left for the caster's status.

    Data is placed as far past a boundary as its shard is, so stores are aligned wherever the weight is cut.
    """
    length = cuts.stops - cuts.starts
    align = np.where(length >= _LARGE, _LINE, VECTOR)
    room = (length + align - 1) * (length > 0)
    data, scales, used = [], [], np.full((len(length), 1), VECTOR)
    for plane in planes:
        sizes = room + _scale_bytes(cuts, plane) * with_scales
        base = used + offsets_of(sizes)
        data.append(base + (cuts.starts - base) % align * (length > 0))
        scales.append(base + room)
        used = used + sizes.sum(1, keepdims=True)
    return Packing(np.stack(data), np.stack(scales), int(round_up(used.max(), VECTOR)))


def pack_evenly(cuts: Cuts, planes: Sequence[str]) -> Packing:
    """Any one of `planes`, in a slice for each weight that has the same place and size on every rank."""
    room = round_up((cuts.stops - cuts.starts).max(0), VECTOR)
    scales = np.max([_scale_bytes(cuts, plane) for plane in planes], axis=(0, 1))
    sizes = round_up(room + scales, np.where(room >= _LARGE, _LINE, VECTOR))
    data = np.broadcast_to(offsets_of(sizes), (1, *cuts.starts.shape))
    return Packing(data, data + room, int(sizes.sum()))
