"""Where blocks lie in a flattened weight. Integers only.

Vocabulary, used throughout the package:

    stack   a weight seen as some matrices of rows × cols; no block crosses from one to the next
    block   the elements that share one scale byte
    band    the rows of one matrix that share a row of the tallest blocks
    grid    one entry for each block; the grids of a stack's matrices lie one below the other
    shard   elements [start, stop) of the flattened weight
    seam    a block whose elements lie on more than one rank

Every formula here takes Python integers or NumPy arrays, so one call can plan all weights on all ranks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxshard.formats.ranges import Ints, ceil_div, round_up

Block = tuple[int, int]

BAND = 32  # rows in a band, and in a kernel's tile: a multiple of every block's height
MAX_SIDE = 2**31 - 1024
GRID_PADDING = {"rowwise": (128, 4), "colwise": (4, 128), "square": (1, 1)}


def padded_shape(height: Ints, width: Ints, plane: str) -> tuple[Ints, Ints]:
    """The shape of a compact height × width grid once padded."""
    return round_up(height, GRID_PADDING[plane][0]), round_up(width, GRID_PADDING[plane][1])


class Stack(NamedTuple):
    """The dimensions of one weight, or arrays of those of many."""

    matrices: Ints
    rows: Ints
    cols: Ints

    @classmethod
    def of(cls, shape: Sequence[int]) -> Stack:
        return cls(math.prod(shape[:-2]), shape[-2], shape[-1])

    @classmethod
    def of_many(cls, shapes: Sequence[Sequence[int]]) -> Stack:
        return cls(*np.array([cls.of(shape) for shape in shapes], dtype=np.int64).reshape(-1, 3).T)

    def pick(self, index: int) -> Stack:
        return Stack(*(int(field[index]) for field in self))

    @property
    def numel(self) -> Ints:
        return self.matrices * self.rows * self.cols

    def grid(self, block: Block) -> tuple[Ints, Ints]:
        """Height and width of the compact grid."""
        return self.matrices * ceil_div(self.rows, block[0]), ceil_div(self.cols, block[1])

    def grid_row(self, row: Ints, block: Block) -> Ints:
        """The grid row of a row of the stack."""
        if block[0] == 1:
            return row
        matrix, inner = divmod(row, self.rows)
        return matrix * ceil_div(self.rows, block[0]) + inner // block[0]

    def grid_rows(self, start: Ints, stop: Ints, block: Block) -> tuple[Ints, Ints]:
        """The range of grid rows that a shard touches; (0, 0) if it is empty."""
        first, last = self.grid_row(start // self.cols, block), self.grid_row((stop - 1) // self.cols, block)
        return first * (stop > start), (last + 1) * (stop > start)

    def scale_count(self, start: Ints, stop: Ints, block: Block) -> Ints:
        """The scales in the grid rows that a shard touches."""
        first, end = self.grid_rows(start, stop, block)
        return (end - first) * self.grid(block)[1]

    def span(self, start: Ints, stop: Ints, block: Block) -> tuple[Ints, Ints]:
        """The shortest range of the flattened grid that holds every block a shard touches; (0, 0) if it is empty."""
        width = ceil_div(self.cols, block[1])
        (top, left), (bottom, right) = divmod(start, self.cols), divmod(stop - 1, self.cols)
        first, last = self.grid_row(top, block), self.grid_row(bottom, block)
        # The shard skips blocks at the left of its first grid row only if it holds a single row of those blocks: a
        # second row would start at column 0. The same goes for the right of its last grid row.
        one_row_in_first = (top == bottom) | (self.grid_row(top + 1, block) != first)
        one_row_in_last = (top == bottom) | (self.grid_row(bottom - 1, block) != last)
        skipped_left = left // block[1] * one_row_in_first
        skipped_right = (width - 1 - right // block[1]) * one_row_in_last
        low, high = first * width + skipped_left, (last + 1) * width - skipped_right
        return low * (stop > start), high * (stop > start)

    def band_around(self, element: Ints) -> tuple[Ints, Ints]:
        """The range of elements in the band that holds `element`."""
        matrix, row = divmod(element // self.cols, self.rows)
        top = row // BAND * BAND
        bottom = np.minimum(top + BAND, self.rows)
        return (matrix * self.rows + top) * self.cols, (matrix * self.rows + bottom) * self.cols
