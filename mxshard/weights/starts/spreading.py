"""Spreading the values of a master that was quantized before over their rounding intervals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mxshard.formats.format import E2M1, E4M3
from mxshard.formats.recipe import Recipe
from mxshard.sharded.pipeline import CastPiece
from mxshard.tensors import reference
from mxshard.weights.starts.blocks import Scales, move_elements
from mxshard.weights.starts.samples import step_of


def spread(
    master: Tensor, pieces: Sequence[CastPiece], recipe: Recipe, draw: Callable[[Tensor], Tensor], had_four_bits: bool
) -> None:
    """Moves each element to the place in its interval that `draw` gives for its index: from 0, up to 1."""
    # The ends are ties, and a value must not reach them when it is rounded to a narrower dtype.
    margin = 0.51 * max(torch.finfo(master.dtype).eps, torch.finfo(recipe.round_through or master.dtype).eps, 2**-20)

    def move(sizes: Tensor, scales: Sequence[Scales], indices: Tensor) -> Tensor:
        intervals = [_interval(sizes, each, recipe) for each in scales]
        if recipe.format.has_four_bits and not had_four_bits:  # it keeps what FP8 knew of it
            bits = sizes.view(torch.int32)
            half = step_of(recipe) // 2
            intervals.append(((bits - half).clamp(min=0).view(torch.float32), (bits + half).view(torch.float32)))
        lows, highs = zip(*intervals, strict=True)
        low = torch.stack(lows).amax(0) * (1 + margin)
        high = torch.stack(highs).amin(0) * (1 - margin)
        # Zeros stay in FP8, where they were zeros before. Four bits round a tenth of all elements to zero.
        moves = high > torch.finfo(torch.float32).tiny if recipe.format.has_four_bits else low > 0
        return torch.where(moves, low + draw(indices) * (high - low), sizes)

    move_elements(master, pieces, recipe, move)


def _interval(sizes: Tensor, scales: Scales, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The magnitudes between which each element keeps its code, and its block keeps its scale."""
    largest = recipe.format.largest
    low, high = _edges_of(scales.codes(sizes, recipe), recipe.element)
    scale = reference.scale_values(scales.byte, scales.global_scale)
    if scales.global_scale is not None:
        least_amax, most_amax = (largest * edge / scales.global_scale for edge in _edges_of(scales.byte, E4M3))
        sets_the_scale = high == largest
        return torch.maximum(low * scale, least_amax * sets_the_scale), most_amax.where(sets_the_scale, high * scale)
    least_amax = scale * (largest / 2 if recipe.rounding == "up" else 2 ** math.floor(math.log2(largest)))
    sets_the_scale = sizes > least_amax if recipe.rounding == "up" else sizes >= least_amax
    return torch.maximum(low * scale, least_amax * sets_the_scale), high * scale


def _edges_of(codes: Tensor, element: torch.dtype) -> tuple[Tensor, Tensor]:
    """The magnitudes between which values round to each code, up to the largest that there is."""
    count = 8 if element == E2M1 else 128
    values = reference.values_of(torch.arange(count, dtype=torch.uint8, device=codes.device), element)
    values = values[values.isfinite()]
    edges = torch.cat([values[:1], (values[1:] + values[:-1]) / 2, values[-1:]])
    index = (codes.long() % count).clamp(max=len(values) - 1)
    return edges[index], edges[index + 1]


def hashed_uniform(indices: Tensor, key: int) -> Tensor:
    """A hash of each index, as a float32 in [0, 1). Unlike torch's generators, it is the same on every device."""
    bits = (indices ^ (indices >> 32) ^ key) & 0xFFFFFFFF
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B + key) & 0xFFFFFFFF
    return (bits >> 8).float() / (1 << 24)
