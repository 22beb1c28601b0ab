"""`ShardCaster`: many weights, cut anywhere across the ranks of a group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.assembly import Assembly
from mxshard.checks import check_tensor
from mxshard.comm import Comm
from mxshard.dispatch import never_traced
from mxshard.packet import Packing, pack_tightly
from mxshard.pipeline import Pipeline
from mxshard.recipe import DEFAULT, Recipe
from mxshard.shards import Shard, Watch, settle
from mxshard.stages import Stages
from mxshard.tensor import MXTensor


@dataclass(frozen=True, eq=False)
class Fragment:
    """This rank's part of one plane.

    Attributes:
        data: Flat FP8, one element for each of the master's.
        scales: `float8_e8m0fnu`: the rows of the plane's compact scales that the shard touches, with all leading
            dimensions flattened into rows. Entries of blocks that the rank has no part in may be zero.
        first_row: The row of the compact scales that `scales` starts at.
    """

    data: Tensor
    scales: Tensor
    first_row: int


@dataclass(frozen=True, eq=False)
class MXShard:
    """This rank's fragments of one weight; planes that the recipe left out are None."""

    rowwise: Fragment | None = None
    colwise: Fragment | None = None
    square: Fragment | None = None


class ShardCaster:
    """Casts flat shards of many weights to exactly the MXFP8 bytes of the uncut weights.

    Construction, `cast` and `gather` are collective: every rank of `group` makes the same calls, and lists the same
    weights in the same order.

    Args:
        shards: This rank's piece of each weight.
        recipe: What to cast to.
        group: The ranks that share the weights. By default all ranks, or this process if there is no process group.
        exchange: "seams" all-reduces only the scales of blocks that a cut crosses; "grids" the whole padded grids.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        recipe: Recipe = DEFAULT,
        group: dist.ProcessGroup | Comm | None = None,
        exchange: str = "seams",
    ) -> None:
        comm = group if isinstance(group, Comm) else Comm(group)
        self._cuts, self.device = settle(shards, recipe, exchange, comm)
        self.shards, self.recipe, self.exchange = tuple(shards), recipe, exchange
        self._packing = self._pack(slice(comm.rank, comm.rank + 1))
        with torch.inference_mode(False):
            self._pipeline = Pipeline(self._cuts, self._packing, recipe, exchange, comm, self.device)
            # Byte 0 tells the other ranks, in `gather`, whether the rest holds a finished cast.
            self._packet = torch.zeros(self._packing.size, dtype=torch.uint8, device=self.device)
            self._fragments = [self._views(weight) for weight in range(len(shards))]
        self._valid = False
        self._masters = [s.master for s in shards if s.master is not None and s.master.numel()]
        self._bind()

    @property
    def exchange_bytes(self) -> int:
        """The size of the all-reduce in each `cast`. Zero means that there is none."""
        return self._pipeline.exchange.buffer.numel() * (self._pipeline.comm.size > 1)

    @property
    def gather_bytes(self) -> int:
        """The size of the all-gather's output in each `gather`: the largest rank's fragments, times the ranks."""
        return self._packing.size * self._pipeline.comm.size

    def cast(self) -> list[MXShard]:
        """Casts the masters as they are now. The fragments returned are views of a buffer that each cast reuses."""
        return self._cast(lambda: None)

    @never_traced
    def gather(self) -> list[MXTensor]:
        """The last cast as whole tensors, the same on every rank, in new memory."""
        comm = self._pipeline.comm
        packets = comm.gather(self._packet)
        if self._capturing() or (comm.size == 1 and self._valid):
            statuses = [self._valid] * comm.size
        else:
            statuses = packets[:: self._packing.size].tolist()
        if missing := [rank for rank, valid in enumerate(statuses) if not valid]:
            raise ValueError(
                f"nothing to gather: on ranks {missing}, cast() has not run, or raised. Call cast() first."
            )
        return self._assembly(packets)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardCaster holds its masters' addresses, and cannot be copied or pickled; build a new one")

    def _gather_unchecked(self) -> list[MXTensor]:
        """For a caller that owns the masters, and so need not wait on the host for the other ranks' status."""
        return self._assembly(self._pipeline.comm.gather(self._packet))

    @never_traced
    def _cast(self, prepare: Callable[[], Stages | None]) -> list[MXShard]:
        """`prepare` runs once the masters are known to be sound, and may return a first pass for the pipeline."""
        try:
            if self._watch.changed():
                self._bind()
            first_pass = prepare()
        except Exception:
            self._set_valid(False)
            self._pipeline.abstain()
            raise
        self._pipeline.run(self._packet, first_pass)
        self._set_valid(True)
        return list(self._fragments)

    def _pack(self, ranks: slice) -> Packing:
        return pack_tightly(self._cuts, self.recipe.planes, self.exchange == "seams", ranks)

    def _set_valid(self, valid: bool) -> None:
        if valid != self._valid:
            self._packet[:1].fill_(valid)
            if not self._capturing():  # a captured fill has not run yet
                self._valid = valid

    def _capturing(self) -> bool:
        return self._packet.is_cuda and torch.cuda.is_current_stream_capturing()

    def _bind(self) -> None:
        plan = self._pipeline.plan
        for weight, master in zip(plan.owned, self._masters, strict=True):
            name, planned = f"shards[{weight}].master", plan.stop[weight] - plan.start[weight]
            check_tensor(name, master, device=self.device)
            if master.numel() != planned:
                raise ValueError(f"{name} now has {master.numel()} elements, not {planned}; build a new ShardCaster")
        self._pipeline.stages.bind(self._masters)
        self._watch = Watch(self._masters)

    def _views(self, weight: int) -> MXShard:
        pipeline, fragments = self._pipeline, {}
        scales = pipeline.exchange.scales(self._packet)
        for index in range(len(self.recipe.planes)):
            plane, data, grid, first = pipeline.places.target(pipeline.plan, index, weight, self._packet, scales)
            fragments[plane] = Fragment(data.view(self.recipe.element), grid.view(torch.float8_e8m0fnu), first)
        return MXShard(**fragments)

    @functools.cached_property
    def _assembly(self) -> Assembly:
        return Assembly(self._cuts, self._pack(slice(None)), self.recipe, self._pipeline.exchange)
