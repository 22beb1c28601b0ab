"""How torch code walks over a flat shard: in rectangles of whole blocks, which are small enough to stay in cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.blocks import BAND, Block, Stack
from mxshard.formats.format import Format
from mxshard.formats.ranges import ceil_div, round_up

WINDOW = 1 << 18  # elements for one thread at a time
_MOST_THREADS = 16


class Window(NamedTuple):
    """A rectangle of whole blocks: some bands of one matrix, or some whole matrices."""

    stack: Stack
    rows: range
    cols: range

    def pieces(self, shard: Tensor, start: int) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
        """The parts of a flat shard inside the window, as 2D views, each with its place in the window."""
        cols = self.stack.cols
        stop = start + shard.numel()
        body = min(round_up(start, cols), stop)
        tail = max(stop // cols * cols, body)
        for first, last in ((start, body), (body, tail), (tail, stop)):
            if first == last:
                continue
            piece = shard[first - start : last - start].view(-1, min(last - first, cols))
            row, col = divmod(first, cols)
            top, bottom = max(row, self.rows.start), min(row + piece.shape[0], self.rows.stop)
            left, right = max(col, self.cols.start), min(col + piece.shape[1], self.cols.stop)
            if top < bottom and left < right:
                place = _shifted(top, bottom, self.rows.start), _shifted(left, right, self.cols.start)
                yield place, piece[_shifted(top, bottom, row), _shifted(left, right, col)]

    def read(self, shard: Tensor, start: int) -> Tensor:
        """The window's elements, with zeros for those outside the shard."""
        pieces = list(self.pieces(shard, start))
        shape = len(self.rows), len(self.cols)
        if len(pieces) == 1 and pieces[0][1].shape == shape:
            return pieces[0][1]
        values = shard.new_zeros(shape)
        for place, piece in pieces:
            values[place] = piece
        return values

    def write(self, shard: Tensor, start: int, values: Tensor) -> None:
        for place, piece in self.pieces(shard, start):
            piece.copy_(values[place])

    def to_blocks(self, values: Tensor, block: Block) -> Tensor:
        matrices = values.unflatten(0, (-1, min(len(self.rows), self.stack.rows)))
        short = (0, -matrices.shape[2] % block[1], 0, -matrices.shape[1] % block[0])
        padded = pad(matrices, short) if any(short) else matrices
        return rearrange(padded, "m (r h) (c w) -> (m r) h c w", h=block[0], w=block[1])

    def from_blocks(self, blocks: Tensor) -> Tensor:
        matrices = rearrange(blocks, "(m r) h c w -> m (r h) (c w)", m=ceil_div(len(self.rows), self.stack.rows))
        return matrices[:, : min(len(self.rows), self.stack.rows), : len(self.cols)].flatten(0, 1)

    def entries(self, grid: Tensor, first: int, block: Block) -> tuple[slice, Tensor]:
        """The window's entries in `grid`, which starts at grid row `first`, and the rows of its blocks they are."""
        top, bottom = self.stack.grid_row(self.rows[0], block), self.stack.grid_row(self.rows[-1], block) + 1
        low, high = max(top, first), min(bottom, first + len(grid))
        cols = slice(self.cols.start // block[1], ceil_div(self.cols.stop, block[1]))
        return _shifted(low, high, top), grid[_shifted(low, high, first), cols]

    def scales(self, grid: Tensor, first: int, block: Block, blocks: Tensor) -> Tensor:
        """The scale byte of each of `blocks`, shaped to broadcast against them."""
        rows, entries = self.entries(grid, first, block)
        byte = grid.new_zeros(blocks.shape[0], blocks.shape[2])
        byte[rows] = entries
        return rearrange(byte, "r c -> r 1 c 1")

    @property
    def matrices(self) -> slice:
        return slice(self.rows[0] // self.stack.rows, self.rows[-1] // self.stack.rows + 1)

    def global_scales(self, of_the_stack: Tensor | None, blocks: Tensor) -> Tensor | None:
        """That of each of `blocks`, shaped to broadcast against them."""
        if of_the_stack is None:
            return None
        own = of_the_stack[self.matrices]
        return own.repeat_interleave(len(blocks) // len(own)).view(-1, 1, 1, 1)

    def block_numbers(self, block: Block, blocks: Tensor) -> Tensor:
        """Where each of `blocks` lies in the flattened grid."""
        down, across = (torch.arange(blocks.shape[dim], device=blocks.device) for dim in (0, 2))
        top = self.stack.grid_row(self.rows[0], block)
        width = self.stack.grid(block)[1]
        return (top + down[:, None]) * width + self.cols.start // block[1] + across

    def of_codes(self, format: Format) -> Window:
        """The bytes that hold its codes."""
        cols = range(format.row_bytes(self.cols.start), format.row_bytes(self.cols.stop))
        return Window(self.stack._replace(cols=format.row_bytes(self.stack.cols)), self.rows, cols)


def _shifted(start: int, stop: int, origin: int) -> slice:
    return slice(start - origin, stop - origin)


def windows(stack: Stack, start: int, stop: int, device: torch.device) -> Iterator[Window]:
    """Windows that cover the bands of elements [start, stop)."""
    if start == stop:
        return
    row = int(stack.band_around(start)[0]) // stack.cols
    end = int(stack.band_around(stop - 1)[1]) // stack.cols
    width = min(stack.cols, WINDOW // BAND)
    threads = min(torch.get_num_threads(), _MOST_THREADS) if device.type == "cpu" else _MOST_THREADS
    height = WINDOW * threads // round_up(width, BAND) // BAND * BAND
    while row < end:
        left = stack.rows - row % stack.rows
        matrices = min(height // round_up(stack.rows, BAND), (end - row) // stack.rows) if left == stack.rows else 0
        rows = range(row, row + (matrices * stack.rows or min(height, left, end - row)))
        for col in range(0, stack.cols, width):
            yield Window(stack, rows, range(col, min(col + width, stack.cols)))
        row = rows.stop
