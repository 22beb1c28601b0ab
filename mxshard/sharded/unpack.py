"""Whole weights from the even packets of all ranks, end to end in one flat buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.format import ROW_BLOCK, SQUARE_FORMAT, Format
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import Recipe
from mxshard.kernels import unpack as unpack_kernel
from mxshard.kernels.unpack import GatheredStack
from mxshard.runtime.dispatch import uses_triton
from mxshard.runtime.profiling import profiled
from mxshard.sharded.assembly import view_at
from mxshard.sharded.packet import ChunkPlace
from mxshard.tensors.operands import largest_scale
from mxshard.tensors.planes import Plane

_ALIGNMENT = 256  # elements


class Slot(NamedTuple):
    """One weight's offsets in the flat buffer. The last two are for a plane that is kept."""

    elements: int
    scales: int
    largest_scale: int  # counted in float32s


class Unpacker:
    """Fills a buffer of `dtype` with decoded weights; or, if that is uint8, with their square planes as they are."""

    def __init__(self, places: Sequence[ChunkPlace], dtype: torch.dtype) -> None:
        self._places, self._dtype, self._keeps_planes = tuple(places), dtype, dtype == torch.uint8
        self.slots: list[Slot] = []
        self.size = round_up(16 * len(places), _ALIGNMENT) if self._keeps_planes else 0
        for index, place in enumerate(places):
            count = math.prod(place.chunks.shape)
            scales_at = self.size + round_up(
                SQUARE_FORMAT.code_bytes(count) if self._keeps_planes else count, _ALIGNMENT
            )
            self.slots.append(Slot(self.size, scales_at, 4 * index))  # the compiler wants its inputs 16 bytes apart
            scales = math.prod(SQUARE_FORMAT.scale_shape(place.chunks.shape)) if self._keeps_planes else 0
            self.size = scales_at + round_up(scales, _ALIGNMENT)
        self._launches: dict[tuple[Recipe, int], Any] = {}

    def __call__(self, packets: Tensor, recipe: Recipe, out: Tensor) -> None:
        """`packets` is [ranks, bytes], and holds the one plane of `recipe`."""
        with profiled("decode"):
            if not uses_triton(out.device):
                self._unpack_in_torch(packets, recipe, out)
                return
            if self._keeps_planes:
                out[: 16 * len(self.slots)].zero_()
            key = recipe, packets.shape[1]
            if key not in self._launches:
                self._launches[key] = _prepare(self._places, tuple(self.slots), self._dtype, *key, out.device)
            for launch in self._launches[key]:
                launch(packets, out)

    def _unpack_in_torch(self, packets: Tensor, recipe: Recipe, out: Tensor) -> None:
        (format,) = recipe.formats
        for place, slot in zip(self._places, self.slots, strict=True):
            data, scales = _assemble(packets, place, format)
            elements = view_at(out, slot.elements, data.shape)
            if self._keeps_planes:
                elements.copy_(data)
                view_at(out, slot.scales, scales.shape).copy_(scales)
                out.view(torch.float32)[slot.largest_scale] = largest_scale(scales)
            else:
                Plane.of_bytes(data, scales, format).decode_into(elements)


@functools.lru_cache(16)  # layers repeat
def _prepare(places: Any, slots: Any, dtype: torch.dtype, recipe: Recipe, size: int, device: torch.device) -> Any:
    jobs = [job for place, slot in zip(places, slots, strict=True) for job in _jobs(place, slot, size)]
    return unpack_kernel.prepare(jobs, size, recipe, dtype, device)


def _jobs(place: ChunkPlace, slot: Slot, packet_size: int) -> Iterator[GatheredStack]:
    chunks = place.chunks
    matrices, rows, cols = Stack.of(chunks.shape)
    whole = GatheredStack(
        matrices=matrices,
        rows=rows,
        cols=cols,
        part_rows=matrices * rows // chunks.parts,
        chunk_rows=matrices * rows if chunks.by_columns else chunks.elements // cols,
        data=place.data,
        scales=place.scales,
        scales_in_part=place.scales_in_part,
        out=slot.elements,
        out_cols=cols,
        out_scales=slot.scales,
        out_largest=slot.largest_scale,
    )
    if not chunks.by_columns:
        yield whole
        return
    for rank in filter(chunks.length_on, range(chunks.ranks)):
        left = rank * chunks.length
        yield whole._replace(
            cols=chunks.length_on(rank),
            data=place.data + rank * packet_size,
            scales=place.scales + rank * packet_size,
            out=slot.elements + left,
            out_scales=slot.scales + left // ROW_BLOCK,
        )


def _assemble(packets: Tensor, place: ChunkPlace, format: Format) -> tuple[Tensor, Tensor]:
    """One weight's data and compact scales, as bytes."""
    chunks, block = place.chunks, format.block
    holders = list(filter(chunks.length_on, range(chunks.ranks)))
    if chunks.by_columns:
        data = [view_at(packets[rank], place.data, chunks.part_shape(rank)) for rank in holders]
        grids = [view_at(packets[rank], place.scales, format.scale_shape(chunks.part_shape(rank))) for rank in holders]
        return torch.cat(data, -1), torch.cat(grids, -1)
    stack, bounds = Stack.of(chunks.part_shape(0)), chunks.bounds(0).tolist()
    height, width = stack.grid(block)
    elements, scales = packets.new_empty(chunks.parts, stack.numel), packets.new_empty(chunks.parts, height * width)
    for rank in holders:
        start, stop = bounds[rank : rank + 2]
        elements[:, start:stop] = view_at(packets[rank], place.data, (chunks.parts, chunks.elements))[:, : stop - start]
        low, high = (row * width for row in stack.grid_rows(start, stop, block))
        scales[:, low:high] = view_at(packets[rank], place.scales, (chunks.parts, place.scales_in_part))[
            :, : high - low
        ]
    return elements.view(chunks.shape), scales.view(format.scale_shape(chunks.shape))
