"""What the bytes of a plane mean: its element, its block and its scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.formats.blocks import Block
from mxshard.formats.ranges import Ints

BLOCKS = {"rowwise": (1, 32), "colwise": (32, 1), "square": (32, 32)}
ELEMENTS = (torch.float8_e4m3fn, torch.float8_e5m2)
E2M1, E4M3, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_NVFP4_BLOCKS = {"rowwise": (1, 16), "square": (16, 16)}


class Format(NamedTuple):
    """Elements and scales are stored as bytes: `codes` in the tensor's own order, and one scale for each block.

    Two codes of four bits share a byte, the even column's in its low half. Each row starts a new byte.
    E4M3 scales, which are NVFP4's, are divided by one float32 for each matrix: its global scale. A negative global
    scale stands for a factor of its size, as ModelOpt stores it: dividing by its reciprocal would round otherwise.
    """

    kind: str  # a key of BLOCKS
    element: torch.dtype = E4M3
    scale: torch.dtype = E8M0

    @property
    def has_four_bits(self) -> bool:
        return self.element == E2M1

    @property
    def has_global_scale(self) -> bool:
        return self.scale == E4M3

    @property
    def has_float_scales(self) -> bool:
        return self.scale == torch.float32

    @property
    def name(self) -> str:
        if self.has_float_scales:
            return "block FP8"
        return "NVFP4" if self.has_global_scale else "MXFP4" if self.has_four_bits else "MXFP8"

    @property
    def block(self) -> Block:
        return (_NVFP4_BLOCKS if self.has_global_scale else BLOCKS)[self.kind]

    @property
    def largest(self) -> float:
        """Of the elements."""
        return E2M1_VALUES[-1] if self.has_four_bits else torch.finfo(self.element).max

    @property
    def nan_scale(self) -> int:
        """The largest byte that a scale can be."""
        return 0x7F if self.has_global_scale else NAN_BYTE

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the compact scales of a tensor."""
        height, width = self.block
        return (*shape[:-2], (shape[-2] + height - 1) // height, (shape[-1] + width - 1) // width)

    def row_bytes(self, cols: Ints) -> Ints:
        return (cols + 1) // 2 if self.has_four_bits else cols

    def code_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], self.row_bytes(shape[-1]))

    def leaves_half_a_byte(self, cols: Ints) -> Ints:
        """Whether that many elements of a row end in the middle of a byte."""
        return self.has_four_bits & (cols % 2 == 1)

    def value_shape(self, code_shape: Sequence[int], has_odd_cols: bool) -> tuple[int, ...]:
        """The inverse of `code_shape`, given whether a row `leaves_half_a_byte`."""
        return (*code_shape[:-1], 2 * code_shape[-1] - int(has_odd_cols)) if self.has_four_bits else tuple(code_shape)

    def code_range(self, start: Ints, stop: Ints, cols: Ints) -> tuple[Ints, Ints]:
        """The bytes that hold elements [start, stop) of a flattened tensor. Its neighbours may share the outer two."""
        if not self.has_four_bits:
            return start, stop
        first = start // cols * self.row_bytes(cols) + start % cols // 2
        end = stop // cols * self.row_bytes(cols) + self.row_bytes(stop % cols)
        return first, first + (end - first) * (stop > start)

    def nbytes(self, shape: Sequence[int]) -> int:
        """Of a tensor's codes and scales together."""
        global_scales = 4 * math.prod(shape[:-2]) * self.has_global_scale
        return math.prod(self.code_shape(shape)) + math.prod(self.scale_shape(shape)) + global_scales


# By the kind, the element, and whether there is a global scale. Looking one up takes less host time than making it.
FORMATS = {
    (format.kind, format.element, format.has_global_scale): format
    for format in (
        *(Format(kind, element) for kind in BLOCKS for element in ELEMENTS),
        *(Format(kind, E2M1, scale) for kind in _NVFP4_BLOCKS for scale in (E8M0, E4M3)),
    )
}
ROW_FORMAT, SQUARE_FORMAT = Format("rowwise"), Format("square")
# Only checkpoints have it, and nothing is cast to it. The scale of each of their larger blocks is repeated.
BLOCK_FP8 = Format("square", E4M3, torch.float32)
ROW_BLOCK = ROW_FORMAT.block[1]  # elements in a rowwise block
GLOBAL_RANGE = 448.0 * E2M1_VALUES[-1]  # NVFP4's global scale takes a matrix's amax to the largest scale and element
STATUS_BYTES = 16  # at the start of a packet, before NVFP4's global scales
NAN_BYTE = 0xFF  # NaN as a scale, where it is the largest byte, and as a code


def format_with(kind: str, element: torch.dtype, scales: Tensor, global_scale: Tensor | None) -> Format:
    return BLOCK_FP8 if scales.dtype == torch.float32 else FORMATS[kind, element, global_scale is not None]


class PlanePart(NamedTuple):
    """Where a kernel, or its torch twin, finds one plane of a shard."""

    format: Format
    data: Tensor  # the shard's codes, as flat bytes
    grid: Tensor  # 2D; at least the grid rows that the shard touches
    first: int = 0  # the grid row that `grid` starts at
    global_scale: Tensor | None = None  # of every matrix of the stack
