"""Whole planes from the packets of all ranks."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from mxshard.exchange import Exchange, GridExchange, copier
from mxshard.layout import Ints, offsets_of, round_up, scale_shape
from mxshard.packet import Packing, Runs
from mxshard.plan import Cuts
from mxshard.recipe import BLOCKS, Recipe
from mxshard.tensor import MXTensor, Plane


def _end_to_end(sizes: Ints) -> tuple[Ints, int]:
    """Aligned offsets for [planes, weights] sizes, and the total."""
    rooms = round_up(sizes, 128)
    return offsets_of(rooms.ravel()).reshape(sizes.shape), int(rooms.sum())


class Assembly:
    def __init__(self, cuts: Cuts, packing: Packing, recipe: Recipe, exchange: Exchange) -> None:
        self._shapes, self._recipe, self._exchange = cuts.shapes, recipe, exchange
        stack, blocks, device = cuts.stack, [BLOCKS[plane] for plane in recipe.planes], exchange.buffer.device
        packets = np.arange(len(cuts.starts))[:, None] * packing.size
        self._heights, self._widths = np.stack([stack.grid(block) for block in blocks], 1)
        self._data_at, self._data_size = _end_to_end(np.stack([stack.numel] * len(blocks)))
        self._scales_at, self._scales_size = _end_to_end(self._heights * self._widths)
        runs = Runs.of(packets + packing.data, self._data_at[:, None] + cuts.starts, cuts.stops - cuts.starts)
        self._copy_data, self._copy_scales = copier(runs, device), None
        if not isinstance(exchange, GridExchange):
            # The spans of neighbouring ranks overlap in their seams, where they hold the same bytes.
            low, high = np.stack([stack.span(cuts.starts, cuts.stops, block) for block in blocks], 1)
            source = packets + packing.scales + low % self._widths[:, None]
            self._copy_scales = copier(Runs.of(source, self._scales_at[:, None] + low, high - low), device)

    def __call__(self, packets: Tensor) -> list[MXTensor]:
        data, scales = packets.new_empty(self._data_size), packets.new_empty(self._scales_size)
        self._copy_data(packets, data)
        if self._copy_scales is not None:
            self._copy_scales(packets, scales)
        else:
            self._unpad_grids(scales)
        data, scales = data.view(self._recipe.element), scales.view(torch.float8_e8m0fnu)
        tensors = []
        for shape, data_at, scales_at in zip(
            self._shapes, self._data_at.T.tolist(), self._scales_at.T.tolist(), strict=True
        ):
            planes = {
                name: Plane(_view(data, start, shape), _view(scales, first, scale_shape(shape, BLOCKS[name])), name)
                for name, start, first in zip(self._recipe.planes, data_at, scales_at, strict=True)
            }
            tensors.append(MXTensor(**planes))
        return tensors

    def _unpad_grids(self, scales: Tensor) -> None:
        fields = self._scales_at, self._heights, self._widths, self._exchange.origin, self._exchange.pitch
        for first, height, width, origin, pitch in zip(*(field.ravel().tolist() for field in fields), strict=True):
            _view(scales, first, (height, width)).copy_(
                _view(self._exchange.buffer, origin, (height, pitch))[:, :width]
            )


def _view(flat: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    return flat[start : start + math.prod(shape)].view(shape)
