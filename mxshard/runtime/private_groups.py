"""Communicators of mxshard's own, and the count of collectives on all others. Both use torch's tables of groups."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from mxshard.runtime.comm import Comm, backends_of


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
    world = c10d._get_default_group()
    everyone = dist.get_process_group_ranks(group)
    ranks = [everyone[member] for member in members]
    place = members.index(group.rank())
    backend = dist.get_backend(group)
    store = c10d._get_default_store()
    options = getattr(group._get_backend(device), "options", None)
    settings: dict[str, Any] = {
        "backend_options": _inherit_options(options),
        "timeout": c10d.default_pg_timeout if options is None else options._timeout,
        "pg_tag": name,  # without one, functional collectives could pick this group by its ranks
        "device_id": device if "nccl" in backends_of(group).get(device.type, "") and device.index is not None else None,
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
    backend = backends_of(group).get(device.type)
    is_ours = group.group_name.startswith(ours.group_name)  # or was made from it, as a `PrivateComm`
    if is_ours or backend not in ("gloo", "nccl") or backend != backends_of(ours).get(device.type):
        return False
    return len(set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(ours))) > 1
