"""What stands in for a group's `unshard` and `wait_for_unshard`."""

from __future__ import annotations

from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import AllGatherState

from mxshard.formats.ranges import round_up
from mxshard.runtime.profiling import profiled
from mxshard.sharded.packet import LINE


class Gather(Protocol):
    """What a group's all-gather calls for the weights that are cast."""

    packet_size: int

    def pack(self, packet: Tensor) -> None:
        """Fills this rank's packet, on the copy-in stream."""

    def unpack(self, packets: Tensor) -> None:
        """Sets the unsharded parameters, on the compute stream. Each row of `packets` starts with a rank's packet."""

    def before_pass(self) -> None:
        """Runs before each forward or backward pass of the group, whether or not FSDP2 gathered for it."""

    def before_reduction(self) -> None:
        """Runs when the group's backward pass has ended."""


class AllGather:
    """One group's all-gather. A rank sends its packet, followed by its shards of the parameters that are not cast."""

    def __init__(self, group: Any, gather: Gather, others: list[Any]) -> None:
        self._group, self._gather, self._others = group, gather, others
        self._process_group = group.mesh_info.shard_process_group
        self._rank, self._ranks = self._process_group.rank(), self._process_group.size()
        self._others_dtype = torch.uint8

    def start(self, async_op: bool = False) -> None:
        group = self._group
        if group._all_gather_result is not None or group.is_unsharded:
            return
        if not group.unshard_in_backward and group._training_state == TrainingState.PRE_BACKWARD:
            return
        copy_in_stream, gather_stream = group.comm_ctx.get_all_gather_streams(async_op, group._training_state)
        with torch.no_grad(), torch._C._DisableFuncTorch():
            with group.device_handle.stream(copy_in_stream):
                packets, description = self._copy_in()
            gather_stream.wait_stream(copy_in_stream)
            with group.device_handle.stream(gather_stream), profiled("gather"):
                work = None
                if self._ranks > 1:
                    tensors = {"output_tensor": packets.view(-1), "input_tensor": packets[self._rank]}
                    work = group._all_gather_comm(**tensors, group=self._process_group, async_op=async_op)
                event = gather_stream.record_event()
        group._all_gather_result = collectives.AllGatherResult(packets, event, work, *description)

    def _copy_in(self) -> tuple[Tensor, tuple[list[Any], list[Any], list[int]]]:
        """The collective's output, with this rank's row filled; and the last three fields of FSDP2's result."""
        dtypes, numels, shards = [], [], []
        if self._others:
            inputs = collectives._get_param_all_gather_inputs(self._others)
            dtypes, numels, self._others_dtype = collectives._get_all_gather_input_metadatas(inputs)
            shards = [shard for each in inputs for shard in each]
            if self._others_dtype == torch.uint8:
                shards = [shard.view(torch.uint8) for shard in shards]
        sizes = [shard.numel() for shard in shards]
        row = round_up(self._gather.packet_size + sum(sizes) * self._others_dtype.itemsize, LINE)
        memory = self._group._all_gather_comm.allocate(
            (self._ranks * row,), dtype=torch.uint8, device=self._group.device
        )
        packets = memory.view(self._ranks, row)
        own = packets[self._rank]
        self._gather.pack(own[: self._gather.packet_size])
        if shards:
            torch._foreach_copy_(self._others_in(own, sizes).split(sizes), shards)
        return packets, (dtypes, numels, sizes)

    def _others_in(self, rows: Tensor, sizes: list[int]) -> Tensor:
        length = sum(sizes) * self._others_dtype.itemsize
        return rows.narrow(-1, self._gather.packet_size, length).view(self._others_dtype)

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
        if result.all_gather_event is not None:
            group.device_handle.current_stream().wait_event(result.all_gather_event)
        if isinstance(result.all_gather_work, dist.Work):
            result.all_gather_work.wait()
        self._gather.unpack(result.all_gather_output)
        if self._others:
            others = self._others_in(result.all_gather_output, result.all_gather_input_split_sizes)
            arrived = collectives.AllGatherResult(others, None, None, *result[3:])
            collectives.foreach_all_gather_copy_out(arrived, self._others, self._process_group)
            for param in self._others:
                param.init_unsharded_param()
        group._to_unsharded()
        copied = group.device_handle.Event()
        copied.record()
        if in_forward and result.all_gather_work is None and self._ranks > 1:
            # The next group frees the buffer, so that its own gather can overlap with this copy.
            context.all_gather_state = AllGatherState(result, copied)
        else:
            self._let_gather_streams_reuse_memory_after(copied)

    def _let_gather_streams_reuse_memory_after(self, event: Any) -> None:
        for name in ("all_gather_copy_in_stream", "all_gather_stream"):
            if event is not None and hasattr(self._group.comm_ctx, name):
                getattr(self._group.comm_ctx, name).wait_event(event)
