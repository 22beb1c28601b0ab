"""Whole tensors from flat pieces, in one all-gather: MXFP8 for those that are cast, and then the others.

Every rank knows every rank's bounds, so planning needs no collective.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.ranges import Runs, offsets_of, round_up
from mxshard.formats.recipe import Recipe
from mxshard.runtime.comm import Comm
from mxshard.runtime.profiling import profiled
from mxshard.sharded.assembly import Assembly
from mxshard.sharded.exchange import copier
from mxshard.sharded.masters import MasterLayout
from mxshard.sharded.packet import LINE, Packing, pack_tightly
from mxshard.sharded.pipeline import Pipeline
from mxshard.sharded.plan import Cuts
from mxshard.tensors.planes import Plane
from mxshard.weights.masters import FlatCut

Finish = Callable[[], dict[str, Plane | Tensor]]  # waits for a gather, and returns its tensors


class WantedPiece(NamedTuple):
    name: str
    master: Tensor
    cut: FlatCut
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None asks for MXFP8


class _CastPart:
    """The start of a packet."""

    def __init__(self, wanted: Sequence[WantedPiece], recipe: Recipe, comm: Comm, device: torch.device) -> None:
        self._names, self._recipe = [each.name for each in wanted], recipe
        bounds = np.stack([each.cut.bounds for each in wanted], 1)
        self._cuts = Cuts([each.shape for each in wanted], bounds[:-1], bounds[1:])
        self._packing = data, scales, self.size = pack_tightly(self._cuts, recipe.planes, True, slice(None))
        owned = [each for each in wanted if each.master.numel()]
        self._masters = [each.master.to(device).contiguous() for each in owned]
        layouts = [MasterLayout(each.name, each.master.numel()) for each in owned]
        own = Packing(data[:, [comm.rank]], scales[:, [comm.rank]], self.size)
        self._pipeline = Pipeline(self._cuts, own, recipe, "seams", comm, device, layouts)

    def pack(self, packet: Tensor) -> None:
        self._pipeline.cast(self._masters, packet)
        self._masters = []  # those of an offloaded model are copies

    def unpack(self, packets: Tensor, packet_size: int) -> dict[str, Plane]:
        packing = Packing(*self._packing[:2], packet_size)
        tensors = Assembly(self._cuts, packing, self._recipe, self._pipeline.exchange)(packets)
        return {name: tensor.planes[self._recipe.planes[0]] for name, tensor in zip(self._names, tensors, strict=True)}


class _PlainPart:
    """The rest of a packet, from byte `start` on."""

    def __init__(self, wanted: Sequence[WantedPiece], start: int, comm: Comm) -> None:
        self._wanted, self._rank = wanted, comm.rank
        self._dtypes = [each.dtype or torch.uint8 for each in wanted]
        self._bounds = np.stack([each.cut.bounds for each in wanted], 1) * [dtype.itemsize for dtype in self._dtypes]
        self._lengths = np.diff(self._bounds, axis=0)  # [ranks, tensors] in bytes, as are the bounds
        rooms = round_up(self._lengths, LINE)
        self._places, self.end = start + offsets_of(rooms), start + int(rooms.sum(1).max())

    def pack(self, packet: Tensor) -> None:
        places, lengths = self._places[self._rank].tolist(), self._lengths[self._rank].tolist()
        for each, dtype, place, length in zip(self._wanted, self._dtypes, places, lengths, strict=True):
            packet[place : place + length].view(dtype).copy_(each.master.flatten())

    def unpack(self, packets: Tensor, packet_size: int) -> dict[str, Tensor]:
        sizes = self._bounds[-1]
        rooms = round_up(sizes, LINE)
        starts, memory = offsets_of(rooms), packets.new_empty(int(rooms.sum()))
        sources = self._places + packet_size * np.arange(len(self._places))[:, None]
        copier(Runs.of(sources, starts + self._bounds[:-1], self._lengths), packets.device)(packets, memory)
        return {
            each.name: memory[start : start + size].view(dtype).view(each.shape)
            for each, dtype, start, size in zip(
                self._wanted, self._dtypes, starts.tolist(), sizes.tolist(), strict=True
            )
        }


def start_pieces(wanted: Sequence[WantedPiece], recipe: Recipe, device: torch.device) -> Finish:
    """Collective over the one group that all the pieces lie on. The recipe has one plane."""
    comm, size = wanted[0].cut.comm, 0
    parts: list[_CastPart | _PlainPart] = []
    if cast := [each for each in wanted if each.dtype is None]:
        parts.append(cast_part := _CastPart(cast, recipe, comm, device))
        size = round_up(cast_part.size, LINE)
    if plain := [each for each in wanted if each.dtype is not None]:
        parts.append(plain_part := _PlainPart(plain, size, comm))
        size = plain_part.end
    packet = torch.zeros(size, dtype=torch.uint8, device=device)
    for part in parts:
        part.pack(packet)
    with profiled("gather"):
        packets, work = comm.start_gather(packet)

    def finish() -> dict[str, Plane | Tensor]:
        if work is not None:
            work.wait()
        return {name: whole for part in parts for name, whole in part.unpack(packets, size).items()}

    return finish
