"""The other quantizers, each against `torch.compile` of the same arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import mxshard as mx
from benchmarks.matrix import COLS, ROWS, SIZE
from benchmarks.peers import Peers, check_bytes
from benchmarks.timing import Row, measure, row

_E4M3, _BF16 = torch.float8_e4m3fn, torch.bfloat16


def _rows(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, 32))
    byte = ((blocks.abs().amax(2) * (1 / 448)).view(torch.int32) + 0x7FFFFF) >> 23
    data = (blocks * ((254 - byte) << 23).view(torch.float32)[..., None]).to(_E4M3)
    return data.flatten(1), rearrange(byte.to(torch.uint8), "(p h r) (g c) -> (p g r h c)", h=4, r=32, c=4)


def _rows_back(data: Tensor, scales: Tensor) -> Tensor:
    byte = rearrange(scales, "(p g r h c) -> (p h r) (g c) 1", g=COLS // 128, r=32, h=4, c=4)
    return (data.float().unflatten(1, (-1, 32)) * (byte.int() << 23).view(torch.float32)).flatten(1).to(_BF16)


def _per_tensor(x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    amax = x.float().abs().amax()
    scale = 448 / amax if scale is None else scale
    return (x.float() * scale).clamp(-448, 448).to(_E4M3), 1 / scale, amax


def _per_head(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1) / 127
    return (x.float() * (1 / scale)[..., None]).round().to(torch.int8), scale


def run(bandwidth: float, peers: Peers) -> Iterator[Row]:
    x = torch.randn(ROWS, COLS, device="cuda", dtype=_BF16)
    heads = torch.randn(4, ROWS // 4, 3, COLS // 128, 128, device="cuda", dtype=_BF16)[:, :, 1]  # K of a fused QKV
    data, scales = mx.quantize_rows(x)
    cases: list[tuple[str, Callable[..., Any], Callable[..., Any], tuple[Tensor, ...], float]] = [
        ("quantize_rows, swizzled", mx.quantize_rows, _rows, (x,), 3 + 1 / 32),
        (
            "dequantize_rows, swizzled",
            functools.partial(mx.dequantize_rows, dtype=_BF16),
            _rows_back,
            (data, scales.view(torch.uint8)),
            3 + 1 / 32,
        ),
        ("quantize_per_tensor, given scale", mx.quantize_per_tensor, _per_tensor, (x, x.new_tensor(64).float()), 3),
        ("quantize_per_tensor, computed scale", mx.quantize_per_tensor, _per_tensor, (x,), 5),
        (
            "dequantize_per_tensor",
            functools.partial(mx.dequantize_per_tensor, dtype=_BF16),
            lambda q, s: (q.float() * s).to(_BF16),
            mx.quantize_per_tensor(x)[:2],
            3,
        ),
        ("quantize_per_head, strided", mx.quantize_per_head, _per_head, (heads,), 3 + 4 / 128),
        (
            "dequantize_per_head",
            functools.partial(mx.dequantize_per_head, dtype=_BF16),
            lambda q, s: (q.float() * s[..., None]).to(_BF16),
            mx.quantize_per_head(heads),
            3 + 4 / 128,
        ),
    ]
    for name, ours, arithmetic, inputs, moved in cases:
        for kernel, twin in zip(
            tree_leaves(ours(*inputs)), tree_leaves(ours(*tree_map(Tensor.cpu, inputs))), strict=True
        ):
            check_bytes(f"{name} against the torch path", kernel, twin)
        theirs = torch.compile(arithmetic, dynamic=False)
        compiled = measure(functools.partial(theirs, *inputs))["gpu"]
        yield row(name, functools.partial(ours, *inputs), SIZE * moved, bandwidth, compiled=compiled)
