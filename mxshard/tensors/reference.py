"""The MXFP8 numerics in torch and einops: the path of CPU tensors, and the twin of the Triton kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from einops import rearrange, reduce
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.blocks import BAND, Block, Stack
from mxshard.formats.format import PlanePart
from mxshard.formats.ranges import ceil_div, round_up
from mxshard.formats.recipe import BLOCKS, Recipe

WINDOW = 1 << 18  # elements for one thread at a time: temporaries stay in cache, whatever the size of the shard


def scale_bytes(amax: Tensor, recipe: Recipe) -> Tensor:
    """The E8M0 byte of each amax."""
    amax = round_through(amax, recipe).abs()
    largest = torch.finfo(recipe.element).max
    if recipe.rounding == "up":
        bits = (amax * (1 / largest)).view(torch.int32)
        # Below 2^-126 the exponent field is 0, and byte 0 (2^-127) covers half of that range.
        byte = ((bits + 0x7FFFFF) >> 23) * (bits > 0x400000)
    else:
        byte = ((amax.view(torch.int32) >> 23) - (math.frexp(largest)[1] - 1)).clamp_(min=0)
    return torch.where(amax < math.inf, byte, 255).to(torch.uint8)


def round_through(x: Tensor, recipe: Recipe) -> Tensor:
    return (x if recipe.round_through is None else x.to(recipe.round_through)).float()


def powers_of_two(byte: Tensor) -> Tensor:
    """The float32 value of each E8M0 byte."""
    return byte.view(torch.float8_e8m0fnu).float()


def encode(scaled: Tensor, element: torch.dtype) -> Tensor:
    """Rounds float32 values to FP8 bytes, saturating, with 0x7F for every NaN. Overwrites `scaled`."""
    largest = torch.finfo(element).max
    data = scaled.clamp_(-largest, largest).to(element).view(torch.uint8)
    return data.masked_fill_(scaled.isnan(), 0x7F) if scaled.sum().isnan() else data


def encode_blocks(blocks: Tensor, byte: Tensor, element: torch.dtype) -> Tensor:
    """The codes of float32 blocks under their scale bytes."""
    # The inverse of the scale. In uint8, 254 - 255 is 255 again: NaN.
    return encode(blocks * powers_of_two(254 - byte), element)


def values_of(codes: Tensor, element: torch.dtype) -> Tensor:
    """The float32 value of each code, unscaled."""
    table = torch.arange(256, dtype=torch.uint8, device=codes.device).view(element).float()
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


class Window(NamedTuple):
    """A rectangle of whole blocks: some bands of one matrix, or some whole matrices."""

    stack: Stack
    rows: range
    cols: range

    def pieces(self, shard: Tensor, start: int) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
        """The parts of a flat shard inside the window, as 2D views, each with its place in the window."""
        cols, stop = self.stack.cols, start + shard.numel()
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
        pieces, shape = list(self.pieces(shard, start)), (len(self.rows), len(self.cols))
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


def _shifted(start: int, stop: int, origin: int) -> slice:
    return slice(start - origin, stop - origin)


def windows(stack: Stack, start: int, stop: int) -> Iterator[Window]:
    """Windows that cover the bands of elements [start, stop)."""
    if start == stop:
        return
    row, end = int(stack.band_around(start)[0]) // stack.cols, int(stack.band_around(stop - 1)[1]) // stack.cols
    width = min(stack.cols, WINDOW // BAND)
    height = WINDOW * min(torch.get_num_threads(), 16) // round_up(width, BAND) // BAND * BAND
    while row < end:
        left = stack.rows - row % stack.rows
        matrices = min(height // round_up(stack.rows, BAND), (end - row) // stack.rows) if left == stack.rows else 0
        rows = range(row, row + (matrices * stack.rows or min(height, left, end - row)))
        for col in range(0, stack.cols, width):
            yield Window(stack, rows, range(col, min(col + width, stack.cols)))
        row = rows.stop


def _amax(blocks: Tensor) -> Tensor:
    return reduce(blocks.abs(), "r h c w -> r c", "max")


def partial_amax(shard: Tensor, stack: Stack, start: int, grids: dict[str, Tensor]) -> None:
    for window in windows(stack, start, start + shard.numel()):
        x = window.read(shard, start).float()
        for plane, grid in grids.items():
            rows, entries = window.entries(grid, 0, BLOCKS[plane])
            entries.copy_(_amax(window.to_blocks(x, BLOCKS[plane]))[rows])


def cast(
    shard: Tensor, stack: Stack, start: int, targets: Sequence[PlanePart], recipe: Recipe, *, measure: bool, write: bool
) -> None:
    """With `measure`, fills the grids with the shard's own scales. With `write`, encodes it under the grids' scales."""
    for window in windows(stack, start, start + shard.numel()):
        x = round_through(window.read(shard, start), recipe)
        for format, data, grid, first in targets:
            blocks = window.to_blocks(x, format.block)
            if measure:
                rows, entries = window.entries(grid, first, format.block)
                entries.copy_(scale_bytes(_amax(blocks)[rows], recipe))
            if write:
                codes = encode_blocks(blocks, window.scales(grid, first, format.block, blocks), format.element)
                window.write(data, start, window.from_blocks(codes))


def decode(source: PlanePart, stack: Stack, out: Tensor) -> None:
    """Decodes a whole plane into the flat `out`."""
    format, data, grid, first = source
    for window in windows(stack, 0, data.numel()):
        blocks = window.to_blocks(values_of(window.read(data, 0), format.element), format.block)
        blocks.mul_(powers_of_two(window.scales(grid, first, format.block, blocks)))
        window.write(out, 0, window.from_blocks(blocks))
