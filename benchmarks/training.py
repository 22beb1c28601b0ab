"""Whole training steps in BF16 and MXFP8: time, bytes at the collective, and peak memory.

    torchrun --nproc-per-node 2 -m benchmarks.training

One rank trains a model of 1.1B parameters on 8,192 tokens a step. Several ranks train four of its layers on 256
tokens each, so that the link bounds the step.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import mxshard as mx
from benchmarks.peers import check_bytes
from benchmarks.timing import Row, environment
from launch.llama import Llama, LlamaConfig
from mxshard.world import Parser, Refusal, World, run

STEPS = 11


class GatherCount(TorchDispatchMode):
    delivered = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and "gather" in func.__name__:
            self.delivered += args[0].nbytes
        return func(*args, **(kwargs or {}))


def _fsdp(model: Llama, cast: bool, world: World) -> tuple[torch.optim.Optimizer, mx.Report | None]:
    mesh, policy = init_device_mesh("cuda", (world.size,)), MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    report = mx.enable_fsdp(model).report() if cast else None
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), report


def _zero(model: Llama, cast: bool, world: World) -> tuple[torch.optim.Optimizer, mx.Report | None]:
    dtypes: dict[str, Any] = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, mx.SQUARE if cast else None, **dtypes, lr=1e-4, fused=True)
    return optimizer, optimizer.report() if cast else None


def _check_weights(model: Llama, masters: dict[str, Tensor], step: Callable[[], None]) -> None:
    """One step, prefetch and all, in which every linear layer of the blocks must see the uncut cast."""
    seen: dict[str, Tensor] = {}
    handles = [
        module.register_forward_pre_hook(lambda m, _, name=name: seen.update({name: m.weight.detach().clone()}))  # type: ignore[misc]
        for name, module in model.layers.named_modules(prefix="layers")
        if isinstance(module, nn.Linear)
    ]
    step()
    for handle in handles:
        handle.remove()
    for name, weight in seen.items():
        check_bytes(name, weight, mx.quantize(masters[f"{name}.weight"], mx.SQUARE).dequantize(torch.bfloat16))


def _measure(set_up: Callable[..., Any], cast: bool, world: World) -> Row:
    alone = world.size == 1
    config = LlamaConfig(32000, 2048, 22, 32, 4, 5632) if alone else LlamaConfig(256, 2048, 4, 32, 4, 5632)
    torch.manual_seed(0)
    with world.device:
        model, tokens = Llama(config), torch.randint(config.vocab, (4, 2049) if alone else (1, 257))
    masters = {name: param.detach().clone() for name, param in model.named_parameters()}
    optimizer, report = set_up(model, cast, world)

    def step() -> None:
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    _check_weights(model, masters, step) if cast else step()
    del masters
    with GatherCount() as count:
        step()
    torch.cuda.reset_peak_memory_stats()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(STEPS + 1)]
    for mark in marks:
        step()
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return {
        "step_ms": round(statistics.median(times), 1),
        "spread_ms": [round(min(times), 1), round(max(times), 1)],
        "gathered_bytes": count.delivered,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "cast_weights_bf16_bytes": report and report.bf16_bytes,
    }


def main(args: argparse.Namespace, world: World) -> None:
    if world.device.type != "cuda":
        raise Refusal("this benchmark needs a CUDA device")
    results: dict[str, Any] = {
        "version": 1,
        "environment": environment(),
        "ranks": world.size,
        "share_a_gpu": world.neighbours,
    }
    for name, set_up in (("fsdp", _fsdp), ("zero", _zero)):
        pair = []
        for cast in (False, True):
            pair.append(_measure(set_up, cast, world))
            gc.collect()
            torch.cuda.empty_cache()
        bf16, mxfp8 = pair
        # The weights that are not cast travel alike in both runs.
        saved = bf16["gathered_bytes"] - mxfp8["gathered_bytes"]
        ratios = {
            "speed_up": bf16["step_ms"] / mxfp8["step_ms"],
            "peak_memory": mxfp8["peak_bytes"] / bf16["peak_bytes"],
            "cast_weights_bytes": 1 - saved / mxfp8["cast_weights_bf16_bytes"] if saved else None,
        }
        results[name] = {"bf16": bf16, "mxfp8": mxfp8, "ratios": {k: v and round(v, 4) for k, v in ratios.items()}}
        world.say(f"{name} on {world}: {results[name]}")
    if not world.rank:
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / f"training-{world.size}.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    parser = Parser("benchmarks.training", __doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
