"""A script that used mxshard exits cleanly, however late gloo's workers run."""

from programs import ROOT, torchrun

# The last collective's worker runs only when nothing else can, and then finds the global lock taken until the exit.
# Without the wait at exit, nearly every run of this aborts.
LATE_WORKER = """
import atexit, os, sys, time
from pathlib import Path
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import mxshard as mx

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(64, 64), mesh=dist.init_device_mesh("cpu", (2,)))
mx.enable_fsdp(model)
model(torch.ones(64)).sum().backward()

threads = {int(path.name): (path / "comm").read_text().strip() for path in Path("/proc/self/task").iterdir()}
assert "pt_gloo_runloop" in threads.values()
for thread, name in threads.items():
    os.sched_setaffinity(thread, {min(os.sched_getaffinity(0))})
    if name == "pt_gloo_runloop":
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(1000)
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()

@atexit.register
def hold_the_global_lock():
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        pass
"""


def test_a_late_gloo_worker_does_not_abort_the_process(tmp_path):
    (tmp_path / "script.py").write_text(LATE_WORKER)
    result = torchrun(2, "script.py", cwd=tmp_path, PYTHONPATH=ROOT)
    assert result.status == 0 and "terminate called" not in result.err, result.err
