"""What a sample of a master says about where it came from. Trained values never look so by chance."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import SQUARE, Recipe

SAMPLES = 256  # of each master
RUN = 16  # neighbours, which in four bits share a scale
MANTISSA, EXPONENT = 0x007FFFFF, 0x7F800000
BELOW_FP16, BELOW_BF16 = 0x1FFF, 0xFFFF  # the bits of a float32 that those dtypes lack

_LOADED_SHARE = 0.25  # of a sample, in 16 bits: it tells a master of which only a part was loaded
_MOST_MANTISSAS = 32  # under one scale, FP8 has 8 and NVFP4 has 16; BF16 has 128
_MOST_DISTINCT = 0.85  # of a run's mantissas: all differ in a weight that is only sparse, and not quantized


def step_of(recipe: Recipe) -> int:
    """From one FP8 element to the next, in the bits of a float32. Scales are powers of two, and do not change it.

    Every value of MXFP4 is one of E4M3, so a recipe of four bits gives the step of that.
    """
    element = SQUARE.element if recipe.format.has_four_bits else recipe.element
    return int(torch.finfo(element).eps * (MANTISSA + 1))


def sample_of(master: Tensor) -> Tensor:
    """A view of at most `SAMPLES` elements."""
    return _some_of(master.detach().view(-1))


def sample_of_runs(master: Tensor) -> Tensor:
    """A view of at most `SAMPLES` whole runs."""
    return _some_of(master.detach().view(-1)[: master.numel() // RUN * RUN].view(-1, RUN))


def _some_of(parts: Tensor) -> Tensor:
    """The stride is odd, so that they come from many columns."""
    return parts[:: max(len(parts) // SAMPLES - 1, 0) | 1][:SAMPLES]


def came_from_16_bits(samples: Ints, recipe: Recipe) -> Ints:
    """For each row of float32 bits: whether all of it did, or a part that has not been prepared."""
    is_narrow = (samples & BELOW_FP16 == 0) & (samples & EXPONENT != 0)
    is_partly_narrow = is_narrow.sum(-1) >= _LOADED_SHARE * samples.shape[-1]
    if not recipe.format.has_four_bits:  # in FP8 only the ties are moved, and a single one may be chance
        step = step_of(recipe)
        is_partly_narrow &= (samples & (step - 1) == step // 2).sum(-1) > 1
    return is_partly_narrow | (is_narrow.any(-1) & ~(samples & BELOW_FP16).any(-1))


def is_on_fp8_values(samples: Ints, recipe: Recipe) -> Ints:
    """For each row of float32 bits."""
    return samples.any(-1) & ~(samples & (step_of(recipe) - 1)).any(-1)


def repeats_mantissas(samples: Ints) -> Ints:
    """For each row of float32 bits: whether neighbours often share one, as they do in NVFP4."""
    mantissas = samples & MANTISSA
    return ((mantissas[:, 1:] == mantissas[:, :-1]) & (mantissas[:, 1:] & BELOW_FP16 != 0)).sum(-1) > 3


def was_quantized(runs: Tensor, recipe: Recipe) -> bool:
    """Whether float32 runs hold values so few, though of many sizes, that small updates would leave their cast alone.

    FP8 under a float32 scale for each block does not count: those values already lie all over the intervals.
    """
    bits = runs.abs().view(torch.int32).numpy()
    values = bits[(bits & EXPONENT != 0) & (bits < EXPONENT)]
    if len(np.unique(values)) < 5 or len(np.unique(values & EXPONENT)) < 3:  # a constant start, such as an identity
        return False
    has_few_mantissas = len(np.unique(values & MANTISSA)) <= min(len(values) // 4, _MOST_MANTISSAS)
    if has_few_mantissas or is_on_fp8_values(values, recipe):
        return True
    return recipe.format.has_global_scale and is_in_four_bits(runs)


def is_in_four_bits(runs: Tensor, blocks: int = 3) -> bool:
    """For runs that each touch at most `blocks`. A block of four bits has two mantissas, and zero."""
    mantissas = runs.abs().nan_to_num(0, 0).frexp().mantissa.sort().values
    counts = mantissas.diff().count_nonzero(1) + (mantissas[:, 0] != 0)
    return bool((counts <= 2 * blocks).all() and counts.sum() < _MOST_DISTINCT * runs.count_nonzero())
