"""Runs a test body on several real processes, in bounded time."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# Ranks fork from a server that has done the slow imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "ml_dtypes", "mxshard", "pytest"]
)

BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]


def rank_device():
    """The device that the current process group computes on."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() != "gloo" else torch.device("cpu")


def _main(rank, world, folder, backend, timeout, body, args):
    try:
        torch.set_num_threads(1)
        if backend != "gloo":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            if world > torch.cuda.device_count():  # NCCL shares a GPU only between what it takes for different hosts
                os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group(backend, f"file://{folder}/store", limit, world, rank)
        outcome = body(*args), None
    except BaseException:
        outcome = None, traceback.format_exc()
    torch.save(outcome, f"{folder}/{rank}.part")
    os.rename(f"{folder}/{rank}.part", f"{folder}/{rank}")
    if outcome[1] is None:
        # A rank that left early would break its peers' last collective.
        while not Path(folder, "release").exists():
            time.sleep(0.01)
    os._exit(0)


def run_ranks(world, body, *args, backend="gloo", timeout=240, dying=()):
    """Each rank's result of `body(*args)`. Fails if one raises, hangs, or dies without being listed in `dying`."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _CONTEXT.Process(target=_main, args=(rank, world, folder, backend, timeout, body, args))
            for rank in range(world)
        ]
        files = [Path(folder, str(rank)) for rank in range(world)]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout + 60
            living = [rank for rank in range(world) if rank not in dying]
            while not all(files[r].exists() for r in living) and all(processes[r].is_alive() for r in living):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.02)
            Path(folder, "release").touch()
            for rank in living:
                processes[rank].join(10 if files[rank].exists() else 0.5)
        finally:
            for process in processes:
                process.kill()
        outcomes = [torch.load(file, weights_only=False) if file.exists() else None for file in files]
    errors = [f"rank {rank}: {outcome[1]}" for rank, outcome in enumerate(outcomes) if outcome and outcome[1]]
    assert not errors, "\n".join(errors)
    assert all(outcomes[rank] for rank in living), f"exit codes: {[process.exitcode for process in processes]}"
    return [outcome and outcome[0] for outcome in outcomes]
