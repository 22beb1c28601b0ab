"""One rank's cast of whole models, from FP32 masters to both planes, without the collective."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import mxshard as mx
from benchmarks import layouts
from benchmarks.layouts import LoneRank, Shapes, each_weight_cut, one_buffer_cut, shards_of
from benchmarks.matrix import LIKE_TE, written
from benchmarks.peers import Peers, check_against_te, check_fragments
from benchmarks.timing import Row, measure_replayed, row
from mxshard.formats.ranges import Ints

WORLDS = [2**power for power in range(11)]


def _rank(
    name: str, shapes: Shapes, bounds: Ints, exchanges: list[str], bandwidth: float, peers: Peers
) -> Iterator[Row]:
    world = len(bounds) - 1
    rank = min(1, world - 1)  # a rank with a cut at each end, where there is one
    shards = shards_of(shapes, bounds, rank, lambda n: torch.empty(n, device="cuda").normal_(std=0.02))
    held = {i: (s.master, *s.shape, s.offset) for i, s in enumerate(shards) if s.master is not None and len(s.master)}
    moved = int((bounds[rank + 1] - bounds[rank]).sum()) * (4 + written(LIKE_TE))
    # Transformer Engine takes neither stacks nor ragged sides, and keeps a BF16 copy of the masters.
    fits_te = all(len(shape) == 2 and shape[0] % 32 == shape[1] % 32 == 0 for shape in shapes)
    te = peers.te if fits_te and 2 * moved < torch.cuda.mem_get_info()[1] / 2 else None
    te_us = te and measure_replayed(functools.partial(te.cast_master_shards, list(held.values())))
    for exchange in exchanges:
        caster = mx.ShardCaster(shards, LIKE_TE, LoneRank(bounds, rank), exchange)
        fragments = caster.cast()
        for index in {*list(held)[:2], max(held)}:
            check_fragments(shards[index], fragments[index], LIKE_TE)
        for index, shard in held.items() if te else ():
            check_against_te(peers.te.cast_master_shards([shard])[0], fragments[index])  # type: ignore[union-attr]
        label = name if len(exchanges) == 1 else f"{name}, {exchange}"
        result = row(label, caster.cast, moved, bandwidth, te=te_us)
        yield result | {"world": world, "exchange": exchange, "exchange_bytes": caster.exchange_bytes}
        del caster, fragments


def run(bandwidth: float, peers: Peers) -> Iterator[Row]:
    for name, shapes, cut, world in [
        ("Llama-3-8B, one buffer cut 8 ways", layouts.LLAMA_8B, one_buffer_cut, 8),
        ("Llama-3-8B, every weight cut 7 ways", layouts.LLAMA_8B, each_weight_cut, 7),
        ("SmolLM2-135M, uncut", layouts.SMOLLM2, each_weight_cut, 1),
        ("SmolLM2-135M, every weight cut 4 ways", layouts.SMOLLM2, each_weight_cut, 4),
        ("GPT-2, uncut", layouts.GPT2, each_weight_cut, 1),
        ("GPT-2, one buffer cut 5 ways", layouts.GPT2, one_buffer_cut, 5),
        ("Ragged 4099×4099 weights, uncut", layouts.RAGGED, each_weight_cut, 1),
        ("Expert stacks, every weight cut 6 ways", layouts.EXPERTS, each_weight_cut, 6),
    ]:
        yield from _rank(name, shapes, cut(shapes, world), ["seams"], bandwidth, peers)


def scaling(bandwidth: float, peers: Peers) -> Iterator[Row]:
    for world in WORLDS:
        torch.cuda.empty_cache()
        name, bounds = f"Llama-3-8B, every weight cut {world} ways", each_weight_cut(layouts.LLAMA_8B, world)
        yield from _rank(name, layouts.LLAMA_8B, bounds, ["seams", "grids"], bandwidth, peers)
