"""Whole training steps in BF16 and MXFP8: time, bytes at the collectives, and peak memory.

    torchrun --nproc-per-node 2 -m benchmarks.training

One rank trains two models of about 1B parameters on 8,192 tokens a step. Several ranks train a few layers on 256
tokens each, so that the link bounds the step. In one case only their norms are trained, and the rest is frozen.
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mxshard as mx
from benchmarks.peers import check_bytes
from benchmarks.steps import ROUNDS, StepTimes, save
from benchmarks.timing import Row
from launch.llama import Llama, LlamaConfig
from mxshard.cli.world import Parser, Refusal, World, positive, run
from mxshard.policy.fused_layers import fused_layer_of
from mxshard.policy.options import Policy
from mxshard.tensors.planes import shared_amax

LLAMA_3_2_1B = LlamaConfig(128256, 2048, 16, 32, 8, 8192)
TINYLLAMA = LlamaConfig(32000, 2048, 22, 32, 4, 5632)
FOUR_LAYERS = LlamaConfig(256, 2048, 4, 32, 4, 5632)
TWO_8B_LAYERS = LlamaConfig(256, 4096, 2, 32, 8, 14336)


class SetUp(NamedTuple):
    reduce_dtype: torch.dtype
    options: dict[str, Any] | None  # of mxshard; None leaves every weight uncast


BASELINE = "BF16, FP32 reduction"
SET_UPS = {
    BASELINE: SetUp(torch.float32, None),
    "weights": SetUp(torch.float32, {}),
    "BF16, BF16 reduction": SetUp(torch.bfloat16, None),
    "weights and gradients": SetUp(torch.float32, {"gradients": "mxfp8"}),
    "weights, gradients and FP8": SetUp(torch.float32, {"gradients": "mxfp8", "compute": "fp8"}),
}
FROZEN_SET_UPS = {
    BASELINE: SET_UPS[BASELINE],
    **{f"frozen {name}": SetUp(torch.float32, {"frozen": name}) for name in ("mxfp8", "nvfp4", "mxfp4")},
    "NVFP4 weights": SetUp(torch.float32, {"recipe": mx.NVFP4}),
}


class ReceivedBytes(TorchDispatchMode):
    """What one rank receives from the others in all of a step's collectives, uncast weights and seams included."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.total, self._from_others = 0.0, (ranks - 1) / ranks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            name = func.__name__.replace("all_", "all")
            size = sum(tensor.nbytes for tensor in tree_leaves(args[1] if "reduce_scatter" in name else args[0]))
            # mxshard's all-to-all holds no part for the rank itself.
            self.total += size if "alltoall" in name else size * self._from_others * (1 + ("allreduce" in name))
        return func(*args, **(kwargs or {}))


def _fsdp(model: Llama, set_up: SetUp, world: World) -> torch.optim.Optimizer:
    mesh, policy = init_device_mesh("cuda", (world.size,)), MixedPrecisionPolicy(torch.bfloat16, set_up.reduce_dtype)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if set_up.options is not None:
        mx.enable_fsdp(model, **set_up.options)
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def _fsdp_frozen(model: Llama, set_up: SetUp, world: World) -> torch.optim.Optimizer:
    for param in model.layers.parameters():
        param.requires_grad_(param.dim() == 1)
    return _fsdp(model, set_up, world)


def _zero(model: Llama, set_up: SetUp, world: World) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"recipe": None} if set_up.options is None else set_up.options
    dtypes: dict[str, Any] = {"param_dtype": torch.bfloat16, "reduce_dtype": set_up.reduce_dtype}
    return mx.ZeroOptimizer(model, torch.optim.AdamW, **options, **dtypes, lr=1e-4, fused=True)


def _check_weights(model: Llama, masters: dict[str, Tensor], policy: Policy, step: Callable[[], None]) -> None:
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
    recipe = policy.frozen_recipe
    for name, weight in seen.items():
        layer = fused_layer_of(key := f"{name}.weight")
        fused = [
            master for other, master in masters.items() if other == key or (layer and fused_layer_of(other) == layer)
        ]
        expected = mx.quantize(masters[key], recipe, amax=shared_amax(fused, recipe))
        check_bytes(name, weight, expected.dequantize(torch.bfloat16))


class Trainer:
    """One model in one set-up."""

    def __init__(self, config: LlamaConfig, shard: Callable[..., Any], set_up: SetUp, world: World) -> None:
        others = torch.cuda.memory_allocated()
        torch.manual_seed(0)
        with world.device:
            self._model = Llama(config)
            self._tokens = torch.randint(config.vocab, (4, 2049) if world.size == 1 else (1, 257))
        if config is LLAMA_3_2_1B:
            self._model.lm_head.weight = self._model.embed.weight
        masters = {name: param.detach().clone() for name, param in self._model.named_parameters()}
        self._optimizer = shard(self._model, set_up, world)
        if set_up.options is None:
            self.step()
        else:
            _check_weights(self._model, masters, Policy(**set_up.options), self.step)
        del masters
        with ReceivedBytes(world.size) as count:
            self.step()
        self.received, self.times = count.total, StepTimes()
        self.times.measure_memory(self.step, others)

    def step(self) -> None:
        logits = self._model(self._tokens[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), self._tokens[:, 1:].flatten()).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def _compare(config: LlamaConfig, shard: Callable[..., Any], names: list[str], world: World) -> Row:
    gc.collect()
    torch.cuda.empty_cache()
    set_ups = FROZEN_SET_UPS if shard is _fsdp_frozen else {name: SET_UPS[name] for name in names}
    trainers = {name: Trainer(config, shard, set_up, world) for name, set_up in set_ups.items()}
    for trainer in list(trainers.values()) * ROUNDS:
        trainer.times.time_round(trainer.step)
    baseline, rows = trainers[BASELINE], {}
    for name, trainer in trainers.items():
        ratios = {
            "speed_up": baseline.times.median / trainer.times.median,
            "peak_memory": trainer.times.peak / baseline.times.peak,
        }
        if world.size > 1:
            ratios |= {"received_bytes": trainer.received, "bytes": trainer.received / baseline.received}
        rows[name] = trainer.times.summary() | {key: round(ratio, 4) for key, ratio in ratios.items()}
    return rows


def main(args: argparse.Namespace, world: World) -> None:
    if world.device.type != "cuda":
        raise Refusal("this benchmark needs a CUDA device")
    names, cases = (
        list(dict.fromkeys([BASELINE, *args.set_ups])),
        {
            "FSDP2, four frozen TinyLlama layers": (FOUR_LAYERS, _fsdp_frozen),
            "FSDP2, four TinyLlama layers": (FOUR_LAYERS, _fsdp),
            "ZeRO, four TinyLlama layers": (FOUR_LAYERS, _zero),
            "FSDP2, two Llama-3-8B layers": (TWO_8B_LAYERS, _fsdp),
        },
    )
    if world.size == 1:  # nothing is reduced, and fp8_steps.py has one rank with FP8
        names = [BASELINE, "weights"]
        cases = {"FSDP2, Llama-3.2-1B": (LLAMA_3_2_1B, _fsdp), "FSDP2, TinyLlama-1.1B": (TINYLLAMA, _fsdp)}
    results: Row = {"ranks": world.size, "ranks_on_a_gpu": world.neighbours}
    for name, case in list(cases.items())[: args.cases]:
        results[name] = _compare(*case, names, world)
        world.say("\n".join([f"{name}, {world}", *(f"  {key:28}{row}" for key, row in results[name].items())]))
        if not world.rank:
            save(args.output / f"training-{world.size}.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.training", __doc__)
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS), metavar="NAME")
    parser.add_argument("--cases", type=positive, metavar="N", help="run only the first N cases")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
