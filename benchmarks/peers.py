"""The optional peers, and the byte checks that come before any timing."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mxshard as mx
from mxshard.formats.blocks import Stack
from mxshard.formats.format import PlanePart
from mxshard.tensors import reference


@dataclass(frozen=True)
class Peers:
    """`te` is a module with Transformer Engine's kernels.

    It has `partial_amax` and `partial_cast`, in mxshard's argument order. Its `cast_master_shards([(master, rows, cols,
    start), ...])` returns rowwise data, colwise data and the two padded scale grids for each shard. It rounds FP32
    masters through BF16.
    """

    te: Any | None
    to_mx: Callable[[Tensor], tuple[Tensor, Tensor]] | None  # torchao: (scales, data), rowwise

    @classmethod
    def load(cls, te_path: Path | None) -> Peers:
        te = None
        if te_path is not None:
            spec = importlib.util.spec_from_file_location("te_peer", te_path)
            assert spec is not None and spec.loader is not None
            spec.loader.exec_module(te := importlib.util.module_from_spec(spec))
        if importlib.util.find_spec("torchao") is None:
            print("torchao is not installed, so it is not timed")
            return cls(te, None)
        from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

        return cls(te, lambda x: to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL))


def check_bytes(what: str, ours: Tensor, theirs: Tensor) -> None:
    ours, theirs = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in (ours, theirs))
    if not torch.equal(ours, theirs.to(ours.device)):
        raise SystemExit(f"{what}: the bytes differ")


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.uint8)


def check_fragments(shard: mx.Shard, result: mx.MXShard, recipe: mx.Recipe) -> None:
    """Against the torch path, for a rank that exchanges with no other."""
    assert shard.master is not None and shard.offset is not None
    fragments = [getattr(result, plane) for plane in recipe.planes]
    master, global_scale = shard.master.detach().view(-1), None
    if recipe.format.has_global_scale:  # of a matrix
        global_scale = reference.global_scales(reference.round_through(master.abs().max(), recipe).view(1))
        check_bytes("the global scale against the torch path", fragments[0].global_scale, global_scale)
    targets = [
        PlanePart(format, _zeros(fragment.data), _zeros(fragment.scales), fragment.first_row, global_scale)
        for format, fragment in zip(recipe.formats, fragments, strict=True)
    ]
    reference.cast(master, Stack.of(shard.shape), shard.offset, targets, recipe, measure=True, write=True)
    for fragment, target in zip(fragments, targets, strict=True):
        check_bytes(f"{target.format.kind} data against the torch path", fragment.data, target.data)
        check_bytes(f"{target.format.kind} scales against the torch path", fragment.scales, target.grid)


def check_whole(x: Tensor, result: mx.MXTensor, recipe: mx.Recipe) -> None:
    fragments = {
        name: mx.Fragment(plane.data.view(-1), plane.scales, 0, plane.global_scale)
        for name, plane in result.planes.items()
    }
    check_fragments(mx.Shard(x, x.shape), mx.MXShard(**fragments), recipe)


def check_against_te(theirs: tuple[Tensor, ...], ours: mx.MXShard) -> None:
    for fragment, data, grid in zip((ours.rowwise, ours.colwise), theirs[:2], theirs[2:], strict=True):
        assert fragment is not None
        height, width = fragment.scales.shape
        check_bytes("data against Transformer Engine", fragment.data, data)
        check_bytes("scales against Transformer Engine", fragment.scales, grid[fragment.first_row :][:height, :width])
