"""Where a rank's fragments lie in its packet, the one byte buffer that it casts into and sends. Integers only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxshard.formats.chunks import Chunks
from mxshard.formats.format import Format
from mxshard.formats.ranges import Ints, offsets_of, round_up
from mxshard.sharded.plan import Cuts

VECTOR = 16  # bytes in the widest load or store
LINE = 128  # bytes in a cache line
_LARGE = 1 << 16  # a fragment this large can spare the padding to a cache line


class Packing(NamedTuple):
    """Byte offsets, each [planes, ranks, weights]. A fragment's scales are the whole grid rows that it touches."""

    data: Ints
    scales: Ints
    size: int


def pack_tightly(cuts: Cuts, formats: Sequence[Format], with_scales: bool, ranks: slice) -> Packing:
    """Each rank's fragments end to end, after one vector that is left for the caster's status.

    A fragment starts at the same offset from an alignment boundary as its shard does in the weight, so stores are
    aligned wherever the weight is cut. Offsets are worked out for `ranks` only; the size fits every rank.
    """
    stack, starts, stops, *_ = cuts.patterns
    length = formats[0].code_bytes(stops - starts)
    align = np.select([length == 0, length < _LARGE], [1, VECTOR], default=LINE)
    room = length + align - 1
    sizes = np.stack([room + stack.scale_count(starts, stops, format.block) * with_scales for format in formats])
    bytes_of_each_rank = sizes.sum(0) @ np.bincount(cuts.pattern)
    largest = VECTOR + bytes_of_each_rank.max()
    start, align, room, sizes = (v[..., ranks, :][..., cuts.pattern] for v in (starts, align, room, sizes))
    plane_sizes = sizes.sum(2, keepdims=True)
    plane_starts = VECTOR + plane_sizes.cumsum(0) - plane_sizes
    base = plane_starts + offsets_of(sizes)
    return Packing(base + (start - base) % align, base + room, int(round_up(largest, VECTOR)))


class ChunkPlace(NamedTuple):
    """Where one weight lies in every rank's packet. Its parts follow each other, each with room for a full chunk."""

    chunks: Chunks
    data: int
    scales: int
    scales_in_part: int
    data_in_part: int


class EvenPacking(NamedTuple):
    """A packet that holds any one of a recipe's planes: a vector for its status, all scales, and then all data."""

    places: tuple[ChunkPlace, ...]
    scales_end: int
    size: int

    def own(self, rank: int) -> tuple[Cuts, Packing]:
        """The same as flat shards, with each part of a weight counted as a weight."""
        shapes, bounds, data, scales = [], [], [], []
        for chunks, data_at, scales_at, scales_in_part, data_in_part in self.places:
            shapes += [chunks.part_shape(rank)] * chunks.parts
            bounds += [chunks.bounds(rank)] * chunks.parts
            data += [data_at + part * data_in_part for part in range(chunks.parts)]
            scales += [scales_at + part * scales_in_part for part in range(chunks.parts)]
        edges = np.stack(bounds, 1)
        return Cuts(shapes, edges[:-1], edges[1:]), Packing(np.array([[data]]), np.array([[scales]]), self.size)


def pack_evenly(weights: Sequence[Chunks], formats: Sequence[Format]) -> EvenPacking:
    in_part = [max(chunks.scale_count(format.block) for format in formats) for chunks in weights]
    data_in_part = [formats[0].code_bytes(chunks.elements) for chunks in weights]
    parts = np.array([chunks.parts for chunks in weights])
    scale_sizes, data_sizes = parts * in_part, round_up(parts * data_in_part, LINE)
    scales_end = round_up(VECTOR + int(scale_sizes.sum()), LINE)
    scales, data = VECTOR + offsets_of(scale_sizes), scales_end + offsets_of(data_sizes)
    places = tuple(map(ChunkPlace, weights, data.tolist(), scales.tolist(), in_part, data_in_part))
    return EvenPacking(places, scales_end, scales_end + int(data_sizes.sum()))
