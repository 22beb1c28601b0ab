"""The collectives that mxshard uses."""

from __future__ import annotations

import contextlib
import datetime
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

T = TypeVar("T")

_caches: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by process group


def _collective(name: str, name_in_torch_2_11: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, name_in_torch_2_11)


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The backend's name for each device type."""
    return dict(pair.partition(":")[::2] for pair in dist.get_backend_config(group).split(","))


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
        return ["cpu", "cuda"] if self.size == 1 else list(backends_of(self.group))

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """One result of `make` for as long as the group lives. It must not hold the group, or both would stay."""
        cache = {} if self.group is None else _caches.setdefault(self.group, {})
        if key not in cache:
            cache[key] = make()
        return cache[key]

    def store(self) -> dist.Store:
        assert self.group is not None
        return self.group.get_group_store()

    def timeout(self) -> datetime.timedelta:
        assert self.group is not None
        options = getattr(self.group._get_backend(torch.device(self.devices()[0])), "options", None)
        return c10d.default_pg_timeout if options is None else options._timeout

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
        return self.start_gather(packet, async_op=False)[0]

    def start_gather(self, packet: torch.Tensor, *, async_op: bool = True) -> tuple[torch.Tensor, dist.Work | None]:
        """As `gather`, but the result may be read only after waiting for the work."""
        if self.size == 1:
            return packet, None
        packets = packet.new_empty(self.size * packet.numel())
        all_gather = _collective("all_gather_single", "all_gather_into_tensor")
        return packets, all_gather(packets, packet, group=self.group, async_op=async_op)

    def reduce_scatter(
        self, share: torch.Tensor, whole: torch.Tensor, op: Any = dist.ReduceOp.SUM, *, async_op: bool = True
    ) -> dist.Work | None:
        """Sums `whole` over the ranks, of which this rank's `share` is kept."""
        if self.size == 1:
            share.copy_(whole)
            return None
        return _collective("reduce_scatter_single", "reduce_scatter_tensor")(share, whole, op, self.group, async_op)

    def swap(self, sent: torch.Tensor) -> torch.Tensor:
        """Sends one row to each of the other ranks, in their order, and returns the row that each has sent here."""
        if self.size == 2 and sent.is_cuda:
            # Between two ranks an all-gather moves the same bytes, and NCCL sends it in larger chunks.
            return self.gather(sent.view(-1)).view(2, *sent.shape)[1 - self.rank]
        received = torch.empty_like(sent)
        if self.size > 1:
            rows = [int(rank != self.rank) for rank in range(self.size)]
            dist.all_to_all_single(received, sent, rows, rows, self.group)
        return received

    def share(self, value: T, device: torch.device | None = None) -> list[T]:
        """Every rank's picklable value. NCCL sends it from `device`, or else from the current one."""
        values = [value] * self.size
        if self.size > 1:
            with torch.cuda.device(device) if device and device.type == "cuda" else contextlib.nullcontext():
                dist.all_gather_object(values, value, group=self.group)
        return values
