"""What stands in for a group's `unshard` and `wait_for_unshard`."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import AllGatherState

from mxshard.fsdp.private.params import Param
from mxshard.fsdp.private.uncast import OtherShards, PlainShards
from mxshard.runtime.dispatch import current_stream
from mxshard.runtime.profiling import profiled


class Gather(Protocol):
    """What a group's all-gather calls for the weights that are cast."""

    packet_size: int

    def pack(self, row: Tensor) -> None:
        """Fills this rank's packet, at the start of its row, on the copy-in stream."""

    def unpack(self, packets: Tensor) -> None:
        """Sets the unsharded parameters, on the compute stream. Each row of `packets` starts with a rank's packet."""

    def before_pass(self) -> None:
        """Runs before each forward or backward pass of the group, whether or not FSDP2 gathered for it."""

    def before_reshard(self) -> None:
        """Runs before the unsharded parameters are freed, perhaps more than once."""

    def before_reduction(self) -> None:
        """Runs when the group's backward pass has ended."""


def _on(stream: Any) -> contextlib.AbstractContextManager[Any]:
    """`torch.cuda.stream`, which takes several times as long on the host as a stream's own context does."""
    return stream if isinstance(stream, torch.Stream) else torch.cpu.stream(stream)


class AllGather:
    """One group's all-gather. A rank sends its packet, followed by its shards of the parameters that are not cast."""

    def __init__(self, group: Any, gather: Gather, uncast: list[Param]) -> None:
        self._group, self._gather, self._uncast = group, gather, uncast
        self._process_group = group.mesh_info.shard_process_group
        self._rank, self._ranks = self._process_group.rank(), self._process_group.size()
        self._copies: list[PlainShards | OtherShards] = []
        self._others: OtherShards | None = None
        self._end = 0  # of the plain shards in a rank's row

    def start(self, async_op: bool = False) -> None:
        group = self._group
        if group._all_gather_result is not None or group.is_unsharded:
            return
        if not group.unshard_in_backward and group._training_state == TrainingState.PRE_BACKWARD:
            return
        copy_in_stream, gather_stream = group.comm_ctx.get_all_gather_streams(async_op, group._training_state)
        work, last_stream = None, copy_in_stream
        with torch.no_grad(), torch._C._DisableFuncTorch():
            with _on(copy_in_stream):
                packets = self._copy_in()
            if self._ranks > 1:
                gather_stream.wait_stream(copy_in_stream)
                with _on(last_stream := gather_stream), profiled("gather"):
                    tensors = {"output_tensor": packets.view(-1), "input_tensor": packets[self._rank]}
                    work = group._all_gather_comm(**tensors, group=self._process_group, async_op=async_op)
        group._all_gather_result = collectives.AllGatherResult(packets, last_stream.record_event(), work, [], [], [])

    def _copy_in(self) -> Tensor:
        """The collective's output, [ranks, bytes], with this rank's row filled."""
        if not self._end:
            self._arrange_the_uncast()
        length = self._end if self._others is None else self._others.prepare()
        memory = self._group._all_gather_comm.allocate(
            (self._ranks * length,), dtype=torch.uint8, device=self._group.device
        )
        rows = memory.view(self._ranks, length)
        self._gather.pack(own := rows[self._rank])
        for shards in self._copies:
            shards.copy_in(own)
        return rows

    def _arrange_the_uncast(self) -> None:
        """At the first gather, since the model may be converted to another dtype until then."""
        plain, self._end = [param for param in self._uncast if param.is_plain], self._gather.packet_size
        for dtype in dict.fromkeys(param.compute_dtype for param in plain):
            shards = PlainShards([param for param in plain if param.compute_dtype == dtype], self._end, self._ranks)
            self._copies.append(shards)
            self._end = shards.end
        if others := [param for param in self._uncast if param not in plain]:
            self._others = OtherShards(others, self._end, self._process_group)
            self._copies.append(self._others)

    def finish(self) -> None:
        if self._group._all_gather_result is not None:
            with torch._C._DisableFuncTorch():
                self._copy_out()
        self._gather.before_pass()

    def _copy_out(self) -> None:
        group, context = self._group, self._group.comm_ctx
        result, group._all_gather_result = group._all_gather_result, None
        in_forward = group._training_state == TrainingState.FORWARD
        if in_forward and context.all_gather_state is not None:
            self._let_gather_streams_reuse_memory_after(context.all_gather_state.event)
            context.all_gather_state = None
        packets = result.all_gather_output
        stream = current_stream(packets.get_device()) if packets.is_cuda else group.device_handle.current_stream()
        if result.all_gather_event is not None:
            stream.wait_event(result.all_gather_event)
        if isinstance(result.all_gather_work, dist.Work):
            result.all_gather_work.wait()
        self._gather.unpack(packets)
        for shards in self._copies:
            shards.copy_out(packets)
        group._to_unsharded()
        copied = group.device_handle.Event()
        copied.record(stream)
        if in_forward and result.all_gather_work is None and self._ranks > 1:
            # The next group frees the buffer, so that its own gather can overlap with this copy.
            context.all_gather_state = AllGatherState(result, copied)
        else:
            self._let_gather_streams_reuse_memory_after(copied)

    def _let_gather_streams_reuse_memory_after(self, event: Any) -> None:
        for name in ("all_gather_copy_in_stream", "all_gather_stream"):
            if event is not None and hasattr(self._group.comm_ctx, name):
                getattr(self._group.comm_ctx, name).wait_event(event)
