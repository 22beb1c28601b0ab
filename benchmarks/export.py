"""`export_weights` against `full_tensor()` in BF16 followed by a cast, on an FSDP2 model.

    torchrun --nproc-per-node 2 -m benchmarks.export

Both give every rank the entries of an export, one after another. Ranks that share a GPU talk through a socket, so the
link bounds both. On the CPU the model is small, and the cast bounds them.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import mxshard as mx
from benchmarks.peers import check_bytes
from benchmarks.steps import save
from benchmarks.timing import Row
from launch.llama import Llama, LlamaConfig
from mxshard.cli.world import Parser, World, positive, run
from mxshard.exporting.exporter import BUCKET_SIZE

FOUR_8B_LAYERS = LlamaConfig(256, 4096, 4, 32, 8, 14336)
SMALL = LlamaConfig(256, 256, 2, 4, 4, 704)
ROUNDS = 5
TARGET = 1.7

Entries = Iterator[tuple[str, Tensor]]


def sharded_llama(config: LlamaConfig, world: World) -> Llama:
    """No rank ever holds it whole."""
    with torch.device("meta"):
        model = Llama(config)
    mesh, policy = init_device_mesh(world.device.type, (world.size,)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.to_empty(device=world.device)
    torch.manual_seed(world.rank)
    for param in model.parameters():
        assert isinstance(param, DTensor)
        param.detach().to_local().normal_(std=0.02)  # type: ignore[attr-defined]
    mx.enable_fsdp(model)
    return model


def gather_then_cast(model: nn.Module, cast: Collection[str], dtype: torch.dtype) -> Entries:
    """What reinforcement-learning stacks do, with mxshard's own kernel for the cast."""
    for name, param in model.named_parameters():
        whole = param.detach().to(dtype).full_tensor()  # type: ignore[attr-defined]
        if name in cast:
            plane = mx.quantize(whole, mx.SQUARE).planes["square"]
            yield name, plane.data
            yield f"{name}_scale", plane.scales.view(torch.uint8).repeat_interleave(32, 0)
        else:
            yield name, whole.bfloat16()


def _seconds(entries: Callable[[], Entries], world: World) -> float:
    """From when the ranks meet until this one's device has made the last entry."""
    world.comm.share(None, world.device)
    start = time.perf_counter()
    deque(entries(), maxlen=0)
    if world.device.type == "cuda":
        torch.cuda.synchronize(world.device)
    return time.perf_counter() - start


def main(args: argparse.Namespace, world: World) -> None:
    config = FOUR_8B_LAYERS if world.device.type == "cuda" else SMALL
    model = sharded_llama(config, world)
    stream = mx.export_weights(model)
    cast = set(stream.report.mxfp8)
    # Rounding to BF16 first changes some bytes, so the check gathers in FP32.
    for (name, ours), (_, exact) in zip(stream, gather_then_cast(model, cast, torch.float32), strict=True):
        check_bytes(name, ours, exact)

    ways: dict[str, Callable[[], Entries]] = {
        "full_tensor": lambda: gather_then_cast(model, cast, torch.bfloat16),
        "export_weights": lambda: mx.export_weights(model, bucket_size=args.bucket_size),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, entries in ways.items():
            times[name].append(1e3 * _seconds(entries, world))
    results: Row = {
        "ranks": world.size,
        "ranks_on_a_gpu": world.neighbours,
        "model": str(config),
        "bucket_size": args.bucket_size,
    }
    for name, (_, *warm) in times.items():
        results[name] = {
            "ms": round(statistics.median(warm), 1),
            "spread_ms": [round(min(warm), 1), round(max(warm), 1)],
        }
    results["speed_up"] = round(results["full_tensor"]["ms"] / results["export_weights"]["ms"], 3)
    world.say(f"{world}: {results}; the target is {TARGET} when the link bounds both")
    if not world.rank:
        save(args.output / f"export-{world.size}.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.export", __doc__)
    parser.add_argument("--bucket-size", type=positive, default=BUCKET_SIZE, metavar="ELEMENTS")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
