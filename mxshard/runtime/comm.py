"""The collectives that mxshard uses."""

from __future__ import annotations

import contextlib
import datetime
import uuid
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


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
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
        return ["cpu", "cuda"] if self.size == 1 else list(_backends(self.group))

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


class PrivateComm(Comm):
    """The ranks of `parent`, or its `members`, on a new communicator. Building it is collective over `parent` alone.

    Only torch holds the new group, so destroying `parent` ends its threads even if this object lives on.
    """

    def __init__(self, parent: Comm, device: torch.device, members: range | None = None) -> None:
        assert parent.group is not None
        members = members or range(parent.size)
        self.rank, self.size = members.index(parent.rank), len(members)
        # A random name is fresh in a store that has outlived a restart.
        name = parent.share(f"{parent.group.group_name}-mxshard-{uuid.uuid4().hex}", device)[members[0]]
        # MPI makes a communicator only with the help of every process.
        is_mpi = dist.get_backend(parent.group) == "mpi"
        self._group = weakref.ref(parent.group if is_mpi else _duplicate(parent.group, members, name, device))
        if device.type == "cuda":  # NCCL allocates its buffers at first use, when memory may be at its peak
            self.gather(torch.zeros(1, device=device))

    @property
    def group(self) -> dist.ProcessGroup:  # type: ignore[override]
        if (group := self._group()) is None:
            raise RuntimeError("the process group was destroyed; make this call before destroy_process_group()")
        return group


class _GroupRanks(dict[int, int]):
    """torch has no hook for the end of a group, but drops this table then. A plain dict cannot have a finalizer."""


def _duplicate(group: dist.ProcessGroup, members: range, name: Any, device: torch.device) -> dist.ProcessGroup:
    """`dist.new_group` needs every rank of the job, or else ranks that have all made equally many groups."""
    world, everyone = c10d._get_default_group(), dist.get_process_group_ranks(group)
    ranks, place = [everyone[member] for member in members], members.index(group.rank())
    backend, store = dist.get_backend(group), c10d._get_default_store()
    options = getattr(group._get_backend(device), "options", None)
    settings: dict[str, Any] = {
        "backend_options": _inherit_options(options),
        "timeout": c10d.default_pg_timeout if options is None else options._timeout,
        "pg_tag": name,  # without one, functional collectives could pick this group by its ranks
        "device_id": device if "nccl" in _backends(group).get(device.type, "") and device.index is not None else None,
        "group_desc": "mxshard",
    }
    # With a device bound to it, the world's NCCL communicator would be split, which also needs every rank.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        duplicate: Any = c10d._new_process_group_helper(len(ranks), place, ranks, backend, store, name, **settings)[0]
    finally:
        world.bound_device_id = bound_device
    if group.size() < world.size() and torch.__version__ < "2.14":
        # Those releases hash the number of named groups into the name of a new one, so ranks must agree on it.
        del c10d._world.pg_names[duplicate]
    tables = c10d._world.pg_group_ranks
    tables[duplicate] = {rank: index for index, rank in enumerate(ranks)}
    if not isinstance(tables[group], _GroupRanks):
        tables[group] = _GroupRanks(tables[group])
    weakref.finalize(tables[group], _destroy, duplicate, duplicate not in c10d._world.pg_names).atexit = False
    return duplicate


def _inherit_options(options: Any) -> Any:
    """NCCL's options, without the parent's name and the group that it was split from. torch gives gloo none."""
    if not (hasattr(options, "config") and hasattr(options, "is_high_priority_stream")):
        return None
    inherited = type(options)()
    for name in ("config", "is_high_priority_stream", "_timeout"):
        setattr(inherited, name, getattr(options, name))
    return inherited


def _destroy(group: dist.ProcessGroup, is_unnamed: bool) -> None:
    if group in c10d._world.pg_map:
        c10d._world.pg_names[group] = group.group_name
        dist.destroy_process_group(group)
    elif is_unnamed:  # torch is destroying all groups, and shuts down only the named ones
        group.shutdown()


def count_other_collectives(comm: Comm, device: torch.device) -> int:
    """What this rank has started on the other groups that join it to a rank of `comm`, on the same backend."""
    total = 0
    is_relevant: dict[str, bool] = comm.cached(("relevant groups", device), dict)
    for group, name in list(c10d._world.pg_names.items()):
        if name not in is_relevant:
            is_relevant[name] = _can_block(group, comm.group, device)
        if is_relevant[name]:
            total += group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total


def _can_block(group: dist.ProcessGroup, ours: Any, device: torch.device) -> bool:
    backend = _backends(group).get(device.type)
    is_ours = group.group_name.startswith(ours.group_name)  # or was made from it, as a `PrivateComm`
    if is_ours or backend not in ("gloo", "nccl") or backend != _backends(ours).get(device.type):
        return False
    return len(set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(ours))) > 1
