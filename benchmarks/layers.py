"""One layer's three products with their casts, on a plane against BF16: where FP8 starts to gain."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mxshard as mx
from benchmarks.timing import Row, measure
from mxshard.compute.fp8_weight import FP8Weight

TOKENS = 16384
SIDES = 512, 1024, 2048, 4096


def _both_passes(x: Tensor, weight: Tensor, grad: Tensor) -> None:
    F.linear(x, weight).backward(grad)
    x.grad = weight.grad = None


def run(*_: Any) -> Iterator[Row]:
    for side in SIDES:
        master, x, grad = (
            torch.randn(rows, side, device="cuda", dtype=torch.bfloat16) for rows in (side, TOKENS, TOKENS)
        )
        plane = mx.quantize(master, mx.SQUARE).planes["square"]
        weights = {"bf16": master, "fp8": FP8Weight.of(plane, master.dtype)}
        times = {
            name: measure(functools.partial(_both_passes, x.requires_grad_(), nn.Parameter(weight), grad))
            for name, weight in weights.items()
        }
        print(f"{side}×{side} layer: {times}", flush=True)
        yield {"side": side, "us": times}
