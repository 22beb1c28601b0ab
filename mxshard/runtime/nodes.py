"""Which ranks share a node, and the hops by which gradients then travel."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist

from mxshard.runtime.checks import check_int
from mxshard.runtime.comm import Comm
from mxshard.runtime.private_groups import PrivateComm

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Hops(list[Comm]):
    """The ranks that this one sums with, in turn, and how many of the whole group's ranks share a node."""

    def __init__(self, comms: Iterable[Comm], node_size: int) -> None:
        super().__init__(comms)
        self.node_size = node_size


def check_ranks_per_node(ranks_per_node: object) -> None:
    if ranks_per_node is not None:
        check_int("ranks_per_node", ranks_per_node, 1)


def node_size(comm: Comm, ranks_per_node: int | None, device: torch.device) -> int:
    """How many of the group's ranks share a node. The first call is collective, and raises on all of them or none.

    `ranks_per_node` counts the ranks of the whole job, of which the group may hold only some.
    """
    if comm.size == 1:
        return 1
    return comm.cached(("node size", ranks_per_node), lambda: _find_node_size(comm, ranks_per_node, device))


def _find_node_size(comm: Comm, ranks_per_node: int | None, device: torch.device) -> int:
    if ranks_per_node is None:
        # NCCL also tells machines apart by their host name and their boot id.
        boot_id = _BOOT_ID.read_text().strip() if os.access(_BOOT_ID, os.R_OK) else ""
        machines = comm.share((socket.gethostname(), boot_id), device)
        names_suffice = len(dict(machines)) == len(set(machines))
        nodes = [host if names_suffice else f"{host} (boot id {boot_id})" for host, boot_id in machines]
    else:
        nodes = [f"node {rank // ranks_per_node}" for rank in dist.get_process_group_ranks(comm.group)]
    sizes = [(node, len(list(ranks))) for node, ranks in itertools.groupby(nodes)]
    fix = "Place the ranks so, or pass a ranks_per_node that is true of them; 1 always is, and sends in one hop."
    if len(dict(sizes)) < len(sizes):
        raise ValueError(
            "MXFP8 gradients are summed within each node first, so a node's ranks must be numbered in a row, and "
            f"here the nodes take turns. {fix}"
        )
    if other := next((each for each in sizes if each[1] != sizes[0][1]), None):
        raise ValueError(
            "MXFP8 gradients are summed within each node first, so the nodes must hold equally many of the group's "
            f"ranks, and here {sizes[0][0]} has {sizes[0][1]} and {other[0]} has {other[1]}. {fix}"
        )
    return sizes[0][1]


def hops_of(comm: Comm, ranks_per_node: int | None, device: torch.device) -> Hops:
    """Across nodes: the ranks of this node, then those in this rank's place on each. The first call is collective."""
    size = node_size(comm, ranks_per_node, device)
    if size in (1, comm.size):
        return Hops([_connect_pairs(comm, device)], size)
    if dist.get_backend(comm.group) == "mpi":
        raise ValueError("MXFP8 gradients take two hops across nodes, which needs NCCL or gloo; pass ranks_per_node=1")
    node, place = divmod(comm.rank, size)
    members = range(node * size, (node + 1) * size), range(place, comm.size, size)
    hops = (_connect_pairs(PrivateComm(comm, device, each), device) for each in members)
    return comm.cached(("hops", size, device), lambda: Hops(hops, size))


def _connect_pairs(hop: Comm, device: torch.device) -> Comm:
    """NCCL allocates the buffers between two ranks when they first swap. In a backward pass, memory is at its peak."""
    if device.type == "cuda" and isinstance(hop, PrivateComm):
        hop.swap(torch.zeros(hop.size - 1, 1, device=device))
    return hop
