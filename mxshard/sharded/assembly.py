"""Whole planes from the packets of all ranks."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.ranges import Ints, Runs, expand_ranges, offsets_of, round_up
from mxshard.formats.recipe import Recipe
from mxshard.sharded.exchange import Exchange, GridExchange, copier
from mxshard.sharded.packet import Packing, global_scales_in, view_at
from mxshard.sharded.plan import Cuts
from mxshard.tensors.planes import MXTensor, Plane


def _end_to_end(sizes: Ints) -> tuple[Ints, int]:
    """Aligned offsets for [planes, weights] sizes, and the total."""
    rooms = round_up(sizes, 128)
    return offsets_of(rooms.ravel()).reshape(sizes.shape), int(rooms.sum())


def _unpadding(exchange: Exchange, heights: Ints, widths: Ints, targets: Ints) -> Runs:
    """From padded grids to compact ones: one run for a grid whose rows have no padding, else one for each row."""
    counts = np.where(exchange.pitch == widths, 1, heights).ravel()
    grid, row = expand_ranges(0 * counts, counts)
    origin, pitch, target, width, size = (
        field.ravel()[grid] for field in (exchange.origin, exchange.pitch, targets, widths, heights * widths)
    )
    return Runs(origin + row * pitch, target + row * width, size // counts[grid])


class Assembly:
    """Two copies, of all data and of all scales, into two new buffers that the planes then view."""

    def __init__(self, cuts: Cuts, packing: Packing, recipe: Recipe, exchange: Exchange) -> None:
        self._cuts = cuts
        self._formats = recipe.formats
        self._exchange = exchange
        stack, format = cuts.stack, recipe.format
        blocks = [each.block for each in recipe.formats]
        device = exchange.buffer.device
        starts, stops = cuts.patterns.starts[:, cuts.pattern], cuts.patterns.stops[:, cuts.pattern]
        packets = np.arange(len(starts))[:, None] * packing.size
        heights, widths = np.stack([stack.grid(block) for block in blocks], 1)
        sizes = format.code_range(0, stack.numel, stack.cols)[1]
        self._data_at, self._data_size = _end_to_end(np.stack([sizes] * len(blocks)))
        self._scales_at, self._scales_size = _end_to_end(heights * widths)
        first, end = format.code_range(starts, stops, stack.cols)
        sources, targets = packets + packing.data, self._data_at[:, None] + first
        # Where a cut splits a byte, each rank leaves the other's half zero. The high halves are added afterwards.
        splits = format.leaves_half_a_byte(starts % stack.cols)
        self._copy_data = copier(Runs.of(sources + splits, targets + splits, end - first - splits), device)
        self._high_halves = None
        if splits.any():
            self._high_halves = [torch.from_numpy(each[0][splits]).to(device) for each in (sources, targets)]
        if isinstance(exchange, GridExchange):
            runs = _unpadding(exchange, heights, widths, self._scales_at)
        else:
            # The spans of neighbouring ranks overlap in their seams, where they hold the same bytes.
            low, high = np.stack([stack.span(starts, stops, block) for block in blocks], 1)
            runs = Runs.of(packets + packing.scales + low % widths[:, None], self._scales_at[:, None] + low, high - low)
        self._copy_scales = copier(runs, device)

    def __call__(self, packets: Tensor) -> list[MXTensor]:
        data, scales = packets.new_empty(self._data_size), packets.new_empty(self._scales_size)
        self._copy_data(packets, data)
        if self._high_halves is not None:
            sources, targets = self._high_halves
            data[targets] |= packets[sources]
        self._copy_scales(self._exchange.scales(packets), scales)
        data, scales = data.view(self._formats[0].element), scales.view(self._formats[0].scale)
        shapes = self._cuts.shapes
        global_scales: list[Tensor | None] = [None] * len(shapes)
        if self._formats[0].has_global_scale:
            every = global_scales_in(packets, self._cuts.slot_count).clone()
            slots = self._cuts.slots.tolist()
            global_scales = [view_at(every, slot, shape[:-2]) for slot, shape in zip(slots, shapes, strict=True)]
        weights: list[dict[str, Plane]] = [{} for _ in shapes]
        for format, data_at, scales_at in zip(self._formats, self._data_at, self._scales_at, strict=True):
            for planes, shape, start, first, global_scale in zip(
                weights, shapes, data_at.tolist(), scales_at.tolist(), global_scales, strict=True
            ):
                codes = view_at(data, start, format.code_shape(shape))
                grid = view_at(scales, first, format.scale_shape(shape))
                has_odd_cols = format.leaves_half_a_byte(shape[-1])
                planes[format.kind] = Plane(codes, grid, format.kind, global_scale, has_odd_cols)
        return [MXTensor(**planes) for planes in weights]
