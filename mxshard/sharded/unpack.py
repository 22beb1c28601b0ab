"""Whole weights from the even packets of all ranks, end to end in one flat buffer."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.formats.blocks import BAND, Stack
from mxshard.formats.format import ROW_BLOCK, SQUARE_FORMAT, Format
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import Recipe
from mxshard.kernels import unpack as unpack_kernel
from mxshard.kernels.products.tokens import Operand, as_operand
from mxshard.kernels.unpack import BOUND, LARGEST_FIELDS, PARTS, GatheredStack
from mxshard.runtime.dispatch import uses_triton
from mxshard.runtime.profiling import profiled
from mxshard.sharded.packet import ChunkPlace, global_scales_in, view_at
from mxshard.tensors.operands import Matrix, largest_scale, shift_weights
from mxshard.tensors.planes import Plane

Products = Sequence[tuple[int, ...]]

_ALIGNMENT = 256  # elements
_MOST_PRODUCTS = 16  # a group with more is not one block, and a second copy of its weights would take too much memory
_MOST_JOINED = 3  # as q, k and v are. A product of more weights shifts them itself.


class Slot(NamedTuple):
    """One weight's offsets in the flat buffer. That of the scales is for a plane that is kept."""

    elements: int
    scales: int


class Unpacker:
    """Fills a buffer of `dtype` with decoded weights; or, if that is uint8, with their square planes as they are.

    Args:
        products: For weights that are multiplied in FP8: the indices of each product's, which have equal columns.

    Attributes:
        products: Those that a call can leave ready for their GEMM.
        ready_size: The bytes that they take.
        largest, bounds: With products, each weight's largest scale, and 448 times that. Each call fills them.
    """

    def __init__(
        self, places: Sequence[ChunkPlace], dtype: torch.dtype, device: torch.device, products: Products | None = None
    ) -> None:
        self._places = tuple(places)
        self._dtype = dtype
        self._keeps_planes = dtype == torch.uint8
        self.slots: list[Slot] = []
        self.size = 0
        for place in places:
            count = math.prod(place.chunks.shape)
            scales_at = self.size + round_up(count, _ALIGNMENT)
            self.slots.append(Slot(self.size, scales_at))
            scales = math.prod(SQUARE_FORMAT.scale_shape(place.chunks.shape)) if self._keeps_planes else 0
            self.size = scales_at + round_up(scales, _ALIGNMENT)
        self._launches: dict[tuple[Recipe, int, int | None], Any] = {}
        self._largest: Tensor | None = None
        if products is not None:
            self._largest = torch.zeros(len(places), LARGEST_FIELDS.value, dtype=torch.float32, device=device)
            self.largest, self.bounds = ([_own(row[at.value]) for row in self._largest] for at in (PARTS, BOUND))
            self._plan_products(products if len(products) <= _MOST_PRODUCTS else (), device)

    def _plan_products(self, products: Products, device: torch.device) -> None:
        chunks = [place.chunks for place in self._places]
        is_regular = [not (each.by_columns or each.shape[0] % BAND or each.shape[1] % 16) for each in chunks]
        self.products = [
            each for each in products if len(each) <= _MOST_JOINED and all(is_regular[index] for index in each)
        ]
        self._shapes = [
            (sum(chunks[index].shape[0] for index in each), chunks[each[0]].shape[1]) for each in self.products
        ]
        *self._codes_at, self.ready_size = itertools.accumulate(map(math.prod, self._shapes), initial=0)
        *self._scales_at, size = itertools.accumulate(map(max, self._shapes), initial=0)
        # One set of scales for each summed dimension. Their views are made here, to spare each layer the host time.
        self._ready_scales = torch.empty(2, size, dtype=torch.float32, device=device).unbind()
        self._scale_views = [
            [scales[None, at : at + shape[1 - dim]] for at, shape in zip(self._scales_at, self._shapes, strict=True)]
            for dim, scales in enumerate(self._ready_scales)
        ]

    def ready_operand(self, ready: Tensor, number: int, summed_dim: int) -> Operand:
        """What `shift_weights` would return for a product that a call has left in `ready`."""
        rows, cols = self._shapes[number]
        scales = self._scale_views[summed_dim][number]
        shape, strides = ((cols, rows), (1, cols)) if summed_dim else ((rows, cols), (1, rows))
        return as_operand((ready.as_strided(shape, strides, self._codes_at[number]), scales))

    def __call__(
        self,
        packets: Tensor,
        recipe: Recipe,
        out: Tensor | None,
        ready: Tensor | None = None,
        wanted: int = 0,
        summed_dim: int = 1,
    ) -> None:
        """`packets` is [ranks, bytes], and holds the one plane of `recipe`. `wanted` has a bit for each product.

        With no `out`, only the products are written.
        """
        with profiled("decode"):
            if not uses_triton(packets.device):
                self._unpack_in_torch(packets, recipe, out, ready, wanted, summed_dim)
                return
            key = recipe, packets.shape[1], None if ready is None else summed_dim
            if key not in self._launches:
                self._launches[key] = _prepare(
                    self._jobs_of_each_weight(key[1]), self._dtype, *key, self._largest is not None, packets.device
                )
            measure, with_out, without_out = self._launches[key]
            if measure is not None:
                measure(packets, self._largest)
            ready_scales = None if ready is None else self._ready_scales[summed_dim]
            for launch in without_out if out is None else with_out:
                launch(packets, out, self._largest, ready, ready_scales, wanted=wanted)

    def _jobs_of_each_weight(self, packet_size: int) -> tuple[tuple[GatheredStack, ...], ...]:
        fields: list[dict[str, int]] = [{"weight": index} for index in range(len(self.slots))]
        for number, product in enumerate(self.products if self._largest is not None else ()):
            top = 0
            for index in product:
                partners = [other for other in product if other != index] + [index, index]
                fields[index].update(product=number, partner=partners[0], second_partner=partners[1])
                fields[index].update(ready=self._codes_at[number], ready_scales=self._scales_at[number])
                fields[index].update(ready_top=top, ready_rows=self._shapes[number][0])
                top += self._places[index].chunks.shape[0]
        return tuple(
            tuple(job._replace(**own) for job in _jobs(place, slot, packet_size))
            for place, slot, own in zip(self._places, self.slots, fields, strict=True)
        )

    def _unpack_in_torch(
        self, packets: Tensor, recipe: Recipe, out: Tensor | None, ready: Tensor | None, wanted: int, summed_dim: int
    ) -> None:
        (format,) = recipe.formats
        planes = {}
        for index, (place, slot) in enumerate(zip(self._places, self.slots, strict=True)):
            data, scales = _assemble(packets, place, format)
            shape = place.chunks.shape
            if out is not None and self._keeps_planes:
                view_at(out, slot.elements, shape).copy_(data)
                view_at(out, slot.scales, scales.shape).copy_(scales)
            elif out is not None:
                plane = Plane.of_bytes(data, scales, format, global_scales_of(place, packets[0], format), shape[-1])
                plane.decode_into(view_at(out, slot.elements, shape))
            if self._largest is not None:
                planes[index] = Matrix(data, scales, largest_scale(scales))
                self._largest[index, PARTS.value] = planes[index].largest
                self._largest[index, BOUND.value] = planes[index].largest * torch.finfo(format.element).max
        if ready is None:
            return
        for number, product in enumerate(self.products):
            if wanted >> number & 1:
                shifted = shift_weights([planes[index] for index in product], summed_dim, packets)
                torch._foreach_copy_(self.ready_operand(ready, number, summed_dim), shifted)  # type: ignore[arg-type]


def _own(view: Tensor) -> Tensor:
    """The same memory with a version of its own, so that autograd does not see it refilled."""
    return view.new_empty(0).set_(view.untyped_storage(), view.storage_offset(), view.shape)  # type: ignore[call-overload]


@functools.lru_cache(32)  # layers repeat
def _prepare(
    weights: Any, dtype: torch.dtype, recipe: Recipe, size: int, summed_dim: Any, measures: bool, device: torch.device
) -> Any:
    """Both kinds of launch at once, since a CUDA graph that needs the other one cannot upload its tables."""
    prepare = functools.partial(unpack_kernel.prepare, sum(weights, ()), size, recipe, device, summed_dim == 0)
    measure = unpack_kernel.prepare_largest(weights, size, device) if measures else None
    return measure, prepare(dtype), [] if summed_dim is None else prepare(None)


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
        global_scales=place.global_scales,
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


def global_scales_of(place: ChunkPlace, packet: Tensor, format: Format) -> Tensor | None:
    if not format.has_global_scale:
        return None
    stack = place.chunks.shape[:-2]
    return global_scales_in(packet, math.prod(stack), place.global_scales).view(stack)


def _assemble(packets: Tensor, place: ChunkPlace, format: Format) -> tuple[Tensor, Tensor]:
    """One weight's data and compact scales, as bytes."""
    chunks, block = place.chunks, format.block
    holders = list(filter(chunks.length_on, range(chunks.ranks)))
    if chunks.by_columns:
        data = [view_at(packets[rank], place.data, format.code_shape(chunks.part_shape(rank))) for rank in holders]
        grids = [view_at(packets[rank], place.scales, format.scale_shape(chunks.part_shape(rank))) for rank in holders]
        return torch.cat(data, -1), torch.cat(grids, -1)
    stack = Stack.of(chunks.part_shape(0))
    bounds = chunks.bounds(0).tolist()
    height, width = stack.grid(block)
    elements = packets.new_empty(chunks.parts, math.prod(format.code_shape(stack)))
    scales = packets.new_empty(chunks.parts, height * width)
    for rank in holders:
        start, stop = bounds[rank : rank + 2]
        first, end = format.code_range(start, stop, stack.cols)
        sent = view_at(packets[rank], place.data, (chunks.parts, place.data_in_part))
        elements[:, first:end] = sent[:, : end - first]
        low, high = (row * width for row in stack.grid_rows(start, stop, block))
        sent = view_at(packets[rank], place.scales, (chunks.parts, place.scales_in_part))
        scales[:, low:high] = sent[:, : high - low]
    return elements.view(format.code_shape(chunks.shape)), scales.view(format.scale_shape(chunks.shape))
