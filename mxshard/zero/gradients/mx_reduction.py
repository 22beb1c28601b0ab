"""MXFP8 reduce-scatters that run beside the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import hops_of
from mxshard.runtime.private_groups import PrivateComm
from mxshard.sharded.gradient_packets import PartLayout, Piece
from mxshard.sharded.reduction import reduce_runs, reduced_bytes


class BackgroundReducer:
    """Runs reductions in the order in which they are started: on a stream of their own, or for the CPU in a thread.

    A reduction has local work between its collectives. Done here, it never waits for another rank's main thread.
    """

    def __init__(self, comm: Comm, ranks_per_node: int | None, device: torch.device) -> None:
        self._hops = hops_of(comm, ranks_per_node, device)
        self.node_size = self._hops.node_size
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)
            return
        self._thread = ThreadPoolExecutor(1, "mxshard-reduce")
        if self._hops == [comm]:  # the main thread's collectives would interleave with the thread's
            self._hops[0] = PrivateComm(comm, device)

    def start(self, summed: Tensor, whole: Tensor) -> Callable[[], object]:
        """Returns the call that orders the result before what follows it. Keep both tensors until then."""
        reduce = functools.partial(reduce_runs, summed, whole, _layout(len(summed)), self._hops)
        if not whole.is_cuda:
            return self._thread.submit(torch.no_grad()(reduce)).result
        self._stream.wait_stream(torch.cuda.current_stream(whole.device))
        with torch.cuda.stream(self._stream):
            reduce()
        done = self._stream.record_event()
        return lambda: done.wait(torch.cuda.current_stream(whole.device))

    def bytes_for(self, share: int) -> int:
        return reduced_bytes(_layout(share), self._hops)


def _layout(share: int) -> PartLayout:
    """A bucket's parameters and shares start on whole blocks, so its share is one piece."""
    return PartLayout([Piece(share, True)])
