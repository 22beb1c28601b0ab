"""The ways in which ranks all-reduce the scales of the blocks they share.

MX formats reduce amax as E8M0 bytes: these are monotone in amax, with NaN on top, so their MAX is the byte of the MAX.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.blocks import padded_shape
from mxshard.formats.format import NAN_BYTE
from mxshard.formats.ranges import Ints, Runs, offsets_of
from mxshard.kernels.copy import prepare_adoption, prepare_copy
from mxshard.runtime.dispatch import uses_triton
from mxshard.sharded.plan import Plan

# Bits of the status in a packet's first byte, under `Pipeline.cast_with_seams`.
STALE_SEAMS, BAD_MASTER, BAD_FROZEN_WEIGHT = 1, 2, 4


def copier(runs: Runs, device: torch.device) -> Callable[[Tensor, Tensor], None]:
    """A function that copies `runs` from one buffer to another."""

    def copy(source: Tensor, target: Tensor) -> None:
        for start, place, length in zip(*(field.tolist() for field in runs), strict=True):
            target[place : place + length] = source[start : start + length]

    return prepare_copy(runs, device) if uses_triton(device) else copy


class Exchange:
    """Says where a rank's scales live, and moves those it shares to and from `buffer`, which is all-reduced."""

    buffer: Tensor
    origin: Ints  # [planes, weights] where grid row 0 would lie in `scales(packet)`
    pitch: Ints  # [planes, weights] bytes from one grid row to the next
    amax_places: Ints = None  # for NVFP4, [weights, 7]: the slot of a weight's first matrix, and its runs of seams

    def scales(self, packet: Tensor) -> Tensor:
        return packet

    def send(self, packet: Tensor) -> None:
        pass

    def receive(self, packet: Tensor) -> None:
        pass


class GridExchange(Exchange):
    """Reduces the whole padded grids, in place. Every rank ends with all scales."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        shapes = [padded_shape(*plan.stack.grid(format.block), format.kind) for format in plan.formats]
        heights, self.pitch = np.stack(shapes, 1)
        sizes = heights * self.pitch
        self.origin = offsets_of(sizes.ravel()).reshape(sizes.shape)
        self.buffer = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device=device)

    def scales(self, packet: Tensor) -> Tensor:
        return self.buffer


class AmaxExchange(Exchange):
    """NVFP4's. No scale is known before a matrix's amax is, so the seams travel as amax too, after the matrices'.

    The cast's stages read and write `buffer` themselves. Scales live in the packet, at `places`.
    """

    def __init__(self, plan: Plan, places: Ints, device: torch.device) -> None:
        self.pitch = plan.stack.grid(plan.formats[0].block)[1][None]
        self.origin = places - plan.first_row * self.pitch
        ((entry, slot, length, total),) = plan.seams
        runs = np.stack([entry, plan.slot_count + slot, length], 1).reshape(6, -1)
        self.amax_places = np.vstack([plan.slots, runs]).T
        self.buffer = torch.zeros(plan.slot_count + total, dtype=torch.int32, device=device)


class SeamExchange(Exchange):
    """Reduces only the entries that a cut crosses. Scales live in the packet, at `places`, and travel with it."""

    def __init__(self, plan: Plan, places: Ints, device: torch.device) -> None:
        self.pitch = np.stack([plan.stack.grid(format.block)[1] for format in plan.formats])
        self.origin = places - plan.first_row * self.pitch
        entry, slot, length, total = map(np.array, zip(*plan.seams, strict=True))
        runs = Runs.of(self.origin[:, None] + entry, offsets_of(total)[:, None, None] + slot, length)
        # Whole rows inside one band have the same seams at their head and at their tail. `adopt` must visit them once.
        self._runs = runs = Runs(*np.unique(np.stack(runs), axis=1))
        self._send = copier(runs, device)
        self._receive = copier(Runs(runs.target, runs.source, runs.length), device)
        self.buffer = torch.zeros(int(total.sum()), dtype=torch.uint8, device=device)

    def send(self, packet: Tensor) -> None:
        self._send(packet, self.buffer)

    def receive(self, packet: Tensor) -> None:
        self._receive(self.buffer, packet)

    def adopt(self, packet: Tensor, agreed: Tensor) -> None:
        """Replaces this rank's own seam scales in `packet` by `agreed`, the outcome of an earlier exchange.

        `buffer` still holds this rank's input to it. A scale that has changed since becomes NaN, and sets the status.
        """
        if uses_triton(packet.device):
            self._adoption(packet, self.buffer, agreed)
            return
        for entry, slot, length in zip(*(field.tolist() for field in self._runs), strict=True):
            scales, slots = packet[entry : entry + length], slice(slot, slot + length)
            moved = scales != self.buffer[slots]
            scales.copy_(agreed[slots].masked_fill(moved, NAN_BYTE))
            if moved.any():
                packet[0] = STALE_SEAMS

    @functools.cached_property
    def _adoption(self) -> Callable[..., None]:
        return prepare_adoption(self._runs, STALE_SEAMS, self.buffer.device)
