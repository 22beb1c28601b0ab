"""`export_weights` in each format of 8 bits, against `full_tensor()` in BF16 followed by a cast, on two FSDP2 models.

    torchrun --nproc-per-node 2 -m benchmarks.export

Both give every rank the weights in 8 bits, one after another. Ranks that share a GPU talk through a socket, so the link
bounds both. On the CPU the models are small, and the cast bounds them. On a GPU, block FP8's kernel is timed too.
"""

from __future__ import annotations

import argparse
import functools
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
from benchmarks.timing import Row, copy_bandwidth, row, save
from launch.llama import Llama, LlamaConfig
from mxshard.cli.world import Parser, World, positive, run
from mxshard.exporting.exporter import BUCKET_SIZE
from mxshard.runtime.agreement import agree_through_store
from mxshard.tensors.block_fp8 import to_blocks

FOUR_8B_LAYERS = LlamaConfig(256, 4096, 4, 32, 8, 14336)
SMALL = LlamaConfig(256, 256, 2, 4, 4, 768)
TWO_30B_A3B_LAYERS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_attention_heads": 32}
SMALL_MIXTURE = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "num_attention_heads": 4}
EIGHT_BIT_FORMATS = ("fp8-block", "mxfp8", "compressed-tensors")
ROUNDS = 3
TARGET = 1.7

Entries = Iterator[tuple[str, Tensor]]


def sharded_llama(config: LlamaConfig, world: World) -> nn.Module:
    with torch.device("meta"):
        model = Llama(config)
    return _sharded(model, model.layers, world)


def sharded_mixture(sides: dict[str, int], world: World) -> nn.Module:
    import transformers

    config = transformers.Qwen3MoeConfig(vocab_size=256, num_hidden_layers=2, head_dim=128, **sides)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    return _sharded(model, model.model.layers, world)


def _sharded(model: nn.Module, layers: nn.ModuleList, world: World) -> nn.Module:
    """From the meta device, so no rank ever holds it whole."""
    mesh, policy = init_device_mesh(world.device.type, (world.size,)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*layers, model):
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
            yield f"{name}_scale", plane.scales.view(torch.uint8).repeat_interleave(32, -2)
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


def _compare(model: nn.Module, bucket_size: int, world: World) -> Row:
    """Experts are in 8 bits in every format. The baseline does least: it casts to MXFP8, and leaves them stacked."""
    cast = set(mx.export_weights(model, experts="mxfp8").report.mxfp8)
    ways: dict[str, Callable[[], Entries]] = {"full_tensor": lambda: gather_then_cast(model, cast, torch.bfloat16)}
    for format in EIGHT_BIT_FORMATS:
        ways[format] = functools.partial(
            mx.export_weights, model, format=format, experts="mxfp8", bucket_size=bucket_size
        )
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, entries in ways.items():
            times[name].append(1e3 * _seconds(entries, world))
    results: Row = {}
    for name, (_, *warm) in times.items():
        median, spread = statistics.median(warm), [round(min(warm), 1), round(max(warm), 1)]
        speed_up = statistics.median(times["full_tensor"][1:]) / median
        results[name] = {"ms": round(median, 1), "spread_ms": spread, "speed_up": round(speed_up, 3)}
        world.say(f"  {name:20} {results[name]}")
    return results


def _time_the_kernel(device: torch.device) -> list[Row]:
    bandwidth, changed, rows = copy_bandwidth(), torch.tensor(0, device=device), []
    for shape in (28672, 8192), (128, 1536, 2048):
        plane = mx.quantize(torch.randn(shape, device=device), mx.SQUARE).planes["square"]
        moved = 2 * plane.data.nbytes + plane.scales.nbytes
        rows.append(row(f"to block FP8, {shape}", functools.partial(to_blocks, plane, changed), moved, bandwidth))
    return rows


def main(args: argparse.Namespace, world: World) -> None:
    is_on_gpu = world.device.type == "cuda"
    config, sides = (FOUR_8B_LAYERS, TWO_30B_A3B_LAYERS) if is_on_gpu else (SMALL, SMALL_MIXTURE)
    model = sharded_llama(config, world)
    stream = mx.export_weights(model)
    # Rounding to BF16 first changes some bytes, so the check gathers in FP32.
    expected = gather_then_cast(model, set(stream.report.mxfp8), torch.float32)
    for (name, ours), (_, exact) in zip(stream, expected, strict=True):
        check_bytes(name, ours, exact)

    results: Row = {"ranks": world.size, "ranks_on_a_gpu": world.neighbours, "bucket_size": args.bucket_size}
    world.say(f"{world}; the target is a speed-up of {TARGET} when the link bounds both\n{config}")
    results["dense"] = {"model": str(config)} | _compare(model, args.bucket_size, world)
    world.say(f"Two layers of Qwen3-MoE: {sides}")
    results["experts"] = {"model": sides} | _compare(sharded_mixture(sides, world), args.bucket_size, world)
    if not world.rank:
        results["kernel"] = _time_the_kernel(world.device) if is_on_gpu else []
        save(args.output / f"export-{world.size}.json", results)
    agree_through_store(world.comm, str)  # a rank that waited in a collective would take a share of the GPU


if __name__ == "__main__":
    parser = Parser("benchmarks.export", __doc__)
    parser.add_argument("--bucket-size", type=positive, default=BUCKET_SIZE, metavar="ELEMENTS")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
