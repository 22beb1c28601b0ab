"""Adding an update to a whole plane of four bits. A new cast would choose other scales, and round the whole base anew.

So elements are rounded at random under the scales that they have, and a block gets a larger scale only if it outgrows
its own. An element at 6 outgrows it with the smallest update. Such a block therefore grows at random too: seldom, and
then by enough to keep the update on average.

Values here are in the units of the blocks' scales: for NVFP4, weights times the global scale.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mxshard.exporting.merging import Band, Update, bands_of, in_blocks, joined
from mxshard.formats.format import E2M1, E2M1_VALUES, E4M3, GLOBAL_RANGE
from mxshard.formats.recipe import Recipe
from mxshard.tensors import reference
from mxshard.tensors.planes import Plane
from mxshard.weights.starts.spreading import hashed_uniform

_LARGEST = E2M1_VALUES[-1]
_EXPONENT = 0x7F800000  # of a float32
_KEY_OF_BLOCKS = 0x5BD1E995  # makes their draws independent of their elements'


def added_to_four_bits(planes: Mapping[str, Plane], updates: Mapping[str, Update], recipe: Recipe) -> dict[str, Plane]:
    """`planes` share their global scale, if they have one. Those without an update keep their values."""
    factors = _factors_of_global_scales(planes, updates) if recipe.format.has_global_scale else None
    results = {}
    for name, plane in planes.items():
        bands = [
            _rounded(band, updates.get(name), 1.0 if factors is None else factors[band.matrix])
            for band in bands_of(plane)
        ]
        global_scale = plane.global_scale
        if global_scale is not None and factors is not None:
            global_scale = reference.as_divisor(global_scale) * factors.view_as(global_scale)
        results[name] = joined(bands, plane.shape, recipe.format, global_scale)
    return results


def _factors_of_global_scales(planes: Mapping[str, Plane], updates: Mapping[str, Update]) -> Tensor:
    """For each matrix: 1; or a power of two, which changes no value, if a block would outgrow the largest scale.

    A base of zeros has no global scale to keep, and takes that of its update.
    """
    first = next(iter(planes.values()))
    amax = torch.zeros(first.shape[:-2].numel(), device=first.data.device)
    largest_scale = torch.zeros_like(amax)
    for name, plane in planes.items():
        for band in bands_of(plane):
            values, scales = _merged_blocks(band, updates.get(name))
            amax[band.matrix] = amax[band.matrix].maximum(values.abs().max())
            largest_scale[band.matrix] = largest_scale[band.matrix].maximum(scales.max())
    growth = _rounded_up(amax / GLOBAL_RANGE, 1, 1).where(amax > GLOBAL_RANGE, 1)
    return torch.where(largest_scale == 0, reference.global_scales(amax), 1 / growth)


def _merged_blocks(band: Band, update: Update | None) -> tuple[Tensor, Tensor]:
    """The values to round, as [rows of blocks, height, columns of blocks, width], and the scales that they had."""
    plane, format = band.plane, band.plane.format
    pairs, grid = plane.bytes()
    scales = reference.values_of(grid, format.scale)[:, None, :, None]
    base = in_blocks(reference.values_of(reference.unpack_pairs(pairs, plane.shape[1]), E2M1), format.block) * scales
    if update is None:
        return base, scales
    change = in_blocks(band.change(update), format.block)
    if plane.global_scale is not None:
        change *= reference.as_divisor(plane.global_scale)
    values = base.where(change == 0, base + change)
    held = values.clamp(-_LARGEST * scales, _LARGEST * scales)
    excess = values - held
    chance = (excess.abs().amax((1, 3), keepdim=True) / scales).clamp_(max=1)
    corners = band.places()[:: format.block[0], None, :: format.block[1], None]
    grows = hashed_uniform(corners, update.key ^ _KEY_OF_BLOCKS) < chance
    return torch.where(grows, held + excess / chance, held), scales


def _rounded(band: Band, update: Update | None, factor: Tensor | float) -> tuple[Tensor, Tensor]:
    """The band's new codes and scales, as bytes, under `factor` times its global scale."""
    format, (rows, cols) = band.plane.format, band.plane.shape
    values, scales = (each * factor for each in _merged_blocks(band, update))
    amax = values.abs().amax((1, 3), keepdim=True)
    needed = scales.where(amax <= _LARGEST * scales, amax / _LARGEST)
    if format.has_global_scale:
        grid = reference.encode(_rounded_up(needed, 1 / 8, 2**-9), E4M3)
    else:
        grid = (_rounded_up(needed, 1, 2**-127).view(torch.int32) >> 23).to(torch.uint8)
    sizes = (values.abs() / reference.values_of(grid, format.scale)).nan_to_num_(0).clamp_(max=_LARGEST)
    level = reference.e2m1_level(sizes)
    draws = in_blocks(hashed_uniform(band.places(), update.key), format.block) if update else 0.5
    codes = level.to(torch.uint8).add_(level.frac() > draws).add_(values.signbit(), alpha=8)
    return reference.pack_pairs(codes.flatten(2).flatten(0, 1)[:rows, :cols]), grid[:, 0, :, 0]


def _rounded_up(scales: Tensor, precision: float, smallest: float) -> Tensor:
    """To a float with steps of `precision` times its power of two, and none below `smallest`."""
    step = ((scales.view(torch.int32) & _EXPONENT).view(torch.float32) * precision).clamp_(min=smallest)
    return (scales / step).ceil_() * step
