"""Block FP8, as engines multiply it on Hopper: E4M3 with a float32 scale for each 128×128 block."""

from __future__ import annotations

import torch
from torch import Tensor

from mxshard.formats.format import BLOCK_FP8, ROW_FORMAT
from mxshard.kernels import block_fp8 as block_kernel
from mxshard.kernels.block_fp8 import LONGEST_SHIFT, SIDE
from mxshard.runtime.dispatch import uses_triton
from mxshard.tensors import reference
from mxshard.tensors.planes import Plane

REPEATS = SIDE // BLOCK_FP8.block[0]  # of a block's scale, along each side of a plane's grid


def from_blocks(codes: Tensor, scales: Tensor) -> Plane:
    """Blocks at the far edges may be ragged."""
    return Plane.of_bytes(codes, repeated_scales(scales, codes.shape), BLOCK_FP8)


def repeated_scales(scales: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The grid of a plane of that shape."""
    *_, down, across = BLOCK_FP8.scale_shape(shape)
    return scales.repeat_interleave(REPEATS, -2).repeat_interleave(REPEATS, -1)[..., :down, :across].contiguous()


def to_blocks(plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of a plane from `from_blocks`, or of a square or rowwise E4M3 one that has whole blocks.

    A block takes the largest of its scales, or 2^-126, since engines read only a scale's exponent. So an element keeps
    its value unless it falls below E4M3's normal range. `changed`, an int64, counts those that do not, and NaNs.
    """
    codes, grid = (part.contiguous() for part in plane.bytes())
    height, width = plane.format.block
    *stack, rows, cols = codes.shape
    if plane.format == BLOCK_FP8:
        return codes, grid[..., ::REPEATS, ::REPEATS].clone(memory_format=torch.contiguous_format)
    assert plane.data.dtype == ROW_FORMAT.element and width > 1 and not rows % SIDE and not cols % SIDE
    out = torch.empty_like(codes)
    scales = codes.new_empty((*stack, rows // SIDE, cols // SIDE), dtype=torch.float32)
    if uses_triton(codes.device):
        block_kernel.to_blocks(codes, grid, height, out, scales, changed)
        return out, scales
    across = cols // SIDE
    bands = codes.view(-1, SIDE // height, height, across, SIDE // width, width)
    grids = grid.view(-1, SIDE // height, 1, across, SIDE // width, 1)
    for band, byte, out_band, band_scales in zip(
        bands, grids, out.view_as(bands), scales.view(-1, across), strict=True
    ):
        largest = byte.amax((0, 3), keepdim=True).clamp(min=1)
        shifts = (largest - byte).clamp(max=LONGEST_SHIFT)
        exact = reference.values_of(band, ROW_FORMAT.element) * reference.powers_of_two(127 - shifts)
        out_band.copy_(reference.encode(exact.clone(), ROW_FORMAT.element))
        band_scales.copy_(reference.powers_of_two(largest).flatten())
        changed += (reference.values_of(out_band, ROW_FORMAT.element) != exact).sum()
    return out, scales
