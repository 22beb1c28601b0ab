"""The collectives that mxshard uses."""

from __future__ import annotations

import contextlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def _collective(name: str, name_in_torch_2_11: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, name_in_torch_2_11)


class Comm:
    """A process group; with none initialised, a world of this one process."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of group; make the call on the group's ranks only")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup or None (of a mesh: mesh.get_group()); got {group!r}")
        self.group = dist.group.WORLD if group is None and dist.is_initialized() else group
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())

    def devices(self) -> list[str]:
        """The device types that the group's backend carries."""
        if self.size == 1:
            return ["cpu", "cuda"]
        return [pair.partition(":")[0] for pair in dist.get_backend_config(self.group).split(",")]

    def check_device(self, name: str, device: torch.device) -> None:
        if device.type not in self.devices():
            raise ValueError(
                f"{name} is on device {device}, which the group's backend ({dist.get_backend(self.group)}) cannot "
                "carry; move it, or pass a group that can"
            )

    def max(self, values: torch.Tensor) -> None:
        """An in-place MAX all-reduce. Integers only: backends lose the NaN of floats."""
        assert not values.is_floating_point()
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)

    def sum(self, values: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(values, group=self.group)

    def broadcast(self, values: torch.Tensor, device: torch.device) -> None:
        """Overwrites `values` with rank 0's, sent as bytes from `device`."""
        if self.size > 1 and values.numel():
            sent = values.to(device).contiguous()
            dist.broadcast(sent.view(-1).view(torch.uint8), group=self.group, group_src=0)
            if sent is not values:
                values.copy_(sent)

    def gather(self, packet: torch.Tensor) -> torch.Tensor:
        """Every rank's flat tensor, end to end."""
        if self.size == 1:
            return packet
        packets = packet.new_empty(self.size * packet.numel())
        _collective("all_gather_single", "all_gather_into_tensor")(packets, packet, group=self.group)
        return packets

    def reduce_scatter(self, share: torch.Tensor, whole: torch.Tensor) -> dist.Work | None:
        """Starts summing `whole` over the ranks, of which this rank's `share` is kept."""
        if self.size == 1:
            share.copy_(whole)
            return None
        return _collective("reduce_scatter_single", "reduce_scatter_tensor")(
            share, whole, group=self.group, async_op=True
        )

    def share(self, value: T, device: torch.device | None = None) -> list[T]:
        """Every rank's picklable value. NCCL sends it from `device`, or else from the current one."""
        values = [value] * self.size
        if self.size > 1:
            with torch.cuda.device(device) if device and device.type == "cuda" else contextlib.nullcontext():
                dist.all_gather_object(values, value, group=self.group)
        return values
