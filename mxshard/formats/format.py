"""What the bytes of a plane mean: its element, its block and its scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxshard.formats.blocks import Block, scale_shape
from mxshard.formats.ranges import Ints

BLOCKS = {"rowwise": (1, 32), "colwise": (32, 1), "square": (32, 32)}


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
        return scale_shape(shape, self.block)

    def code_bytes(self, elements: Ints) -> Ints:
        return elements * self.element.itemsize

    def nbytes(self, shape: Sequence[int]) -> int:
        """Of a tensor's codes and scales together."""
        return self.code_bytes(math.prod(shape)) + math.prod(self.scale_shape(shape)) * self.scale.itemsize
