"""The cast of one group, whose seam scales are exchanged together with those of other groups."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private.groups import Group
from mxshard.fsdp.private.params import Param
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import current_stream
from mxshard.runtime.guard import Guard
from mxshard.runtime.profiling import profiled
from mxshard.sharded.exchange import STALE_SEAMS
from mxshard.sharded.packet import EvenPacking
from mxshard.sharded.pipeline import CastPiece, MasterLayout, Pipeline


class GroupCast:
    """Casts one plane of a group's masters, anew for every gather: nothing tells reliably whether they have changed."""

    def __init__(
        self, group: Group, params: dict[str, Param], packing: EvenPacking, recipe: Recipe, comm: Comm
    ) -> None:
        self.group, self.params, self.recipe, self.comm = group, params, recipe, comm
        self._held, layouts, self._packing = [], [], packing
        for (name, param), (chunks, *_) in zip(params.items(), packing.places, strict=True):
            start, stop = chunks.bounds(comm.rank)[comm.rank :][:2].tolist()
            if stop > start:
                self._held.append(param)
                layouts.append(MasterLayout(name, chunks.parts * (stop - start), chunks.parts))
        self.is_offloaded = offloaded = any(param.offloaded for param in params.values())
        with torch.inference_mode(False):
            self._pipeline = Pipeline(*packing.own(comm.rank), recipe, "seams", comm, group.device, layouts, offloaded)
            self.agreed = torch.zeros_like(self._pipeline.exchange.buffer)
        self.scales_end = packing.scales_end
        self.has_current_seams = False
        # An exchange for the whole model would copy offloaded masters to the device once more. On one rank NVFP4's
        # exchange is free, and no status is read.
        self.exchanges_at_every_gather = offloaded or comm.size == 1
        self._guard: Guard | None = None  # of the masters at the exchange
        self._exchanged: tuple[torch.cuda.Stream, torch.cuda.Event] | None = None

    def cast(self, packet: Tensor, *, may_be_stale: bool) -> None:
        """`may_be_stale` if the masters may have changed since the exchange."""
        if self._exchanged is not None and len(self.agreed):
            stream, event = self._exchanged
            if (current := current_stream(packet.get_device())) != stream:
                event.wait(current)
        self._pipeline.cast_with_seams(self._masters(), packet, self.agreed, may_be_stale=may_be_stale)
        if self._guard is not None:
            changed = self._guard.values_differ(self._masters()).any()
            packet[:1].bitwise_or_(changed.to(torch.uint8) * STALE_SEAMS)

    def cast_pieces(self) -> dict[str, list[CastPiece]]:
        """Of each part of each master, under the last exchange."""
        if self.comm.size == 1:  # this replica may not have gathered them
            exchange_seams([self])
        packet = torch.zeros(self._packing.size, dtype=torch.uint8, device=self.group.device)
        self.cast(packet, may_be_stale=False)
        pieces = (self._pipeline.piece_of(part, packet) for part in itertools.count())
        places = zip(self.params, self._packing.places, strict=True)
        return {name: list(itertools.islice(pieces, place.chunks.parts)) for name, place in places}

    def _masters(self) -> list[Tensor]:
        return [param.master_as_cast() for param in self._held]


def exchange_seams(casts: Sequence[GroupCast], *, notice_any_change: bool = False) -> None:
    """One all-reduce for groups of the same ranks."""
    device = casts[0].group.device
    with profiled("exchange"):
        scratch = torch.empty(max(cast.scales_end for cast in casts), dtype=torch.uint8, device=device)
        for cast in casts:
            are_sound = cast._pipeline.measure_seams(cast._masters(), scratch)
            is_guarded = notice_any_change and are_sound and cast._held
            cast._guard = Guard(cast._masters(), values=True) if is_guarded else None
        scales = torch.cat([cast._pipeline.exchange.buffer for cast in casts])
        casts[0].comm.max(scales)
        torch._foreach_copy_([cast.agreed for cast in casts], scales.split([len(cast.agreed) for cast in casts]))
    exchanged = None
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        exchanged = stream, stream.record_event()
    for cast in casts:
        cast.has_current_seams, cast._exchanged = True, exchanged
