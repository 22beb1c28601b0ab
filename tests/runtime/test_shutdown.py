"""A script that used mxshard exits cleanly, however late gloo's workers run."""

from programs import ROOT, torchrun

# A callback keeps the last collective's worker in need of the global lock after the script has ended. Rank 1 joins
# that collective only once the callback is attached, so that it runs on the worker.
LATE_WORKER = """
import threading, time
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import mxshard as mx

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(64, 64), mesh=dist.init_device_mesh("cpu", (2,)))
mx.enable_fsdp(model)
model(torch.ones(64)).sum().backward()
store, started = dist.group.WORLD.get_group_store(), threading.Event()

def linger(future):
    started.set()
    end = time.monotonic() + 2
    while time.monotonic() < end:
        pass
    print("the worker finished", flush=True)

if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(4), async_op=True).get_future().add_done_callback(linger)
    store.set("attached", "")
    started.wait()
else:
    store.wait(["attached"])
    dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
"""


def test_a_late_gloo_worker_does_not_abort_the_process(tmp_path):
    (tmp_path / "script.py").write_text(LATE_WORKER)
    assert "the worker finished" in torchrun(2, "script.py", cwd=tmp_path, PYTHONPATH=ROOT).ok()
