"""What the bytes of a plane mean: its element, its block and its scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.formats.blocks import Block, scale_shape
from mxshard.formats.ranges import Ints

BLOCKS = {"rowwise": (1, 32), "colwise": (32, 1), "square": (32, 32)}
ELEMENTS = (torch.float8_e4m3fn, torch.float8_e5m2)


class Format(NamedTuple):
    """Elements and scales are stored as bytes: `codes` in the tensor's own order, and one scale for each block."""

    kind: str  # a key of BLOCKS
    element: torch.dtype = torch.float8_e4m3fn
    scale: torch.dtype = torch.float8_e8m0fnu

    @property
    def block(self) -> Block:
        return BLOCKS[self.kind]

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the compact scales of a tensor."""
        return scale_shape(shape, BLOCKS[self.kind])

    def code_bytes(self, elements: Ints) -> Ints:
        return elements * self.element.itemsize

    def nbytes(self, shape: Sequence[int]) -> int:
        """Of a tensor's codes and scales together."""
        return self.code_bytes(math.prod(shape)) + math.prod(self.scale_shape(shape)) * self.scale.itemsize


# Looking a format up takes less host time than making one.
FORMATS = {(kind, element): Format(kind, element) for kind in BLOCKS for element in ELEMENTS}
ROW_FORMAT, SQUARE_FORMAT = Format("rowwise"), Format("square")
ROW_BLOCK = ROW_FORMAT.block[1]  # elements in a rowwise block
NAN_BYTE = 0xFF  # NaN as a scale, where it is the largest byte, and as a code


class PlanePart(NamedTuple):
    """Where a kernel, or its torch twin, finds one plane of a shard."""

    format: Format
    data: Tensor  # the shard's codes, as flat bytes
    grid: Tensor  # 2D; at least the grid rows that the shard touches
    first: int = 0  # the grid row that `grid` starts at
