"""Real models' shapes, the two ways of cutting them, and one rank of such a layout run alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import mxshard as mx
from mxshard.formats.ranges import Ints, offsets_of
from mxshard.runtime.comm import Comm
from mxshard.sharded.shards import LocalShards

Shapes = list[tuple[int, ...]]


def _llama(layers: int, dim: int, kv: int, hidden: int) -> Shapes:
    layer: Shapes = [(dim, dim), (kv, dim), (kv, dim), (dim, dim), (hidden, dim), (hidden, dim), (dim, hidden)]
    return layer * layers


LLAMA_8B = _llama(32, 4096, 1024, 14336)
LLAMA_405B = _llama(126, 16384, 1024, 53248)
SMOLLM2 = _llama(30, 576, 192, 1536)
GPT2: Shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
RAGGED: Shapes = [(4099, 4099)] * 6
EXPERTS: Shapes = [(128, 1536, 2048), (128, 2048, 768)] * 4  # four layers of Qwen3-30B-A3B


def each_weight_cut(shapes: Shapes, world: int) -> Ints:
    """[world + 1, weights]: where each rank's piece of each weight starts."""
    return np.array([math.prod(shape) for shape in shapes]) * np.arange(world + 1)[:, None] // world


def one_buffer_cut(shapes: Shapes, world: int) -> Ints:
    sizes = np.array([math.prod(shape) for shape in shapes])
    return np.clip(sizes.sum() * np.arange(world + 1)[:, None] // world - offsets_of(sizes), 0, sizes)


class LoneRank(Comm):
    """One rank of a world whose other ranks are only described. Its all-reduce moves nothing."""

    def __init__(self, bounds: Ints, rank: int) -> None:
        self.rank, self.size, self._bounds = rank, len(bounds) - 1, bounds

    def devices(self) -> list[str]:
        return ["cpu", "cuda"]

    def share(self, value: Any, device: torch.device | None = None) -> list[Any]:
        if not isinstance(value, LocalShards):
            return [value] * self.size
        dtypes = np.full_like(self._bounds[1:], value.pieces[:, 2].max())
        return [value._replace(pieces=theirs) for theirs in np.stack([self._bounds[:-1], self._bounds[1:], dtypes], 2)]

    def max(self, values: torch.Tensor) -> None:
        return None


def shards_of(shapes: Shapes, bounds: Ints, rank: int, make: Callable[[int], torch.Tensor]) -> list[mx.Shard]:
    """`make(n)` gives a master of n elements."""
    starts, stops = bounds[rank].tolist(), bounds[rank + 1].tolist()
    return [
        mx.Shard(make(stop - start), shape, start) for shape, start, stop in zip(shapes, starts, stops, strict=True)
    ]
