"""The gradients of one FSDP2 group: MXFP8 for the cast weights, and torch's own reduce-scatter for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.fsdp.private.groups import Group
from mxshard.fsdp.private.params import Param
from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import Hops
from mxshard.sharded.gradient_packets import PartLayout, Piece
from mxshard.sharded.reduction import reduce_runs, reduced_bytes

_COPIED_AT_ONCE = 1 << 24  # elements that are not cast, which may be a whole embedding


class GroupReduction:
    def __init__(self, group: Group, cast: Collection[Param], hops: Hops) -> None:
        self._group, self._cast, self._hops = group, set(cast), hops
        self.node_size = hops.node_size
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

    def _reduce(self, out: Tensor, whole: Tensor, group: dist.ProcessGroup, op: Any, params: tuple[Param, ...]) -> None:
        """`group` has the ranks of the all-gather, and may be a communicator of its own."""
        layout, comm = self._layout_of(params), Comm(group)
        if not layout.runs:
            comm.reduce_scatter(out, whole.to(out.dtype), op, async_op=False)
            return
        for ranges in _batches(layout.exact, max(_COPIED_AT_ONCE // comm.size, 1)):
            _reduce_exactly(out, whole.view(comm.size, -1), ranges, comm, op)
        factor = float(op.__getstate__()[1]) if op == dist.ReduceOp.PREMUL_SUM else 1.0
        divisor = float(comm.size if op == dist.ReduceOp.AVG else 1)
        reduce_runs(out, whole, layout, self._hops if len(self._hops) > 1 else [comm], factor, divisor)


def _batches(ranges: Sequence[slice], limit: int) -> Iterator[list[slice]]:
    """The same elements, at most `limit` at a time."""
    batch, room = [], limit
    for each in ranges:
        start = each.start
        while start < each.stop:
            batch.append(slice(start, stop := min(each.stop, start + room)))
            start, room = stop, room - (stop - start)
            if not room:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch


def _reduce_exactly(out: Tensor, rows: Tensor, ranges: Sequence[slice], comm: Comm, op: Any) -> None:
    joined = torch.cat([rows[:, each] for each in ranges], 1).to(out.dtype)
    comm.reduce_scatter(summed := out.new_empty(joined.shape[1]), joined.view(-1), op, async_op=False)
    places = [out[each] for each in ranges]
    torch._foreach_copy_(places, summed.split([len(place) for place in places]))


def gradient_bytes(cast: Mapping[Group, Collection[Param]], reductions: Sequence[GroupReduction]) -> dict[str, int]:
    """The fields of a `Report` about gradients."""
    plain = between_replicas = 0
    for group, params in cast.items():
        part = sum(param.padded_length * param.reduce_dtype.itemsize for param in params if param.sharded.requires_grad)
        ranks = Comm(group.process_group).size
        plain += part * ranks if ranks > 1 else 0
        between_replicas += part if group.is_replicated else 0
    sent = sum(reduction.step_bytes() for reduction in reductions) if reductions else plain
    sizes = {"gradient_bytes": sent, "plain_gradient_bytes": plain, "replica_bytes": between_replicas}
    return sizes | {"node_size": max((reduction.node_size for reduction in reductions), default=0)}
