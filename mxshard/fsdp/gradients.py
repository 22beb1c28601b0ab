"""The gradients of one FSDP2 group: MXFP8 for the cast weights, and torch's own reduce-scatter for the rest."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.fsdp.private.groups import Group
from mxshard.fsdp.private.params import Param
from mxshard.runtime.comm import Comm
from mxshard.sharded.gradient_packets import PartLayout, Piece
from mxshard.sharded.reduction import reduce_runs, reduced_bytes


class GroupReduction:
    def __init__(self, group: Group, cast: Collection[Param], hops: Sequence[Comm]) -> None:
        self._group, self._cast, self._hops = group, set(cast), hops
        self._comm = Comm(group.process_group)
        self._layout: tuple[tuple[Param, ...], PartLayout] = (), PartLayout(())  # the latest

    def attach(self) -> None:
        self._group.take_over_reduction(self._reduce)

    def step_bytes(self) -> int:
        trained = tuple(param for param in self._group.params if param.sharded.requires_grad)
        return reduced_bytes(self._layout_of(trained), self._hops)

    def _layout_of(self, params: tuple[Param, ...]) -> PartLayout:
        if params != self._layout[0]:
            self._layout = params, PartLayout(Piece(param.padded_length, param in self._cast) for param in params)
        return self._layout[1]

    def _reduce(self, out: Tensor, whole: Tensor, op: Any, params: tuple[Param, ...]) -> None:
        layout = self._layout_of(params)
        if not layout.runs:
            self._comm.reduce_scatter(out, whole, op, async_op=False)
            return
        if layout.exact:
            rows = whole.view(self._comm.size, -1)
            exact = torch.cat([rows[:, each] for each in layout.exact], 1)
            self._comm.reduce_scatter(summed := out.new_empty(exact.shape[1]), exact.view(-1), op, async_op=False)
            places = [out[each] for each in layout.exact]
            torch._foreach_copy_(places, summed.split([len(place) for place in places]))
            del exact, summed
        factor = float(op.__getstate__()[1]) if op == dist.ReduceOp.PREMUL_SUM else 1.0
        divisor = float(self._comm.size if op == dist.ReduceOp.AVG else 1)
        reduce_runs(out, whole, layout, self._hops, factor, divisor)


def gradient_bytes(cast: Mapping[Group, Collection[Param]], reductions: Sequence[GroupReduction]) -> dict[str, int]:
    """The fields of a `Report` about gradients."""
    plain = between_replicas = 0
    for group, params in cast.items():
        part = sum(param.padded_length * param.reduce_dtype.itemsize for param in params if param.sharded.requires_grad)
        ranks = Comm(group.process_group).size
        plain += part * ranks if ranks > 1 else 0
        between_replicas += part if group.is_replicated else 0
    sent = sum(reduction.step_bytes() for reduction in reductions) if reductions else plain
    return {"gradient_bytes": sent, "plain_gradient_bytes": plain, "replica_bytes": between_replicas}
