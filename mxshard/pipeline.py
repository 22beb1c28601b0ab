"""The one sharded cast, which every integration goes through: measure, exchange, cast."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mxshard.comm import Comm
from mxshard.dispatch import uses_triton
from mxshard.exchange import Exchange, GridExchange, SeamExchange
from mxshard.packet import Packing
from mxshard.plan import Cuts, Plan
from mxshard.recipe import Recipe
from mxshard.stages import Places, Stage, Stages, TorchStages, TritonStages


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class _Fork:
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


class Pipeline:
    """Casts the masters bound to `stages` into a packet, which the caller owns. `packing` is this rank's alone."""

    def __init__(
        self, cuts: Cuts, packing: Packing, recipe: Recipe, exchange: str, comm: Comm, device: torch.device
    ) -> None:
        self.comm = comm
        self.plan = plan = Plan(cuts, comm.rank, recipe.planes, exchange)
        self.exchange: Exchange = (
            SeamExchange(plan, packing.scales[:, 0], device) if exchange == "seams" else GridExchange(plan, device)
        )
        self.places = Places(packing.data[:, 0], self.exchange.origin, self.exchange.pitch)
        self.stages: Stages = (
            TritonStages(plan, self.places, recipe, device)
            if uses_triton(device)
            else TorchStages(plan, self.places, recipe)
        )
        busy = any((stop > start).any() for start, stop in plan.interior)
        self._fork = _Fork(device) if device.type == "cuda" and busy and self.exchange.buffer.numel() else None

    def run(self, packet: Tensor, first_pass: Stages | None = None) -> None:
        """`first_pass` stands in for the stages that read each element first, and may update the masters."""
        exchange, first_pass = self.exchange, first_pass or self.stages
        scales = exchange.scales(packet)

        def interior() -> None:
            first_pass.run(Stage.FUSED, packet, scales)

        def edges() -> None:
            exchange.buffer.zero_()
            first_pass.run(Stage.MEASURE, packet, scales)
            exchange.send(packet)
            self.comm.max(exchange.buffer)
            exchange.receive(packet)
            self.stages.run(Stage.APPLY, packet, scales)

        if self._fork is not None:
            self._fork(interior, edges)
            return
        if exchange.buffer.numel():
            edges()
        interior()

    def abstain(self) -> None:
        """Joins the collective of a cast that this rank cannot do, so that no rank waits. Shared blocks become NaN."""
        if self.exchange.buffer.numel():
            self.comm.max(self.exchange.buffer.fill_(0xFF))
