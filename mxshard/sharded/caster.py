"""`ShardCaster`: many weights, cut anywhere across the ranks of a group."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.formats.recipe import DEFAULT, Recipe
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import is_capturing, never_traced
from mxshard.runtime.profiling import profiled
from mxshard.sharded.assembly import Assembly
from mxshard.sharded.packet import pack_tightly
from mxshard.sharded.pipeline import CastPiece, FirstPass, MasterLayout, Pipeline
from mxshard.sharded.shards import Shard, agree_on_cuts
from mxshard.tensors.planes import MXTensor


@dataclass(frozen=True, eq=False)
class Fragment:
    """This rank's part of one plane.

    Attributes:
        data: Flat FP8, one element for each of the master's. With four bits, the plane's bytes that the shard
            touches; the half of a byte that another rank holds is zero.
        scales: The rows of the plane's compact scales that the shard touches, with all leading
            dimensions flattened into rows. Entries of blocks that the rank has no part in may be zero.
        first_row: The row of the compact scales that `scales` starts at.
        global_scale: For NVFP4, that of each of the weight's matrices.
    """

    data: Tensor
    scales: Tensor
    first_row: int
    global_scale: Tensor | None = None


@dataclass(frozen=True, eq=False)
class MXShard:
    """This rank's fragments of one weight; planes that the recipe left out are None."""

    rowwise: Fragment | None = None
    colwise: Fragment | None = None
    square: Fragment | None = None


class ShardCaster:
    """Casts flat shards of many weights to exactly the bytes of the uncut weights.

    Construction, `cast` and `gather` are collective: every rank of `group` makes the same calls, and lists the same
    weights in the same order.

    Args:
        shards: This rank's piece of each weight.
        recipe: What to cast to.
        group: The ranks that share the weights. By default all ranks, or this process if there is no process group.
        exchange: "seams" all-reduces only the scales of blocks that a cut crosses; "grids" the whole padded grids.
            NVFP4 takes the first, and its global scales travel in the same all-reduce.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        recipe: Recipe = DEFAULT,
        group: dist.ProcessGroup | Comm | None = None,
        exchange: str = "seams",
    ) -> None:
        comm = group if isinstance(group, Comm) else Comm(group)
        self._cuts, self.device = agree_on_cuts(shards, recipe, exchange, comm)
        self.shards = tuple(shards)
        self.recipe = recipe
        self.exchange = exchange
        self._packing = pack_tightly(self._cuts, recipe.formats, exchange == "seams", slice(comm.rank, comm.rank + 1))
        given = {f"shards[{index}].master": shard.master for index, shard in enumerate(shards)}
        held = {name: master for name, master in given.items() if master is not None and master.numel()}
        self.masters = list(held.values())
        layouts = [MasterLayout(name, master.numel()) for name, master in held.items()]
        with torch.inference_mode(False):
            self.pipeline = Pipeline(self._cuts, self._packing, recipe, exchange, comm, self.device, layouts)
            # Byte 0 tells the other ranks, in `gather`, whether the rest holds a finished cast.
            self._packet = torch.zeros(self._packing.size, dtype=torch.uint8, device=self.device)
            self._fragments = [self._views(weight) for weight in range(len(shards))]
        self._valid = False
        self.cast_calls = 0  # an optimizer's step makes none
        self.pipeline.bind(self.masters)

    @property
    def exchange_bytes(self) -> int:
        """The size of the all-reduce in each `cast`. Zero means that there is none."""
        return self.pipeline.exchange.buffer.nbytes * (self.pipeline.comm.size > 1)

    @property
    def gather_bytes(self) -> int:
        """The size of the all-gather's output in each `gather`: the largest rank's fragments, times the ranks."""
        return self._packing.size * self.pipeline.comm.size

    @never_traced
    def cast(self) -> list[MXShard]:
        """Casts the masters as they are now. The fragments returned are views of a buffer that each cast reuses.

        It never allocates or waits, and can be captured in a CUDA graph after one call. It follows `master.data = ...`,
        and refuses a freed or resized master; a graph replays without that check. If a master is a view of a tensor
        whose storage is replaced, build a new caster.
        """
        self.cast_calls += 1
        return self.cast_with(None)

    @never_traced
    def gather(self) -> list[MXTensor]:
        """The last cast as whole tensors, the same on every rank, as views of one new buffer.

        It waits for the device, and pads each rank's part to the largest.
        """
        comm = self.pipeline.comm
        with profiled("gather"):
            packets = comm.gather(self._packet)
        if self.is_capturing() or (comm.size == 1 and self._valid):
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

    def gather_without_waiting(self) -> list[MXTensor]:
        """`gather`, for a caller that knows every rank's last cast to have succeeded."""
        with profiled("gather"):
            return self._assembly(self.pipeline.comm.gather(self._packet))

    @never_traced
    def cast_with(self, first_pass: FirstPass | None) -> list[MXShard]:
        """`cast`, with the pipeline's hook for an optimizer that updates the masters in the same pass."""
        try:
            self.pipeline.cast(self.masters, self._packet, first_pass)
        except Exception:
            self._set_valid(False)
            raise
        self._set_valid(True)
        return list(self._fragments)

    def piece_of(self, weight: int) -> CastPiece:
        """This rank's piece of a weight, as the last cast left it."""
        return self.pipeline.piece_of(weight, self._packet)

    def _set_valid(self, valid: bool) -> None:
        if valid != self._valid:
            self._packet[:1].fill_(valid)
            if not self.is_capturing():  # a captured fill has not run yet
                self._valid = valid

    def is_capturing(self) -> bool:
        return self._packet.is_cuda and is_capturing()

    def _views(self, weight: int) -> MXShard:
        fragments = {}
        for format, codes, grid, first, flat in self.piece_of(weight).planes:
            global_scale = None if flat is None else flat.view(self._cuts.shapes[weight][:-2])
            fragments[format.kind] = Fragment(codes.view(format.element), grid.view(format.scale), first, global_scale)
        return MXShard(**fragments)

    @functools.cached_property
    def _assembly(self) -> Assembly:
        packing = pack_tightly(self._cuts, self.recipe.formats, self.exchange == "seams", slice(None))
        return Assembly(self._cuts, packing, self.recipe, self.pipeline.exchange)
