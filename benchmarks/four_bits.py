"""NVFP4 and MXFP4 of one 16384×6144 matrix: the cast, decoding, and the unpacking of a gather."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import mxshard as mx
from benchmarks.layouts import LoneRank
from benchmarks.matrix import COLS, ROWS, SIZE
from benchmarks.peers import Peers, check_bytes, check_fragments, check_whole
from benchmarks.timing import Row, measure, row
from mxshard.formats.chunks import Chunks
from mxshard.sharded.packet import pack_evenly
from mxshard.sharded.unpack import Unpacker, global_scales_of

RECIPES = {"NVFP4": mx.NVFP4, "NVFP4, 16×16": mx.NVFP4_SQUARE, "MXFP4": mx.MXFP4}


def _torchao(x: Tensor, ours: mx.Plane) -> float:
    """Its NVFP4 orders the operations otherwise, so a few codes differ."""
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    @torch.compile(dynamic=False)
    def cast(x: Tensor) -> tuple[Tensor, Tensor]:
        if ours.global_scale is None:
            return to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
        return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))

    if (share := (cast(x)[1].view(torch.uint8) != ours.bytes()[0]).float().mean()) > 0.01:
        raise SystemExit(f"{share:.1%} of the bytes differ from torchao's")
    return measure(lambda: cast(x))["gpu"]


def _casts(name: str, x: Tensor, recipe: mx.Recipe, bandwidth: float, peers: Peers) -> Iterator[Row]:
    """NVFP4's floor counts two reads of the input."""
    name += ", BF16" if x.dtype == torch.bfloat16 else ", FP32"
    moved = x.nbytes * (1 + recipe.format.has_global_scale) + recipe.format.nbytes(x.shape)
    check_whole(x, whole := mx.quantize(x, recipe), recipe)
    theirs = _torchao(x, whole.rowwise) if peers.to_mx and whole.rowwise else None
    yield row(f"quantize: {name}", functools.partial(mx.quantize, x, recipe), moved, bandwidth, torchao=theirs)
    for start in (0, 1):
        shard = mx.Shard(x.view(-1)[start:].clone(), x.shape, start)
        caster = mx.ShardCaster([shard], recipe, LoneRank(np.array([[0], [start], [SIZE]]), 1))
        check_fragments(shard, caster.cast()[0], recipe)
        yield row(f"caster{', odd start' * start}: {name}", caster.cast, moved, bandwidth)


def _decodes(name: str, x: Tensor, recipe: mx.Recipe, bandwidth: float) -> Iterator[Row]:
    (plane,), moved = mx.quantize(x, recipe).planes.values(), 2 * SIZE + recipe.format.nbytes(x.shape)
    expected = plane.dequantize(torch.bfloat16)
    top = mx.quantize(x[:64].cpu(), recipe, amax=None if plane.global_scale is None else x.abs().max().cpu())
    check_bytes("decoding against the torch path", expected[:64], top.dequantize(torch.bfloat16))
    yield row(f"dequantize: {name}", functools.partial(plane.dequantize, torch.bfloat16), moved, bandwidth)

    packing, (data, scales) = pack_evenly([Chunks((ROWS, COLS), 0, 8)], recipe.formats), plane.bytes()
    (place,), packets = packing.places, data.new_zeros(8, packing.size)
    packets[:, place.data :] = data.view(8, -1)
    packets[:, place.scales :][:, : place.scales_in_part] = scales.view(8, -1)
    if (global_scale := global_scales_of(place, packets[0], recipe.format)) is not None:
        global_scale.copy_(plane.tensors()[2])
    out = torch.empty_like(expected).view(-1)
    call = functools.partial(Unpacker(packing.places, out.dtype, out.device), packets, recipe, out)
    call()
    check_bytes("unpacking", out, expected)
    yield row(f"unpack from 8 ranks: {name}", call, moved, bandwidth)


def run(bandwidth: float, peers: Peers) -> Iterator[Row]:
    master = torch.randn(ROWS, COLS, device="cuda") * 0.02
    for name, recipe in RECIPES.items():
        for x in (master.bfloat16(), master):
            yield from _casts(name, x, recipe, bandwidth, peers)
        yield from _decodes(name, master, recipe, bandwidth)
