"""The two ways in which ranks settle the scales of the blocks they share.

Both reduce amax as E8M0 bytes: these are monotone in amax, with NaN on top, so their MAX is the byte of the MAX.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.blocks import padded_shape
from mxshard.formats.ranges import Ints, Runs, offsets_of
from mxshard.formats.recipe import BLOCKS
from mxshard.kernels.copy import prepare_copy
from mxshard.runtime.dispatch import uses_triton
from mxshard.sharded.plan import Plan


def copier(runs: Runs, device: torch.device) -> Callable[[Tensor, Tensor], None]:
    """A function that copies `runs` from one buffer to another."""

    def copy(source: Tensor, target: Tensor) -> None:
        from_bytes, to_bytes = source.numpy(), target.numpy()
        for start, place, length in zip(*(field.tolist() for field in runs), strict=True):
            to_bytes[place : place + length] = from_bytes[start : start + length]

    return prepare_copy(runs, device) if uses_triton(device) else copy


class Exchange:
    """Says where a rank's scales live, and moves those it shares to and from `buffer`, which is all-reduced."""

    buffer: Tensor
    origin: Ints  # [planes, weights] where grid row 0 would lie in `scales(packet)`
    pitch: Ints  # [planes, weights] bytes from one grid row to the next

    def scales(self, packet: Tensor) -> Tensor:
        raise NotImplementedError

    def send(self, packet: Tensor) -> None:
        pass

    def receive(self, packet: Tensor) -> None:
        pass


class GridExchange(Exchange):
    """Reduces the whole padded grids, in place. Every rank ends with all scales."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        shapes = [padded_shape(*plan.stack.grid(BLOCKS[plane]), plane) for plane in plan.planes]
        heights, self.pitch = np.stack(shapes, 1)
        sizes = heights * self.pitch
        self.origin = offsets_of(sizes.ravel()).reshape(sizes.shape)
        self.buffer = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device=device)

    def scales(self, packet: Tensor) -> Tensor:
        return self.buffer


class SeamExchange(Exchange):
    """Reduces only the entries that a cut crosses. Scales live in the packet, at `places`, and travel with it."""

    def __init__(self, plan: Plan, places: Ints, device: torch.device) -> None:
        self.pitch = np.stack([plan.stack.grid(BLOCKS[plane])[1] for plane in plan.planes])
        self.origin = places - plan.first_row * self.pitch
        entry, slot, length, total = map(np.array, zip(*plan.seams, strict=True))
        runs = Runs.of(self.origin[:, None] + entry, offsets_of(total)[:, None, None] + slot, length)
        self._send, self._receive = copier(runs, device), copier(Runs(runs.target, runs.source, runs.length), device)
        self.buffer = torch.zeros(int(total.sum()), dtype=torch.uint8, device=device)

    def scales(self, packet: Tensor) -> Tensor:
        return packet

    def send(self, packet: Tensor) -> None:
        self._send(packet, self.buffer)

    def receive(self, packet: Tensor) -> None:
        self._receive(self.buffer, packet)
