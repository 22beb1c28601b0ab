"""A reduce-scatter that sends MXFP8 and sums in FP32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.runtime.agreement import agree_through_store
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import never_traced
from mxshard.runtime.nodes import check_ranks_per_node, hops_of
from mxshard.runtime.profiling import profiled
from mxshard.sharded.gradient_packets import PartLayout, Piece, cast_parts, sum_parts


def reduce_runs(
    out: Tensor, whole: Tensor, layout: PartLayout, hops: Sequence[Comm], factor: float = 1.0, divisor: float = 1.0
) -> None:
    """Fills the runs of `out` with the sum of this rank's part of every rank's `whole`, times `factor` over `divisor`.

    The work is ordered on the current stream, and the host does not wait for it.
    """
    if not layout.runs:
        return
    rows = whole.view(-1, layout.length)
    with profiled("reduce"):
        for hop in hops:
            # The owners that a peer sums for are those in its place on every node, or in the last hop itself alone.
            parts = rows.view(-1, hop.size, layout.length).transpose(0, 1)
            packets = hop.swap(cast_parts(parts, hop.rank, layout))
            if hop is hops[-1]:
                sum_parts(parts, hop.rank, packets, layout, out.view(1, -1), factor, divisor)
            else:
                rows = whole.new_empty(parts.shape[1:], dtype=torch.float32)
                sum_parts(parts, hop.rank, packets, layout, rows, 1.0, 1.0)
            del packets


def reduced_bytes(layout: PartLayout, hops: Sequence[Comm]) -> int:
    """The size of the input of each hop, counting a rank's own part as the size of any collective does."""
    rows = [hops[0].size * hops[1].size, hops[1].size] if len(hops) > 1 else [hops[0].size]
    return sum(rows) * layout.packet_size


@never_traced
def reduce_scatter(
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    ranks_per_node: int | None = None,
    *,
    check: bool = True,
) -> None:
    """As torch's `reduce_scatter_tensor`, but what goes to other ranks is cast to MXFP8. It waits for no device.

    The owner sums in FP32, in rank order, so the result is repeatable. Its own part is not cast.

    Args:
        output: This rank's part of the result. It may be this rank's part of `input`.
        input: One part for each rank, end to end. Each part is cast in blocks of 32 from its start.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        ranks_per_node: How many ranks of the job share a node. By default it is found from host names and boot ids.
            Across nodes, each node sums first and casts that sum again, so its network carries one byte an element.
        check: Compares the ranks' arguments first, as `all_reduce_amax` does.
    """
    comm = Comm(group)

    def describe() -> str:
        _check(output, input, op, comm)
        check_ranks_per_node(ranks_per_node)
        kind = "AVG" if op == dist.ReduceOp.AVG else "SUM"
        return f"{kind} of {input.numel()} elements on {input.device.type} with ranks_per_node={ranks_per_node}"

    agree_through_store(comm, describe, check)
    layout = PartLayout([Piece(output.numel(), True)])
    hops = hops_of(comm, ranks_per_node, input.device)
    reduce_runs(
        output.detach(), input.detach(), layout, hops, divisor=float(comm.size if op == dist.ReduceOp.AVG else 1)
    )


def _check(output: Any, input: Any, op: Any, comm: Comm) -> None:
    check_tensor("input", input)
    check_tensor("output", output, device=input.device)
    comm.check_device("input", input.device)
    if not isinstance(op, (dist.ReduceOp, dist.ReduceOp.RedOpType)) or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise ValueError(f"op must be torch.distributed.ReduceOp.SUM or AVG; got {op!r}")
    if input.numel() != comm.size * output.numel():
        raise ValueError(
            f"input has {input.numel()} elements and output {output.numel()}; on {comm.size} ranks, input must have "
            f"{comm.size} times as many. Pad it with zeros."
        )
    own_bytes = output.numel() * input.itemsize
    offset = output.data_ptr() - input.data_ptr() - comm.rank * own_bytes
    if -output.nbytes < offset < own_bytes and (offset or output.dtype != input.dtype):
        raise ValueError("output overlaps this rank's part of input without being that part; pass separate memory")
