"""Ranks raise together, and a profile names each phase."""

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from traffic import Traffic

import mxshard as mx
from mxshard.runtime.agreement import agree, agree_through_store
from mxshard.runtime.comm import Comm, _caches


def outcomes_reach_the_whole_mesh():
    rank = dist.get_rank()
    comms = [Comm(group) for group in init_device_mesh("cpu", (2, 2)).get_all_groups()]
    assert agree(comms, lambda: rank) == rank
    for error, expected in [(TypeError, TypeError), (FileNotFoundError, OSError), (KeyError, RuntimeError)]:

        def fail_on_the_last(error=error):
            if rank == 3:
                raise error("broken")

        with pytest.raises(expected, match="broken"):
            agree(comms, fail_on_the_last)
    with pytest.raises(ValueError, match="disagree on the size: rank 0 has 1, rank 1 has 2"):
        agree(comms, lambda: 1 + (rank == 3), lambda size: {"the name": "same", "the size": size})
    with pytest.raises(ValueError, match="disagree on the place of a"):
        agree(comms, lambda: "ba" if rank == 3 else "ab", dict.fromkeys)

    with Traffic() as traffic:
        agree(Comm(None), lambda: None, lambda _: {f"layers.{n}.weight": (4096, 4096) for n in range(18_000)})
    assert sum(call.nbytes for call in traffic.calls) < 1000


def test_outcomes_reach_the_whole_mesh_and_equal_facts_are_not_sent():
    run_ranks(4, outcomes_reach_the_whole_mesh)


def restart_on_the_same_store():
    """A restart loses all that a process knew, while the store keeps the keys of rounds in any state."""
    comm, store = Comm(None), dist.group.WORLD.get_group_store()
    for attempt in range(3):
        _caches.clear()
        with Traffic() as traffic:
            agree_through_store(comm, lambda attempt=attempt: f"the shapes of attempt {attempt}")
            with pytest.raises(ValueError, match="ranks disagree"):
                agree_through_store(comm, lambda: f"the shapes of rank {comm.rank}")
        assert not traffic.calls
        dist.barrier()
        if comm.rank == 1:
            store.add("mxshard/tickets", 1)  # as a rank does that dies before it is answered
        dist.barrier()


def test_checks_through_the_store_hold_after_a_restart():
    run_ranks(3, restart_on_the_same_store)


def profile_a_step(parallel):
    model = nn.Linear(64, 70)
    if parallel == "fsdp":
        mx.enable_fsdp(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
        optimizer = torch.optim.AdamW(model.parameters())
    else:
        optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.ones(64)).sum().backward()
        optimizer.step()
    return {event.name.removeprefix("mxshard::") for event in profile.events()}


@pytest.mark.parametrize("parallel", ["fsdp", "zero"])
def test_a_profile_names_each_phase(parallel):
    assert {"cast", "exchange", "gather", "decode"} <= run_ranks(2, profile_a_step, parallel)[0]
