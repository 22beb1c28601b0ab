"""Which ranks share a node, and the hops by which gradients then travel."""

from __future__ import annotations

import itertools
import socket

import torch
import torch.distributed as dist

from mxshard.runtime.checks import check_int
from mxshard.runtime.comm import Comm, PrivateComm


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
        nodes = comm.share(socket.gethostname(), device)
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


def hops_of(comm: Comm, ranks_per_node: int | None, device: torch.device) -> list[Comm]:
    """The ranks that this one sums with, in turn. The first call is collective.

    Across nodes these are the ranks of its node, and then those in its place on the other nodes.
    """
    size = node_size(comm, ranks_per_node, device)
    if size in (1, comm.size):
        return [comm]
    if dist.get_backend(comm.group) == "mpi":
        raise ValueError("MXFP8 gradients take two hops across nodes, which needs NCCL or gloo; pass ranks_per_node=1")
    node, place = divmod(comm.rank, size)
    members = range(node * size, (node + 1) * size), range(place, comm.size, size)
    return comm.cached(("hops", size), lambda: [PrivateComm(comm, device, each) for each in members])
