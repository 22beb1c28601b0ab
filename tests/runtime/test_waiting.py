"""Ranks stop waiting for a dead peer, wait on for a slow one, and say whom they wait for."""

import datetime
import os
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import rank_device, run_ranks
from torch import nn

import mxshard as mx
from mxshard.runtime import waiting
from mxshard.runtime.agreement import agree, agree_through_store
from mxshard.runtime.comm import Comm

TIMEOUT = 120


def ones(length):
    return torch.ones(length, device=rank_device())


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(rank_device())


CALLS = {
    "reduce_scatter": lambda: mx.reduce_scatter(ones(32), ones(32 * dist.get_world_size())),
    "all_reduce_amax": lambda: mx.all_reduce_amax([ones(4)]),
    "quantize_per_tensor": lambda: mx.quantize_per_tensor(ones(4), group=dist.group.WORLD),
    "export_weights": lambda: list(mx.export_weights(model())),
}


def die_on(rank, after=0.0):
    ones(1).item()  # the device has finished the earlier collectives
    dist.barrier()
    if dist.get_rank() == rank:
        time.sleep(0.2 + after)
        os.kill(os.getpid(), signal.SIGKILL)


def assert_raises_promptly(call, message):
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=message) as raised:
        call()
    assert time.monotonic() - start < TIMEOUT / 4 and "mxshard/" not in str(raised.value)


def use_tcp_store():
    """Rank 0 serves it, as in a job without torchrun."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.TCPStore("127.0.0.1", 0, size, True, wait_for_workers=False) if rank == 0 else None
    port = Comm(None).share(store and store.port)[0]
    dist.barrier()
    dist.destroy_process_group()
    store = store or dist.TCPStore("127.0.0.1", port, size)
    dist.init_process_group("gloo", None, datetime.timedelta(seconds=TIMEOUT), size, rank, store)


def die_before_the_first_call(name, dead):
    die_on(dead)
    assert_raises_promptly(CALLS[name], f"{name} cannot go on: rank {dead} died")


@pytest.mark.parametrize(("name", "dead"), [("reduce_scatter", 0), ("all_reduce_amax", 2), ("export_weights", 1)])
def test_a_death_before_the_first_call(name, dead):
    run_ranks(
        2 if name == "export_weights" else 3, die_before_the_first_call, name, dead, timeout=TIMEOUT, dying=[dead]
    )


def die_later(dead):
    CALLS["reduce_scatter"]()
    die_on(dead, after=1)
    for name in ("reduce_scatter", "all_reduce_amax", "quantize_per_tensor"):
        assert_raises_promptly(CALLS[name], f"{name} cannot go on: rank {dead} died")


@pytest.mark.parametrize("dead", [0, 2])
def test_a_death_while_the_others_wait(dead):
    run_ranks(3, die_later, dead, timeout=TIMEOUT, dying=[dead])


def die_unnoticed():
    waiting._dead_ranks = lambda _: ()  # as under NCCL
    CALLS["all_reduce_amax"]()
    die_on(1)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    assert_raises_promptly(CALLS["all_reduce_amax"], "cannot go on: rank 1 did not come within the timeout")


def test_a_death_that_the_backend_does_not_report_is_named_at_the_timeout():
    run_ranks(2, die_unnoticed, dying=[1])


def die_with_an_open_stream(dead, is_tcp):
    if is_tcp:
        use_tcp_store()
    stream = mx.export_weights(model())
    die_on(dead)
    assert_raises_promptly(lambda: list(stream), f"export_weights cannot go on: (rank {dead} died|the store is out)")


def test_a_death_during_an_export():
    run_ranks(3, die_with_an_open_stream, 1, False, timeout=TIMEOUT, dying=[1])


@pytest.mark.parametrize("dead", [0, 1])
def test_a_death_with_a_tcp_store(dead):
    run_ranks(3, die_with_an_open_stream, dead, True, timeout=TIMEOUT, dying=[dead])


def be_slow():
    use_tcp_store()
    waiting.PATIENCE = 1
    for slow in range(2):  # in the first call, and in a later one
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            time.sleep(2.5 * (dist.get_rank() == slow))
            mx.all_reduce_amax([grid := ones(4) * dist.get_rank()])
        assert grid.eq(2).all()
        assert dist.get_rank() == slow or f"seconds for rank {slow}," in str(caught[0].message)


def test_a_slow_rank_is_waited_for():
    run_ranks(3, be_slow)


def never_come(is_first_call):
    if not is_first_call:
        CALLS["all_reduce_amax"]()
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    if dist.get_rank() < 2:
        assert_raises_promptly(CALLS["all_reduce_amax"], "all_reduce_amax cannot go on: ranks 2, 3 did not come")


@pytest.mark.parametrize("is_first_call", [True, False])
def test_the_timeout_names_the_absent_ranks(is_first_call):
    run_ranks(4, never_come, is_first_call)


def export_on_one_rank(folder):
    waiting.PATIENCE, said, store = 1, [], dist.group.WORLD.get_group_store()
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: (said.append(str(message)), store.set("warned", ""))
    if dist.get_rank():
        store.wait(["warned"])
    mx.export(model(), folder)
    if dist.get_rank() == 0:
        assert any(text.startswith("export has waited") and "rank 1," in text and "group=" in text for text in said)
    said.clear()
    waiting.PATIENCE = 1.5
    dist.barrier()
    # It ends between two of the watcher's looks, at which a rank that has just left would count as absent.
    agree(Comm(None), lambda: time.sleep(2.25 * dist.get_rank()))
    assert not [text for text in said if "has waited" in text]  # the slow rank was inside the call


def test_a_call_that_a_rank_skips_says_who_is_awaited(tmp_path):
    assert waiting.PATIENCE + waiting._LONGEST_PAUSE < 60
    run_ranks(2, export_on_one_rank, tmp_path / "export", timeout=TIMEOUT)


def count_store_calls():
    calls, store, comm = [], dist.group.WORLD.get_group_store(), Comm(None)

    class Counted:
        def __getattr__(self, name):
            if threading.current_thread() is threading.main_thread():
                calls.append(name)
            return getattr(store, name)

    Comm.store = lambda _: Counted()
    agree_through_store(comm, lambda: "same")
    calls.clear()
    agree_through_store(comm, lambda: "same")
    return sum(name != "delete_key" for name in calls)


def test_the_check_makes_few_calls_to_the_store():
    assert sorted(run_ranks(2, count_store_calls)) == [3, 4]
