"""Whole training steps in BF16 and MXFP8: time, bytes at the collective, and peak memory.

    torchrun --nproc-per-node 2 -m benchmarks.training

One rank trains two models of about 1B parameters on 8,192 tokens a step. Several ranks train a few layers on 256
tokens each, so that the link bounds the step.
"""

from __future__ import annotations

import argparse
import gc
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
from benchmarks.steps import ROUNDS, StepTimes, save
from benchmarks.timing import Row
from launch.llama import Llama, LlamaConfig
from mxshard.cli.world import Parser, Refusal, World, run

LLAMA_3_2_1B = LlamaConfig(128256, 2048, 16, 32, 8, 8192)
TINYLLAMA = LlamaConfig(32000, 2048, 22, 32, 4, 5632)
FOUR_LAYERS = LlamaConfig(256, 2048, 4, 32, 4, 5632)
TWO_8B_LAYERS = LlamaConfig(256, 4096, 2, 32, 8, 14336)


class GatherCount(TorchDispatchMode):
    delivered = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and "gather" in func.__name__:
            self.delivered += args[0].nbytes
        return func(*args, **(kwargs or {}))


def _fsdp(model: Llama, compute: str | None, world: World) -> tuple[torch.optim.Optimizer, mx.Report | None]:
    mesh, policy = init_device_mesh("cuda", (world.size,)), MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    report = mx.enable_fsdp(model, compute=compute).report() if compute else None
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), report


def _zero(model: Llama, compute: str | None, world: World) -> tuple[torch.optim.Optimizer, mx.Report | None]:
    dtypes: dict[str, Any] = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}
    optimizer = mx.ZeroOptimizer(
        model,
        torch.optim.AdamW,
        mx.SQUARE if compute else None,
        compute=compute or "decoded",
        **dtypes,
        lr=1e-4,
        fused=True,
    )
    return optimizer, optimizer.report() if compute else None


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


class Trainer:
    """One model in one precision."""

    def __init__(self, config: LlamaConfig, set_up: Callable[..., Any], compute: str | None, world: World) -> None:
        others = torch.cuda.memory_allocated()
        torch.manual_seed(0)
        with world.device:
            self._model = Llama(config)
            self._tokens = torch.randint(config.vocab, (4, 2049) if world.size == 1 else (1, 257))
        if config is LLAMA_3_2_1B:
            self._model.lm_head.weight = self._model.embed.weight
        masters = {name: param.detach().clone() for name, param in self._model.named_parameters()}
        self._optimizer, self.report = set_up(self._model, compute, world)
        _check_weights(self._model, masters, self.step) if compute else self.step()
        del masters
        with GatherCount() as count:
            self.step()
        self.gathered, self.times = count.delivered, StepTimes()
        self.times.measure_memory(self.step, others)

    def step(self) -> None:
        logits = self._model(self._tokens[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), self._tokens[:, 1:].flatten()).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def _compare(config: LlamaConfig, set_up: Callable[..., Any], world: World) -> Row:
    gc.collect()
    torch.cuda.empty_cache()
    computes = [None, "decoded"] + ["fp8"] * (world.size > 1)  # fp8_steps.py has one rank with FP8
    trainers = {compute or "bf16": Trainer(config, set_up, compute, world) for compute in computes}
    for trainer in list(trainers.values()) * ROUNDS:
        trainer.times.time_round(trainer.step)
    bf16, rows = trainers["bf16"], {}
    for name, trainer in trainers.items():
        ratios = {
            "speed_up": bf16.times.median / trainer.times.median,
            "peak_memory": trainer.times.peak / bf16.times.peak,
        }
        if world.size > 1 and trainer.report:  # the weights that are not cast travel alike in both
            ratios["cast_weights_bytes"] = 1 - (bf16.gathered - trainer.gathered) / trainer.report.bf16_bytes
        rows[name] = trainer.times.summary() | {key: round(ratio, 4) for key, ratio in ratios.items()}
    return rows


def main(args: argparse.Namespace, world: World) -> None:
    if world.device.type != "cuda":
        raise Refusal("this benchmark needs a CUDA device")
    cases = {
        "FSDP2, two Llama-3-8B layers": (TWO_8B_LAYERS, _fsdp),
        "FSDP2, four TinyLlama layers": (FOUR_LAYERS, _fsdp),
        "ZeRO, four TinyLlama layers": (FOUR_LAYERS, _zero),
    }
    if world.size == 1:
        cases = {"FSDP2, Llama-3.2-1B": (LLAMA_3_2_1B, _fsdp), "FSDP2, TinyLlama-1.1B": (TINYLLAMA, _fsdp)}
    results: Row = {"ranks": world.size, "ranks_on_a_gpu": world.neighbours}
    for name, case in cases.items():
        results[name] = _compare(*case, world)
        world.say(f"{name}, {world}: {results[name]}")
    if not world.rank:
        save(args.output / f"training-{world.size}.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.training", __doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
