"""Keeps gloo's worker threads from aborting a process that has finished its work.

A worker reports a collective as done, and only afterwards lets go of its tensors, for which it needs Python's global
lock. If the interpreter shuts down while the worker waits for that lock, Python ends the thread inside a C++
destructor, and the process aborts with "terminate called without an active exception". `destroy_process_group` does
not prevent this: the workers live as long as anything refers to the group, as every FSDP2 model does.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from pathlib import Path

_WORKER_NAME = "pt_gloo_runloop"
_PAUSE_SECONDS = 0.01
_MOST_PAUSES = 1000


@functools.cache
def wait_for_gloo_at_exit() -> None:
    """Makes this process wait for gloo's workers just before the interpreter shuts down."""
    atexit.register(_wait_until_workers_rest)


def _wait_until_workers_rest() -> None:
    """A worker that sleeps through a whole pause, in which the global lock is free, is not waiting for that lock.

    This uses no collective, so it also returns when other ranks have died.
    """
    before = _worker_activity()
    for _ in range(_MOST_PAUSES if before else 0):
        time.sleep(_PAUSE_SECONDS)
        after = _worker_activity()
        if after == before and all(asleep for asleep, _ in after.values()):
            return
        before = after


def _worker_activity() -> dict[str, tuple[bool, str]]:
    """For each worker thread, whether it is asleep, and how many times it has gone to sleep."""
    activity = {}
    for path in Path("/proc/self/task").glob("*/status"):
        with contextlib.suppress(OSError):  # the thread has ended meanwhile
            lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
            status = {name: value.strip() for name, _, value in lines}
            if status.get("Name") == _WORKER_NAME:
                activity[path.parent.name] = status["State"].startswith("S"), status.get("voluntary_ctxt_switches", "")
    return activity
