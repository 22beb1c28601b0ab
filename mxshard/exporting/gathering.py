"""Makes a model's tensors whole on every rank, a bucket at a time.

The flat pieces of one group travel in one all-gather: planes for those that are cast, and then the others. Every rank
knows every rank's bounds, so planning needs no collective.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.exporting.scattered import cast_scattered
from mxshard.formats.ranges import Runs, offsets_of, round_up
from mxshard.formats.recipe import Recipe
from mxshard.runtime.comm import Comm
from mxshard.runtime.profiling import profiled
from mxshard.sharded.assembly import Assembly
from mxshard.sharded.exchange import copier
from mxshard.sharded.packet import LINE, Packing, pack_tightly
from mxshard.sharded.pipeline import MasterLayout, Pipeline
from mxshard.sharded.plan import Cuts
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.masters import Master, assemble
from mxshard.weights.stored_planes import stored_plane

Finish = Callable[[], dict[str, Plane | Tensor]]  # waits for a gather, and returns its tensors
Shaped = TypeVar("Shaped", Master, Tensor)


def split_into_buckets(
    tensors: Mapping[str, Shaped], limit: int, groups: Mapping[str, Hashable] = {}
) -> list[dict[str, Shaped]]:
    """Runs of tensors with at most `limit` elements. A tensor that has more ends a bucket, which holds up to a quarter
    of `limit` before it: so short a bucket would not hide the host's work on the next. One of `groups` counts as one.
    """
    units: dict[Hashable, dict[str, Shaped]] = {}
    for name, tensor in tensors.items():
        units.setdefault(groups.get(name, name), {})[name] = tensor
    buckets: list[dict[str, Shaped]] = []
    room = -1
    for unit in units.values():
        size = sum(math.prod(tensor.shape) for tensor in unit.values())
        if size > room and not (size > limit and 4 * room >= 3 * limit):
            buckets.append({})
            room = limit
        buckets[-1] |= unit
        room -= size
    return buckets


@torch.no_grad()
def start_bucket(
    bucket: Mapping[str, Master],
    dtypes: Mapping[str, torch.dtype],
    recipe: Recipe,
    device: torch.device,
    amax: Mapping[str, Tensor] = {},
) -> Finish:
    """Collective, as is its result. A tensor that `dtypes` lists is converted, and any other is cast.

    Flat pieces leave at once, and any other tensor is gathered at the finish. All come in new memory. NVFP4 needs the
    `amax` of each master that is cast, as `quantize` takes it.
    """
    by_group: dict[object, tuple[Comm, dict[str, Master]]] = {}
    for name, master in bucket.items():
        if master.cut is not None:
            _, pieces = by_group.setdefault(master.cut.comm.group, (master.cut.comm, {}))
            pieces[name] = master
    started = [_start_pieces(pieces, dtypes, recipe, amax, comm, device) for comm, pieces in by_group.values()]

    @torch.no_grad()
    def finish() -> dict[str, Plane | Tensor]:
        gathered: dict[str, Plane | Tensor] = {}
        while started:
            gathered |= started.pop(0)()
        return {
            name: gathered[name] if master.cut else _whole(master, dtypes.get(name), recipe, amax.get(name), device)
            for name, master in bucket.items()
        }

    return finish


def _whole(
    master: Master, dtype: torch.dtype | None, recipe: Recipe, amax: Tensor | None, device: torch.device
) -> Plane | Tensor:
    values = master.values.detach()
    if master.is_held_as_bytes:
        return stored_plane(values).dequantize(dtype) if dtype else stored_plane(values)
    if isinstance(values, DTensor):
        if dtype:
            return assemble(values.to_local().to(device, dtype), values)
        return cast_scattered(values, recipe, amax, device)
    if dtype:
        return values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    return quantize(values.to(device).contiguous(), recipe, amax=amax).planes[recipe.planes[0]]


def _start_pieces(
    pieces: Mapping[str, Master],
    dtypes: Mapping[str, torch.dtype],
    recipe: Recipe,
    amax: Mapping[str, Tensor],
    comm: Comm,
    device: torch.device,
) -> Finish:
    """Collective over `comm`, which all the pieces lie on. The recipe has one plane."""
    size = 0
    parts: list[_CastPart | _PlainPart] = []
    if cast := {name: each for name, each in pieces.items() if name not in dtypes}:
        parts.append(cast_part := _CastPart(cast, recipe, amax, comm, device))
        size = round_up(cast_part.size, LINE)
    if plain := {name: each._replace(dtype=dtypes[name]) for name, each in pieces.items() if name in dtypes}:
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


class _CastPart:
    """The start of a packet."""

    def __init__(
        self, pieces: Mapping[str, Master], recipe: Recipe, amax: Mapping[str, Tensor], comm: Comm, device: torch.device
    ) -> None:
        self._names, self._recipe = list(pieces), recipe
        # A weight may share its global scale with one that lies elsewhere.
        self._amax = torch.cat([amax[name].view(-1) for name in pieces]) if recipe.format.has_global_scale else None
        bounds = np.stack([each.cut.bounds for each in pieces.values() if each.cut], 1)
        self._cuts = Cuts([each.shape for each in pieces.values()], bounds[:-1], bounds[1:])
        self._packing = data, scales, self.size = pack_tightly(self._cuts, recipe.formats, True, slice(None))
        owned = {name: each.values for name, each in pieces.items() if each.values.numel()}
        self._masters = [values.to(device).contiguous() for values in owned.values()]
        layouts = [MasterLayout(name, values.numel()) for name, values in owned.items()]
        own = Packing(data[:, [comm.rank]], scales[:, [comm.rank]], self.size)
        self._pipeline = Pipeline(self._cuts, own, recipe, "seams", comm, device, layouts)

    def pack(self, packet: Tensor) -> None:
        self._pipeline.cast(self._masters, packet, amax=self._amax)
        self._masters = []  # those of an offloaded model are copies

    def unpack(self, packets: Tensor, packet_size: int) -> dict[str, Plane]:
        packing = Packing(*self._packing[:2], packet_size)
        tensors = Assembly(self._cuts, packing, self._recipe, self._pipeline.exchange)(packets)
        return {name: tensor.planes[self._recipe.planes[0]] for name, tensor in zip(self._names, tensors, strict=True)}


class _PlainPart:
    """The rest of a packet, from byte `start` on. Each piece is converted to its `dtype`."""

    def __init__(self, pieces: Mapping[str, Master], start: int, comm: Comm) -> None:
        self._pieces, self._rank = pieces, comm.rank
        self._bounds = np.stack([each.cut.bounds * each.dtype.itemsize for each in pieces.values() if each.cut], 1)
        self._lengths = np.diff(self._bounds, axis=0)  # [ranks, tensors] in bytes, as are the bounds
        rooms = round_up(self._lengths, LINE)
        self._places, self.end = start + offsets_of(rooms), start + int(rooms.sum(1).max())

    def pack(self, packet: Tensor) -> None:
        places, lengths = self._places[self._rank].tolist(), self._lengths[self._rank].tolist()
        for each, place, length in zip(self._pieces.values(), places, lengths, strict=True):
            packet[place : place + length].view(each.dtype).copy_(each.values.flatten())

    def unpack(self, packets: Tensor, packet_size: int) -> dict[str, Tensor]:
        sizes = self._bounds[-1]
        rooms = round_up(sizes, LINE)
        starts, memory = offsets_of(rooms), packets.new_empty(int(rooms.sum()))
        sources = self._places + packet_size * np.arange(len(self._places))[:, None]
        copier(Runs.of(sources, starts + self._bounds[:-1], self._lengths), packets.device)(packets, memory)
        places = zip(self._pieces.items(), starts.tolist(), (starts + sizes).tolist(), strict=True)
        return {name: memory[start:stop].view(each.dtype).view(each.shape) for (name, each), start, stop in places}
