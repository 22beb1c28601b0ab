"""One 16384×6144 matrix: the cast, its steps, decoding, and AdamW."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import mxshard as mx
from benchmarks.layouts import LoneRank
from benchmarks.peers import Peers, check_against_te, check_bytes, check_fragments, check_whole
from benchmarks.timing import Row, measure, measure_replayed, row

ROWS, COLS = 16384, 6144
SIZE = ROWS * COLS
LIKE_TE = mx.Recipe(round_through=torch.bfloat16)


def written(recipe: mx.Recipe) -> float:
    """Output bytes for each element."""
    return sum(1 + (1 / 1024 if plane == "square" else 1 / 32) for plane in recipe.planes)


def _torchao(x: Tensor, planes: tuple[str, ...], ours: mx.MXTensor, peers: Peers) -> float | None:
    to_mx = peers.to_mx
    if to_mx is None or "square" in planes or x.dtype != torch.bfloat16:
        return None
    torch.compiler.reset()
    cast = torch.compile(lambda x: [to_mx(x if plane == "rowwise" else x.T.contiguous()) for plane in planes])
    for name, (scales, data) in zip(planes, cast(x), strict=True):
        for mine, theirs in ((ours.planes[name].data, data), (ours.planes[name].scales, scales)):
            check_bytes(f"{name} against torchao", mine if name == "rowwise" else mine.T, theirs)
    return measure(lambda: cast(x))["gpu"]


def _te(shard: mx.Shard, ours: mx.MXShard, peers: Peers) -> float | None:
    if peers.te is None or not (ours.rowwise and ours.colwise):
        return None
    cast = functools.partial(peers.te.cast_master_shards, [(shard.master, ROWS, COLS, shard.offset)])
    check_against_te(cast()[0], ours)
    return measure_replayed(cast)


def _casts(master: Tensor, bandwidth: float, peers: Peers) -> Iterator[Row]:
    low = master.bfloat16()
    cases = [("BF16, both planes", low, mx.Recipe()), ("FP32, both planes", master, LIKE_TE)]
    for name, x, recipe in cases + [
        (f"BF16, {plane}", low, mx.Recipe((plane,))) for plane in ("rowwise", "colwise", "square")
    ]:
        check_whole(x, whole := mx.quantize(x, recipe), recipe)
        caster = mx.ShardCaster([shard := mx.Shard(x.view(-1), x.shape)], recipe)
        check_fragments(shard, fragments := caster.cast()[0], recipe)
        others = {"te": _te(shard, fragments, peers), "torchao": _torchao(x, recipe.planes, whole, peers)}
        moved = SIZE * (x.itemsize + written(recipe))
        yield row(f"quantize: {name}", functools.partial(mx.quantize, x, recipe), moved, bandwidth, **others)
        yield row(f"caster: {name}", caster.cast, moved, bandwidth, **others)

    for name, x, recipe in cases:
        shard = mx.Shard(x.view(-1)[1:].clone(), x.shape, 1)
        caster = mx.ShardCaster([shard], recipe, LoneRank(np.array([[0], [1], [SIZE]]), 1))
        check_fragments(shard, fragments := caster.cast()[0], recipe)
        moved, te = SIZE * (x.itemsize + written(recipe)), _te(shard, fragments, peers)
        yield row(f"caster, odd start: {name}", caster.cast, moved, bandwidth, te=te)


def _steps(x: Tensor, bandwidth: float, peers: Peers) -> Iterator[Row]:
    whole, shard = mx.quantize(x), x.view(-1)
    grids, outs = (
        mx.amax_grids(ROWS, COLS, x.dtype, x.device),
        [torch.empty_like(shard, dtype=torch.uint8) for _ in range(2)],
    )
    mx.partial_amax(shard, *grids, ROWS, COLS, 0)
    scales = [mx.compute_scales(grid) for grid in grids]
    for name, arguments, moved in (("partial_amax", grids, 2.125), ("partial_cast", (*outs, *scales), 4.0625)):
        call = functools.partial(getattr(mx, name), shard, *arguments, ROWS, COLS, 0)
        call()
        for plane, grid, out in zip(whole.planes.values(), grids, outs, strict=True):
            check_bytes(name, *((mx.compute_scales(grid), plane.scales) if arguments is grids else (out, plane.data)))
        te = peers.te and measure_replayed(functools.partial(getattr(peers.te, name), *call.args))
        yield row(f"{name}: BF16", call, SIZE * moved, bandwidth, te=te)


def _decode(data: Tensor, scales: Tensor, height: int, width: int) -> Tensor:
    blocks = data.view(-1, height, COLS // width, width).float()
    return (blocks * (scales.int() << 23).view(torch.float32)[:, None, :, None]).bfloat16().view(data.shape)


def _decodes(x: Tensor, bandwidth: float) -> Iterator[Row]:
    for name, block in (("rowwise", (1, 32)), ("colwise", (32, 1)), ("square", (32, 32))):
        plane = mx.quantize(x, recipe := mx.Recipe((name,))).planes[name]
        ours = functools.partial(plane.dequantize, torch.bfloat16)
        theirs = functools.partial(
            torch.compile(_decode, dynamic=False), plane.data, plane.scales.view(torch.uint8), *block
        )
        check_bytes("dequantize against torch.compile", ours(), theirs())
        yield row(f"dequantize: {name}", ours, SIZE * (2 + written(recipe)), bandwidth, compiled=measure(theirs)["gpu"])


def _adamw(master: Tensor, bandwidth: float) -> Iterator[Row]:
    for name, recipe in (("square", mx.SQUARE), ("both planes", mx.Recipe())):
        ours, theirs = master.clone(), master.clone()
        ours.grad = theirs.grad = torch.randn_like(master)
        caster = mx.ShardCaster([mx.Shard(ours, ours.shape)], recipe)
        fused, plain = mx.FusedAdamW([ours], caster), torch.optim.AdamW([theirs], fused=True)
        fused.step()
        plain.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-8)
        check_whole(ours, caster.gather()[0], recipe)
        alone = measure(plain.step)["call"]
        yield row(
            f"AdamW with the cast: {name}", fused.step, SIZE * (28 + written(recipe)), bandwidth, adamw_alone=alone
        )


def run(bandwidth: float, peers: Peers) -> Iterator[Row]:
    master = torch.randn(ROWS, COLS, device="cuda") * 0.02
    yield from _casts(master, bandwidth, peers)
    yield from _steps(master.bfloat16(), bandwidth, peers)
    yield from _decodes(master, bandwidth)
    yield from _adamw(master, bandwidth)
