"""The one sharded cast, which every integration goes through: measure, exchange, cast."""

from __future__ import annotations

import torch
from torch import Tensor

from mxshard.comm import Comm, wait
from mxshard.dispatch import uses_triton
from mxshard.exchange import Exchange, GridExchange, SeamExchange
from mxshard.packet import Packing
from mxshard.plan import Cuts, Plan
from mxshard.recipe import Recipe
from mxshard.stages import Places, Stage, Stages, TorchStages, TritonStages


class Pipeline:
    """Casts the masters bound to `stages` into a packet, which the caller owns."""

    def __init__(
        self, cuts: Cuts, packing: Packing, recipe: Recipe, exchange: str, comm: Comm, device: torch.device
    ) -> None:
        self.comm = comm
        self.plan = plan = Plan(cuts, comm.rank, recipe.planes, exchange)
        self.exchange: Exchange = (
            SeamExchange(plan, packing.scales[:, comm.rank], device)
            if exchange == "seams"
            else GridExchange(plan, device)
        )
        self.places = Places(packing.data[:, comm.rank], self.exchange.origin, self.exchange.pitch)
        self.stages: Stages = (
            TritonStages(plan, self.places, recipe, device)
            if uses_triton(device)
            else TorchStages(plan, self.places, recipe)
        )

    def run(self, packet: Tensor, first_pass: Stages | None = None) -> None:
        """`first_pass` stands in for the stages that read each element first, and may update the masters."""
        exchange, first_pass = self.exchange, first_pass or self.stages
        scales = exchange.scales(packet)
        if not exchange.buffer.numel():
            first_pass.run(Stage.FUSED, packet, scales)
            return
        exchange.buffer.zero_()
        first_pass.run(Stage.MEASURE, packet, scales)
        exchange.send(packet)
        reduction = self.comm.max(exchange.buffer)
        first_pass.run(Stage.FUSED, packet, scales)
        wait(reduction)
        exchange.receive(packet)
        self.stages.run(Stage.APPLY, packet, scales)

    def abstain(self) -> None:
        """Joins the collective of a cast that this rank cannot do, so that no rank waits. Shared blocks become NaN."""
        if self.exchange.buffer.numel():
            wait(self.comm.max(self.exchange.buffer.fill_(0xFF)))
