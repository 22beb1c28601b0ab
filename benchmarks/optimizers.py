"""A step of `mxshard.AdamW` on one rank's eighth of Qwen3-8B, beside torch's fused AdamW and FlashOptim's."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxshard as mx
from benchmarks.peers import Peers
from benchmarks.timing import Row, measure, row

RANKS = 8
_ATTENTION = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (128,), (128,), (4096,)]
_MLP = [(12288, 4096), (12288, 4096), (4096, 12288), (4096,)]
SHAPES = [(151936, 4096), *36 * (_ATTENTION + _MLP), (4096,), (151936, 4096)]
# The parameters' dtype, the state, whether they are DTensors, and the bytes that a step moves for an element.
CASES = (
    (torch.bfloat16, "8bit", False, 12),
    (torch.float32, "8bit", True, 16),
    (torch.float32, "fp32", False, 28),
)


def _parameters(dtype: torch.dtype, mesh: dist.DeviceMesh, are_dtensors: bool) -> list[Tensor]:
    def shard_of(shape: tuple[int, ...]) -> Tensor:
        local = torch.randn(shape[0] // RANKS, *shape[1:], dtype=dtype, device=mesh.device_type)
        return DTensor.from_local(local, mesh, [Shard(0)]) if are_dtensors else local

    params = [shard_of(shape).requires_grad_() for shape in SHAPES]
    for param, shape in zip(params, SHAPES, strict=True):
        param.grad = shard_of(shape)
    return params


def _flash_optim(params: list[Tensor]) -> float | None:
    try:
        return measure(importlib.import_module("flashoptim").FlashAdamW(params).step)["call"]
    except Exception as error:
        print(f"FlashOptim is not timed: {error!r}")
        return None


def run(bandwidth: float, _: Peers, device: str = "cuda") -> Iterator[Row]:
    """The peers' times are those of the call. On BF16 parameters, torch's keeps BF16 moments and no extra bits."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh = dist.init_device_mesh(device, (RANKS,))
    elements = sum(torch.Size(shape).numel() for shape in SHAPES) // RANKS
    for dtype, state, are_dtensors, moved in CASES:
        params = _parameters(dtype, mesh, are_dtensors)
        peers: dict[str, float | None] = {"torch": measure(torch.optim.AdamW(params, fused=True).step)["call"]}
        peers["FlashOptim"] = _flash_optim(params) if dtype == torch.bfloat16 else None
        name = f"AdamW, {state} state, {str(dtype).removeprefix('torch.')}{' DTensors' * are_dtensors}"
        yield row(name, mx.AdamW(params, state=state).step, moved * elements, bandwidth, **peers)
    dist.destroy_process_group()
