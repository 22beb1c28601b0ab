"""A weight cut along one dimension into equal chunks, one for each rank, as FSDP2 cuts it. Integers only.

Cut along dimension d, the weight is a row of *parts*, one for each index of the dimensions before d. A rank holds the
same flat range of every part. Only a cut along the last dimension is different: each rank's columns then form a
weight of their own, which shares no block with the others.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mxshard.formats.blocks import Block, Stack
from mxshard.formats.ranges import Ints, ceil_div


class Chunks(NamedTuple):
    shape: tuple[int, ...]
    dim: int
    ranks: int

    @classmethod
    def of(cls, shape: tuple[int, ...], dim: int, ranks: int) -> Chunks:
        return cls(shape, dim if ranks > 1 else 0, ranks)

    @property
    def by_columns(self) -> bool:
        return self.dim == len(self.shape) - 1

    @property
    def length(self) -> int:
        """Of a full chunk, along `dim`. The last ranks' chunks may be shorter, or empty."""
        return ceil_div(self.shape[self.dim], self.ranks)

    def length_on(self, rank: int) -> int:
        return min(max(self.shape[self.dim] - rank * self.length, 0), self.length)

    @property
    def parts(self) -> int:
        return 1 if self.by_columns else math.prod(self.shape[: self.dim])

    @property
    def elements(self) -> int:
        """In a full chunk of one part."""
        return math.prod(self.shape) // self.shape[self.dim] * self.length // self.parts

    def part_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of what `rank` holds a flat range of."""
        if self.by_columns:
            return (*self.shape[:-1], self.length_on(rank) or self.length)
        return self.shape[self.dim :]

    def bounds(self, rank: int) -> Ints:
        """[ranks + 1] where each rank's range starts in a part of the shape `part_shape(rank)`."""
        edges = np.arange(self.ranks + 1)
        size = math.prod(self.part_shape(rank))
        if self.by_columns:
            owner = rank if self.length_on(rank) else 0
            return np.where(edges > owner, size, 0)
        return np.minimum(edges * self.elements, size)

    def scale_count(self, block: Block) -> int:
        """The most scales that a rank has in one part: the whole grid rows that it touches."""
        stack, bounds = Stack.of(self.part_shape(0)), self.bounds(0)
        return int(stack.scale_count(bounds[:-1], bounds[1:], block).max())
