"""What runs on the CPU: planning, and the torch path."""

from __future__ import annotations

import functools
import timeit
import tracemalloc
from collections.abc import Iterator

import torch

import mxshard as mx
from benchmarks import layouts
from benchmarks.peers import Peers, check_bytes
from benchmarks.timing import Row


def _plan(shapes: layouts.Shapes, world: int) -> None:
    """Builds rank 1's caster. The masters are never read, so they all view one buffer."""
    bounds = layouts.each_weight_cut(shapes, world)
    memory = torch.empty(int((bounds[2] - bounds[1]).max()), device="cuda" if torch.cuda.is_available() else "cpu")
    mx.ShardCaster(layouts.shards_of(shapes, bounds, 1, lambda n: memory[:n]), group=layouts.LoneRank(bounds, 1))


def planning() -> Iterator[Row]:
    for name, shapes, world in [
        ("Llama-3-405B on 1024 ranks", layouts.LLAMA_405B, 1024),
        ("Llama-3-8B on 1024 ranks", layouts.LLAMA_8B, 1024),
        ("Ten times Llama-3-8B's weights on 1024 ranks", layouts.LLAMA_8B * 10, 1024),
    ]:
        seconds = min(timeit.repeat(functools.partial(_plan, shapes, world), number=1, repeat=3))
        tracemalloc.start()
        _plan(shapes, world)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"plan: {name:46} {seconds:6.3f} s, {peak / 1e6:.1f} MB", flush=True)
        yield {"name": name, "seconds": round(seconds, 3), "peak_bytes": peak}


def cpu_cast(peers: Peers) -> Iterator[Row]:
    x, recipe, to_mx = torch.randn(8192, 6144), mx.Recipe(("rowwise",)), peers.to_mx
    calls = {"mxshard": lambda: mx.quantize(x, recipe).planes["rowwise"].data}
    if to_mx is not None:
        calls["torchao"] = lambda: to_mx(x)[1]
        check_bytes("the CPU cast against torchao", *(call() for call in calls.values()))
    most = torch.get_num_threads()
    for threads in sorted({1, most}):
        torch.set_num_threads(threads)
        ms = {name: round(1e3 * min(timeit.repeat(call, number=1, repeat=3))) for name, call in calls.items()}
        print(f"CPU, 8192×6144 FP32 rowwise, {threads} threads: {ms} ms", flush=True)
        yield {"threads": threads, "ms": ms}
