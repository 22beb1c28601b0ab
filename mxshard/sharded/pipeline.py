"""The one sharded cast, which every integration goes through: measure, exchange, cast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.format import NAN_BYTE, PlanePart
from mxshard.formats.recipe import Recipe
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import uses_triton
from mxshard.runtime.guard import Guard
from mxshard.runtime.profiling import profiled
from mxshard.sharded.exchange import STALE_SEAMS, AmaxExchange, Exchange, GridExchange, SeamExchange
from mxshard.sharded.packet import Packing, global_scales_in
from mxshard.sharded.plan import Cuts, Plan
from mxshard.sharded.stages import OutputOffsets, Stage, Stages, TorchStages, TritonStages
from mxshard.tensors.ops import fill_global_scales

# Runs once the masters are known to be valid. It may return stages to replace those that read each element
# first, and these may update the masters as they go.
FirstPass = Callable[[], Stages | None]


class MasterLayout(NamedTuple):
    """What a cast expects of one master."""

    name: str  # in errors
    length: int
    parts: int = 1  # it is this many equal shards, of as many weights of the plan

    def check(self, master: Tensor, device: torch.device | None) -> None:
        check_tensor(self.name, master, device=device)
        if master.numel() != self.length:
            raise ValueError(
                f"{self.name} now has {master.numel()} elements, not {self.length}; restore it, or plan the cast again"
            )


class CastPiece(NamedTuple):
    """Where a shard lies in its weight, and what it was cast to in each plane."""

    stack: Stack
    start: int
    planes: Sequence[PlanePart]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class _StreamOverlap:
    """Hides a chain of short launches and a collective behind one long launch. The caller's stream waits for both."""

    def __init__(self, device: torch.device) -> None:
        self._index, self._side = device.index, _side_stream(device)
        self._forked, self._joined = torch.cuda.Event(), torch.cuda.Event()

    def __call__(self, long: Callable[[], None], chain: Callable[[], None]) -> None:
        with torch.cuda.device(self._index):
            main = torch.cuda.current_stream(self._index)
            self._forked.record(main)
            long()
            self._forked.wait(self._side)
            torch.cuda.set_stream(self._side)
            try:
                chain()
            finally:
                torch.cuda.set_stream(main)
                self._joined.record(self._side)
                self._joined.wait(main)


def _one_after_the_other(long: Callable[[], None], chain: Callable[[], None]) -> None:
    chain()
    long()


class Pipeline:
    """Casts this rank's masters into a packet, which the caller owns.

    Args:
        packing: The offsets of this rank only.
        layouts: One for each master that is not empty, in the order of the weights.
        offloaded: Whether masters may lie on another device. They are then copied to `device` at every cast.
    """

    def __init__(
        self,
        cuts: Cuts,
        packing: Packing,
        recipe: Recipe,
        exchange: str,
        comm: Comm,
        device: torch.device,
        layouts: Sequence[MasterLayout],
        offloaded: bool = False,
    ) -> None:
        self.comm = comm
        self.recipe = recipe
        self.device = device
        self._layouts, self._offloaded = layouts, offloaded
        self.plan = plan = Plan(cuts, comm.rank, recipe.formats, exchange)
        self._has_global_scales = recipe.format.has_global_scale
        of_seams = AmaxExchange if self._has_global_scales else SeamExchange
        self.exchange: Exchange = (
            of_seams(plan, packing.scales[:, 0], device) if exchange == "seams" else GridExchange(plan, device)
        )
        self.offsets = OutputOffsets(packing.data[:, 0], self.exchange)
        self._stages: Stages = (
            TritonStages(plan, self.offsets, recipe, device)
            if uses_triton(device)
            else TorchStages(plan, self.offsets, recipe)
        )
        self._guard: Guard | None = None
        has_interior, has_edges = (
            any((stop > start).any() for start, stop in ranges) for ranges in (plan.interior, plan.edges)
        )
        has_work_to_hide = has_edges if self._has_global_scales else self.exchange.buffer.numel()
        overlaps = device.type == "cuda" and has_interior and has_work_to_hide
        self._overlap = _StreamOverlap(device) if overlaps else _one_after_the_other

    def bind(self, masters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Points the stages at the masters. The caller keeps the result alive until they have run."""
        if self._guard is not None and not self._guard.have_moved(masters):
            return masters
        for layout, master in zip(self._layouts, masters, strict=True):
            layout.check(master, None if self._offloaded else self.device)
        on_device = all(master.device == self.device for master in masters)
        masters = [master.to(self.device, non_blocking=True) for master in masters]
        shards: list[Tensor] = []
        for layout, master in zip(self._layouts, masters, strict=True):
            shards += master.detach().view(layout.parts, -1).unbind()
        self._stages.bind(shards)
        # Torch's stages hold views, which would miss a new storage at an old address, so they are bound at every cast.
        self._guard = Guard(masters) if on_device and isinstance(self._stages, TritonStages) else None
        return masters

    def cast(
        self, masters: Sequence[Tensor], packet: Tensor, first_pass: FirstPass | None = None, amax: Tensor | None = None
    ) -> None:
        """Collective. If a master is invalid or `first_pass` raises, this rank raises and no other is left waiting.

        For NVFP4, `amax` replaces each matrix's own in its global scale.
        """
        with profiled("cast"):
            try:
                masters = self.bind(masters)
                first_stages = first_pass() if first_pass else None
            except Exception:
                self._join_exchange_without_casting()
                raise
            if self._has_global_scales:
                self._exchange_and_then_cast(packet, first_stages or self._stages, amax)
            else:
                self._exchange_while_casting(packet, first_stages or self._stages)

    def measure_seams(self, masters: Sequence[Tensor], scratch: Tensor) -> bool:
        """The first half of a cast whose exchange the caller makes: leaves this rank's scales in `exchange.buffer`.

        `scratch` replaces the packet, and needs to reach only to the end of its scales. Returns whether the
        masters are valid.
        """
        try:
            masters = self.bind(masters)
        except (TypeError, ValueError):
            return False  # the second half raises the same error, and tells the other ranks
        if self._has_global_scales:
            self._measure_amax(self._stages, scratch, self.exchange.buffer)
        else:
            self._stages.run(Stage.MEASURE, scratch)
            self.exchange.send(scratch)
        return True

    def cast_with_seams(self, masters: Sequence[Tensor], packet: Tensor, agreed: Tensor, *, may_be_stale: bool) -> None:
        """The second half, given the maximum of all ranks' scales. It may be repeated, and makes no collective.

        The packet's first byte is its status. If a master is invalid, the packet is all NaN and this raises.
        To check for stale scales NVFP4 reads the masters again, unless the caller knows that they have not changed.
        """
        with profiled("cast"):
            try:
                masters = self.bind(masters)
            except (TypeError, ValueError):
                packet.fill_(NAN_BYTE)
                raise
            packet[:1].zero_()
            if self._has_global_scales:
                if may_be_stale:
                    self._measure_amax(self._stages, packet, now := torch.empty_like(agreed))
                    packet[:1].masked_fill_((now != self.exchange.buffer).any(), STALE_SEAMS)
                self._cast_under_amax(packet, agreed)
                return
            assert isinstance(self.exchange, SeamExchange)
            self._stages.run(Stage.FUSED, packet)
            if len(agreed):
                self._stages.run(Stage.MEASURE, packet)
                self.exchange.adopt(packet, agreed)
                self._stages.run(Stage.APPLY, packet)

    def piece_of(self, weight: int, packet: Tensor) -> CastPiece:
        """This rank's piece of a weight, in a packet that a cast has filled."""
        planes = list(self.offsets.parts_of(self.plan, weight, packet))
        return CastPiece(self.plan.stack.pick(weight), int(self.plan.start[weight]), planes)

    def _measure_amax(self, stages: Stages, packet: Tensor, amax: Tensor) -> None:
        amax.zero_()
        self._overlap(lambda: stages.run(Stage.SCAN, packet, amax), lambda: stages.run(Stage.MEASURE, packet, amax))

    def _cast_under_amax(self, packet: Tensor, amax: Tensor) -> None:
        fill_global_scales(amax, global_scales_in(packet, self.plan.slot_count))
        stages = self._stages
        self._overlap(lambda: stages.run(Stage.FUSED, packet, amax), lambda: stages.run(Stage.APPLY, packet, amax))

    def _exchange_and_then_cast(self, packet: Tensor, first_stages: Stages, given_amax: Tensor | None) -> None:
        """No block has its scale before the global scales are known, so nothing hides the exchange."""
        self._measure_amax(first_stages, packet, amax := self.exchange.buffer)
        with profiled("exchange"):
            self.comm.max(amax)
        if given_amax is not None:
            amax[: self.plan.slot_count] = given_amax.view(torch.int32)
        self._cast_under_amax(packet, amax)

    def _exchange_while_casting(self, packet: Tensor, first_stages: Stages) -> None:
        exchange = self.exchange

        def cast_interiors() -> None:
            first_stages.run(Stage.FUSED, packet)

        def cast_edges() -> None:
            exchange.buffer.zero_()
            first_stages.run(Stage.MEASURE, packet)
            with profiled("exchange"):
                exchange.send(packet)
                self.comm.max(exchange.buffer)
                exchange.receive(packet)
            self._stages.run(Stage.APPLY, packet)

        if exchange.buffer.numel():
            self._overlap(cast_interiors, cast_edges)
        else:
            cast_interiors()

    def _join_exchange_without_casting(self) -> None:
        """Sends the scale of NaN, so the blocks that other ranks share with this one decode to NaN."""
        if (buffer := self.exchange.buffer).numel():
            self.comm.max(buffer.fill_(torch.iinfo(buffer.dtype).max))
