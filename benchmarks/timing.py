"""How GPU work is timed, and what a row of results holds."""

from __future__ import annotations

import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

Call = Callable[[], object]
Row = dict[str, Any]

ROUNDS = 7
_ROUND_US = 4000


def _round(call: Call, count: int, head_start_us: float = 0) -> tuple[float, float]:
    """Microseconds a call, on the GPU's clock and on the host's, over `count` calls in a row."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if head_start_us:
        torch.cuda._sleep(int(head_start_us * 2000))  # cycles, at 2 GHz or less
    else:
        call()  # so that the round starts with the GPU as busy as it stays
    start.record()
    began = time.perf_counter()
    for _ in range(count):
        call()
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / count, host * 1e6 / count


def measure(call: Call) -> dict[str, float]:
    """Medians in microseconds.

    `call` is the public call made again and again, so it is the slower of the GPU and the host. `gpu` is the same
    with the host given a head start, and `host` is the time until the call returns.
    """
    call()
    count = max(3, min(40, int(_ROUND_US / _round(call, 2)[0])))
    whole, host = map(statistics.median, zip(*(_round(call, count) for _ in range(ROUNDS)), strict=True))
    gpu = statistics.median(_round(call, count, 1.5 * host * count + 200)[0] for _ in range(ROUNDS))
    return {"call": round(whole, 1), "gpu": round(gpu, 1), "host": round(host, 1)}


def measure_replayed(call: Call) -> float:
    """The time of a CUDA graph of `call`, which leaves out all of its host time."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return round(statistics.median(_round(graph.replay, 2)[0] for _ in range(3)), 1)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written in a microsecond, by a copy of 1 GiB."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source))["gpu"]


def row(name: str, call: Call, moved: float, bandwidth: float, **peers: float | None) -> Row:
    """Times `call`, which must move `moved` bytes, and prints the result."""
    times, floor = measure(call), moved / bandwidth
    timed = {peer: us for peer, us in peers.items() if us is not None}
    others = "".join(f"  {peer} {us:.0f}" for peer, us in timed.items())
    print(
        f"{name:44} {times['call']:8.0f} µs {floor / times['call']:4.0%}  "
        f"(GPU {times['gpu']:.0f} µs {floor / times['gpu']:.0%}, host {times['host']:.0f} µs){others}",
        flush=True,
    )
    return {"name": name, "floor_us": round(floor, 1), "us": times, "peers_us": timed}


def resident_bytes(field: str) -> int:
    """Of this process, by Linux's names: "VmRSS" now, or "VmHWM" at its peak."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def restart_resident_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def environment() -> dict[str, str]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return {"gpu": gpu, "torch": torch.__version__, "triton": triton.__version__, "cuda": str(torch.version.cuda)}


def save(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "environment": environment(), **results}, indent=1) + "\n")
