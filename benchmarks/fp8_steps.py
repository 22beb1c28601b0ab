"""Whole FSDP2 steps with compute="fp8", against BF16 and torchao's float8, on one rank with 4 × 4096 tokens.

python -m benchmarks.fp8_steps
"""

from __future__ import annotations

import argparse
import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxshard as mx
from benchmarks.steps import ROUNDS, StepTimes, save
from benchmarks.timing import Row
from launch.llama import Llama, LlamaConfig
from mxshard.cli.world import Parser, Refusal, World, run

MODELS = {
    "1B": LlamaConfig(256, 2048, 16, 32, 8, 8192),
    "8B": LlamaConfig(256, 4096, 4, 32, 8, 14336),
    "70B": LlamaConfig(256, 8192, 2, 64, 8, 28672),
}


class Trainer:
    """One model. mxshard and torchao are switched on for a round at a time, so all set-ups share its memory."""

    def __init__(self, config: LlamaConfig) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model, self._tokens = Llama(config), torch.randint(config.vocab, (4, 4097))
        mesh, policy = init_device_mesh("cuda", (1,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self) -> None:
        logits = self.model(self._tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), self._tokens[:, 1:].flatten())
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.loss = loss.detach()

    @contextlib.contextmanager
    def set_up(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if name.startswith("mxshard"):
                undo.callback(mx.enable_fsdp(self.model, compute="fp8").remove)
            elif name.startswith("torchao"):
                undo.enter_context(self._with_torchao())
            for block in self.model.layers if name.endswith("compiled") else ():
                block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
                undo.callback(delattr, block, "forward")
            yield

    @contextlib.contextmanager
    def _with_torchao(self) -> Iterator[None]:
        """`convert_to_float8_training` with its default recipe, tensorwise, for layers that are already sharded."""
        from torchao.float8.float8_linear import Float8Linear

        converted = Float8Linear.from_float(nn.Linear(16, 16))
        layers = [module for module in self.model.layers.modules() if isinstance(module, nn.Linear)]
        for layer in layers:
            vars(layer).update({key: value for key, value in vars(converted).items() if key not in vars(layer)})
            layer.__class__ = Float8Linear
        yield
        for layer in layers:
            layer.__class__ = nn.Linear


def _compare(config: LlamaConfig, names: list[str]) -> Row:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    trainer, times = Trainer(config), {name: StepTimes() for name in names}
    for name in names * ROUNDS:
        with trainer.set_up(name):
            trainer.step()
            if not times[name].peak:
                times[name].measure_memory(trainer.step)
            times[name].time_round(trainer.step)
        if not trainer.loss.isfinite():
            raise Refusal(f"{name} gave a loss of {trainer.loss}")
    return {name: each.summary() for name, each in times.items()}


def main(args: argparse.Namespace, world: World) -> None:
    if world.device.type != "cuda" or world.size > 1:
        raise Refusal("this benchmark needs one rank, on a CUDA device")
    names = ["BF16 eager", "mxshard eager"] + ["torchao compiled", "mxshard compiled"] * (not args.eager)
    results = {}
    for model in args.models:
        results[model] = _compare(MODELS[model], names)
        world.say("\n".join(f"{model:4}{name:18}{row}" for name, row in results[model].items()))
        save(args.output / "fp8-steps.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.fp8_steps", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--eager", action="store_true", help="leave out the compiled set-ups, and so torchao")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
