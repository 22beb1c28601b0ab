"""Where a rank's fragments lie in its packet, the one byte buffer that it casts into and sends.

It starts with a vector for its status. For NVFP4 the global scales of all weights follow, the same on every rank.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.chunks import Chunks
from mxshard.formats.format import STATUS_BYTES, Format
from mxshard.formats.ranges import Ints, offsets_of, round_up
from mxshard.sharded.plan import Cuts, global_slots

VECTOR = 16  # bytes in the widest load or store
LINE = 128  # bytes in a cache line
_LARGE = 1 << 16  # a fragment this large can spare the padding to a cache line


class Packing(NamedTuple):
    """Byte offsets, each [planes, ranks, weights]. A fragment's scales are the whole grid rows that it touches."""

    data: Ints
    scales: Ints
    size: int


def view_at(flat: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    return flat[start : start + math.prod(shape)].view(shape)


def global_scales_in(packet: Tensor, count: int, start: int = STATUS_BYTES) -> Tensor:
    return packet[start : start + 4 * count].view(torch.float32)


def _header_size(slot_count: int, format: Format) -> int:
    return STATUS_BYTES + round_up(4 * slot_count, VECTOR) * format.has_global_scale


def pack_tightly(cuts: Cuts, formats: Sequence[Format], with_scales: bool, ranks: slice) -> Packing:
    """Each rank's fragments end to end.

    A fragment starts at the same offset from an alignment boundary as its shard does in the weight, so stores are
    aligned wherever the weight is cut. Offsets are worked out for `ranks` only; the size fits every rank.
    """
    stack, starts, stops, *_ = cuts.patterns
    first, end = formats[0].code_range(starts, stops, stack.cols)
    length = end - first
    header = _header_size(cuts.slot_count, formats[0])
    align = np.select([length == 0, length < _LARGE], [1, VECTOR], default=LINE)
    room = length + align - 1
    sizes = np.stack([room + stack.scale_count(starts, stops, format.block) * with_scales for format in formats])
    bytes_of_each_rank = sizes.sum(0) @ np.bincount(cuts.pattern)
    largest = header + bytes_of_each_rank.max()
    start, align, room, sizes = (v[..., ranks, :][..., cuts.pattern] for v in (first, align, room, sizes))
    plane_sizes = sizes.sum(2, keepdims=True)
    plane_starts = header + plane_sizes.cumsum(0) - plane_sizes
    base = plane_starts + offsets_of(sizes)
    return Packing(base + (start - base) % align, base + room, int(round_up(largest, VECTOR)))


class ChunkPlace(NamedTuple):
    """Where one weight lies in every rank's packet. Its parts follow each other, each with room for a full chunk."""

    chunks: Chunks
    data: int
    scales: int
    scales_in_part: int
    data_in_part: int
    global_scales: int

    def moved_by(self, shift: int) -> ChunkPlace:
        return self._replace(
            data=self.data + shift, scales=self.scales + shift, global_scales=self.global_scales + shift
        )


class EvenPacking(NamedTuple):
    """A packet that holds any one of a recipe's planes: all scales, and then all data."""

    places: tuple[ChunkPlace, ...]
    scales_end: int
    size: int

    def own(self, rank: int) -> tuple[Cuts, Packing]:
        """The same as flat shards, with each part of a weight counted as a weight."""
        parts = []
        for chunks, data_at, scales_at, scales_in_part, data_in_part, global_scales in self.places:
            shape, own_bounds = chunks.part_shape(rank), chunks.bounds(rank)
            for part in range(chunks.parts):
                slot = (global_scales - STATUS_BYTES) // 4 + part * math.prod(shape[:-2])
                offsets = data_at + part * data_in_part, scales_at + part * scales_in_part
                parts.append((shape, own_bounds, slot, *offsets))
        shapes, bounds, slots, data, scales = zip(*parts, strict=True)
        edges = np.stack(bounds, 1)
        cuts = Cuts(shapes, edges[:-1], edges[1:], np.array(slots))
        return cuts, Packing(np.array([[data]]), np.array([[scales]]), self.size)


def pack_evenly(
    weights: Sequence[Chunks], formats: Sequence[Format], scale_groups: Sequence[Hashable] | None = None
) -> EvenPacking:
    in_part = [max(chunks.scale_count(format.block) for format in formats) for chunks in weights]
    data_in_part = [formats[0].code_range(0, chunks.elements, chunks.part_shape(0)[-1])[1] for chunks in weights]
    matrices = np.array([math.prod(chunks.shape[:-2]) for chunks in weights])
    slots = global_slots(matrices, scale_groups)
    header = _header_size(int((slots + matrices).max()), formats[0])
    parts = np.array([chunks.parts for chunks in weights])
    scale_sizes, data_sizes = parts * in_part, round_up(parts * data_in_part, LINE)
    scales_end = round_up(header + int(scale_sizes.sum()), LINE)
    scales, data = header + offsets_of(scale_sizes), scales_end + offsets_of(data_sizes)
    fields = data.tolist(), scales.tolist(), in_part, data_in_part, (STATUS_BYTES + 4 * slots).tolist()
    places = tuple(map(ChunkPlace, weights, *fields))
    return EvenPacking(places, scales_end, scales_end + int(data_sizes.sum()))
