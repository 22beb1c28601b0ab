"""mxshard's own communicators follow their parent, leave torch's groups alone, and follow the machines."""

import datetime
import gc
import os
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.fsdp import fully_shard

import mxshard as mx
from mxshard.runtime import nodes
from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import hops_of
from mxshard.runtime.private_groups import PrivateComm


def zero(**options):
    return mx.ZeroOptimizer(nn.Linear(64, 70, device=rank_device()), torch.optim.SGD, **options)


def new_group_after_zero_on_some_ranks():
    pair = dist.new_group([0, 1] if dist.get_rank() < 2 else [2, 3], use_local_synchronization=True)
    if dist.get_rank() < 2:
        zero(group=pair)
    everyone = dist.new_group([0, 1, 2, 3], use_local_synchronization=True)
    dist.all_reduce(total := torch.ones(1, device=rank_device()), group=everyone)
    assert total.item() == 4
    assert type(c10d._world.pg_names) is dict
    assert not any("mxshard" in group.group_name for group in c10d._world.tags_to_pg[""])
    dist.barrier()
    dist.destroy_process_group(pair)
    assert len(c10d._world.pg_map) == len(c10d._world.pg_names) == 2
    zero(group=dist.new_subgroups(2)[0])
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", BACKENDS)
def test_torch_can_make_groups_after_ours(backend):
    run_ranks(4, new_group_after_zero_on_some_ranks, backend=backend, timeout=60)


def use_groups_and_destroy_them():
    device, counts = rank_device(), []
    for _ in range(3):
        group = dist.new_group()
        mx.reduce_scatter(torch.ones(8, device=device), torch.ones(32, device=device), group=group, ranks_per_node=2)
        optimizer = zero(group=group, gradients="mxfp8", ranks_per_node=2)
        assert len(c10d._world.pg_map) == 7
        dist.barrier()
        dist.destroy_process_group(group)
        assert len(c10d._world.pg_map) == 1  # although the group and the optimizer are still referred to
        with pytest.raises(RuntimeError, match="was destroyed"):
            optimizer.step()
        del group, optimizer
        gc.collect()
        dist.barrier()
        counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
    assert device.type == "cuda" or all(last <= first + 2 for first, last in zip(counts[0], counts[-1], strict=True))
    zero()
    dist.barrier()
    dist.destroy_process_group()
    assert not c10d._world.pg_group_ranks


@pytest.mark.parametrize("backend", BACKENDS)
def test_our_groups_end_with_their_parent(backend):
    run_ranks(4, use_groups_and_destroy_them, backend=backend)


def inherit():
    device, options, timeout = rank_device(), None, datetime.timedelta(seconds=77)
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 4
    parent = Comm(dist.new_group(timeout=timeout, pg_options=options))
    for comm in (PrivateComm(parent, device), *hops_of(parent, 2, device)):
        assert comm.timeout() == timeout
        if device.type == "cuda":
            backend = comm.group._get_backend(device)
            assert comm.group.bound_device_id == device and backend._get_sequence_number_for_group() > 0
            assert backend.options.is_high_priority_stream and backend.options.config.max_ctas == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_our_groups_inherit_the_device_and_options_and_connect_at_once(backend):
    run_ranks(4, inherit, backend=backend)


def on_machines_of_one_name(folder):
    socket.gethostname, nodes._BOOT_ID = lambda: "host", Path(folder, str(dist.get_rank()))
    nodes._BOOT_ID.write_text("aabb"[dist.get_rank()])
    model = fully_shard(nn.Linear(64, 70), mesh=dist.init_device_mesh("cpu", (4,)))
    for report in (mx.enable_fsdp(model, gradients="mxfp8").report(), zero(gradients="mxfp8").report()):
        assert report.node_size == 2 and "share a node: 2." in str(report)
    assert [zero(gradients="mxfp8", ranks_per_node=size).report().node_size for size in (1, 4)] == [1, 4]
    assert zero().report().node_size == 0
    nodes._BOOT_ID.write_text("aaab"[dist.get_rank()])
    with pytest.raises(ValueError, match=r"host \(boot id a\) has 3 and host \(boot id b\) has 1"):
        zero(gradients="mxfp8", group=dist.new_group())


def test_machines_are_told_apart_by_boot_id(tmp_path):
    run_ranks(4, on_machines_of_one_name, tmp_path)
