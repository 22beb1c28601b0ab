"""The order in which Blackwell's GEMMs read scale bytes.

A rowwise grid is padded with zeros and cut into tiles of 128 × 4, which are stored one after another, along the rows.
Entry (r, c) of a tile is its byte `r % 32 * 16 + r // 32 * 4 + c`.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.blocks import padded_shape
from mxshard.formats.format import ROW_BLOCK
from mxshard.runtime.dispatch import operator


def repeat_square(grid: Tensor, orientation: str, length: int, side: int = ROW_BLOCK) -> Tensor:
    """A grid of square blocks as that of the rowwise blocks of `length` rows, or the colwise of as many columns."""
    axis = -2 if orientation == "rowwise" else -1
    return grid.repeat_interleave(side, axis).narrow(axis, 0, length)


def _pad_grid(grid: Tensor, plane: str) -> Tensor:
    """A padded copy of each grid of a stack."""
    height, width = padded_shape(grid.shape[-2], grid.shape[-1], plane)
    return pad(grid, (0, width - grid.shape[-1], 0, height - grid.shape[-2])).contiguous()


def swizzle(grid: Tensor) -> Tensor:
    """(..., height, width) to (..., padded height × padded width)."""
    padded = _pad_grid(grid, "rowwise")
    *stack, height, width = padded.shape
    return padded.view(*stack, height // 128, 4, 32, width // 4, 4).transpose(-4, -2).flatten(-5)


def unswizzle(scales: Tensor, height: int, width: int) -> Tensor:
    """The compact height × width grid of one matrix."""
    rows, cols = padded_shape(height, width, "rowwise")
    padded = scales.view(rows // 128, cols // 4, 32, 4, 4).transpose(1, 3).reshape(rows, cols)
    return padded[:height, :width].contiguous()


def _arrange_scales(grid: Tensor, kind: str, orientation: str, length: int, swizzled: bool) -> Tensor:
    """The compact scale bytes of a plane, padded and perhaps swizzled. `length` is as for `repeat_square`."""
    if kind == "square":
        grid = repeat_square(grid, orientation, length)
    if not swizzled:
        return _pad_grid(grid, orientation)
    return swizzle(grid if orientation == "rowwise" else grid.mT)


# An operator, because Inductor cannot generate code whose result is viewed as E8M0.
arrange_scales = operator(fake=_arrange_scales)(_arrange_scales)
