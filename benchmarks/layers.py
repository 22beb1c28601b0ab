"""One layer's three products with their casts, on a plane against BF16: where FP8 starts to gain."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mxshard as mx
from benchmarks.timing import Row, measure
from mxshard.training.plane_weight import PlaneWeight

TOKENS = 16384
SHAPES = [
    (512, 512),
    (1024, 1024),
    (2048, 2048),
    (4096, 4096),
    (8, 1536, 2048),
    (8, 2048, 2048),
    (8, 2048, 7168),
    (8, 4096, 4096),
    (8, 14336, 4096),
]


def _both_passes(layer: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, grad: Tensor) -> None:
    torch.autograd.backward(layer(x, weight), grad)
    x.grad = weight.grad = None


def _grouped(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, weight.mT, offs=ends)


def run(*_: Any) -> Iterator[Row]:
    for shape in SHAPES:
        master, x, grad = (
            torch.randn(size, device="cuda", dtype=torch.bfloat16)
            for size in (shape, (TOKENS, shape[-1]), (TOKENS, shape[-2]))
        )
        plane = mx.quantize(master, mx.SQUARE).planes["square"]
        data, scales = plane.data.view(torch.uint8), plane.scales.view(torch.uint8)
        weights = {"bf16": master, "fp8": PlaneWeight(data, scales, scales.max().int(), master.dtype)}
        layer: Callable[..., Tensor] = F.linear
        if len(shape) == 3:
            ends = torch.arange(1, shape[0] + 1, dtype=torch.int32, device="cuda") * (TOKENS // shape[0])
            layer = functools.partial(_grouped, ends=ends)
        times = {
            name: measure(functools.partial(_both_passes, layer, x.requires_grad_(), nn.Parameter(weight), grad))
            for name, weight in weights.items()
        }
        print(f"layer {shape}: {times}", flush=True)
        yield {"shape": shape, "us": times}
