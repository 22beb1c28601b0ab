"""Held-out loss with FP8 products, for each format that gradients could take, against BF16 from the same seeds.

    python -m benchmarks.fp8_loss

A byte-level Llama of 26M parameters trains for 1,500 steps of 32 × 512 tokens on the source of Python's standard
library. Its layers would be too small to gain time, so they get their planes here and not from `enable_fsdp`.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn

import mxshard as mx
from benchmarks.steps import save
from launch.llama import Llama, LlamaConfig
from mxshard.training.products import E4M3, E5M2, PerTensorProducts
from mxshard.training.selection import weights_of
from mxshard.zero.plane_parameters import back_by_planes, fill

CONFIG = LlamaConfig(256, 512, 8, 8, 8, 1408)
STEPS, WARM_UP, BATCH, LENGTH, RATE = 1500, 100, 32, 512, 1e-3
GRADIENTS = {"BF16": None, "E5M2 gradients": E5M2, "E4M3 gradients": E4M3}


def _texts() -> tuple[Tensor, Tensor]:
    """To train on, and every twentieth file held out."""
    files = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts
    )
    texts = (
        [path.read_bytes() for index, path in enumerate(files) if (index % 20 == 0) == held] for held in (False, True)
    )
    training, held_out = (torch.frombuffer(bytearray(b"".join(text)), dtype=torch.uint8).cuda() for text in texts)
    return training, held_out


def _windows(text: Tensor, starts: Tensor) -> Tensor:
    return text[starts[:, None] + torch.arange(LENGTH + 1, device="cuda")].long()


class Run:
    """One model, whose step is a CUDA graph on a stream of its own, so that runs fill the GPU together."""

    def __init__(self, seed: int, gradient: torch.dtype | None, text: Tensor) -> None:
        torch.manual_seed(seed)
        with torch.device("cuda"):
            self._masters, self._step = Llama(CONFIG), torch.zeros(1, dtype=torch.int64)
            self._starts, self._rate = torch.randint(len(text) - LENGTH, (STEPS, BATCH)), torch.tensor(0.0)
        self._model, self._text = copy.deepcopy(self._masters).bfloat16(), text
        self._cast = [
            each for each in weights_of(self._model) if gradient and each.param.dim() == 2 and "layers" in each.name
        ]
        back_by_planes(self._cast)
        self._optimizer = torch.optim.AdamW(
            self._masters.parameters(), self._rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=True
        )
        PerTensorProducts.GRADIENT = gradient or PerTensorProducts.GRADIENT
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._train()
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._train()

    def step(self) -> None:
        with torch.cuda.stream(self._stream):
            self._graph.replay()

    @torch.no_grad()
    def held_out_loss(self, text: Tensor) -> float:
        self._publish()
        starts = torch.arange(0, len(text) - LENGTH, LENGTH, device="cuda")
        return statistics.mean(self._loss(_windows(text, batch)).item() for batch in starts.split(BATCH)[:-1])

    @torch.no_grad()
    def _publish(self) -> None:
        cast = {weight.name for weight in self._cast}
        for (name, param), master in zip(self._model.named_parameters(), self._masters.parameters(), strict=True):
            if name in cast:
                fill(param, mx.quantize(master, mx.SQUARE).planes["square"])  # type: ignore[arg-type]
            else:
                param.copy_(master)

    def _loss(self, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self._model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())

    def _train(self) -> None:
        self._publish()
        self._loss(_windows(self._text, self._starts.index_select(0, self._step)[0])).backward()
        for param, master in zip(self._model.parameters(), self._masters.parameters(), strict=True):
            assert param.grad is not None
            master.grad, param.grad = param.grad.float(), None
        nn.utils.clip_grad_norm_(self._masters.parameters(), 1.0)
        self._step += 1
        self._rate.copy_(RATE * torch.minimum(self._step / WARM_UP, (STEPS - self._step) / (STEPS - WARM_UP))[0])
        self._optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fp8_loss", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    (training, held_out), losses = _texts(), {name: list[float]() for name in GRADIENTS}
    for seed in range(args.seeds):
        runs = {name: Run(seed, gradient, training) for name, gradient in GRADIENTS.items()}
        for run in list(runs.values()) * (STEPS - 1):
            run.step()
        torch.cuda.synchronize()
        for name, run in runs.items():
            losses[name].append(round(run.held_out_loss(held_out), 5))
        print(losses, flush=True)
        sizes = {"training_bytes": len(training), "held_out_bytes": len(held_out)}
        save(args.output / "fp8-loss.json", {**sizes, "held_out_loss_by_seed": losses})


if __name__ == "__main__":
    main()
