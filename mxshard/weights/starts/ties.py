"""Moving the ties of a master that came from 16 bits. One BF16 value in 16 is a tie between two E4M3 values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import Recipe
from mxshard.sharded.pipeline import CastPiece
from mxshard.weights.starts.blocks import Scales, move_elements
from mxshard.weights.starts.samples import BELOW_BF16, BELOW_FP16, EXPONENT, step_of

_MOVED_AT_ONCE = 1 << 22
_NEAR = 4  # float32 steps: NVFP4's roundings leave a tie no further from where its code changes


def move_off_ties(master: Tensor, sample: Ints, recipe: Recipe, pieces: Callable[[], Sequence[CastPiece]]) -> None:
    """Moves each tie to the side that it rounds to, by a part of a step of the dtype that `sample` came from.

    So neither the cast nor the 16-bit value changes. In FP8 the part is a quarter: from a half, the cast would lose
    more of a small update than 16-bit training does, and from an eighth it would move further than the masters.
    Four bits take a half, since a tie between scales changes a whole block.
    """
    is_fp16 = (sample[sample & BELOW_FP16 == 0] & BELOW_BF16).any()
    below = BELOW_FP16 if is_fp16 else BELOW_BF16
    # Each distance is odd, so that a moved tie no longer looks loaded.
    if recipe.format.has_four_bits:
        _move_ties_of_four_bits(master, pieces(), below // 2, recipe)
        return
    step = step_of(recipe)
    distance = below // 4
    for bits in master.data.view(-1).view(torch.int32).split(_MOVED_AT_ONCE):
        is_tie = (bits & (step - 1) == step // 2) & (bits & EXPONENT != 0)
        bits += is_tie * torch.where(bits & step != 0, distance, -distance).int()


def _move_ties_of_four_bits(master: Tensor, pieces: Sequence[CastPiece], distance: int, recipe: Recipe) -> None:
    """The scale decides which values are ties, and so few are that no sample would show their move.

    So all other elements move by one float32 step. Otherwise a resumed run would search again, under other scales.
    """
    unrounded = dataclasses.replace(recipe, round_through=None)

    def move(sizes: Tensor, scales: Sequence[Scales], _: Tensor) -> Tensor:
        bits = sizes.view(torch.int32)
        nearby = ((bits + shift).view(torch.float32) for shift in (-_NEAR, 0, _NEAR))
        lower, level, higher = (scales[0].level(each, unrounded) for each in nearby)
        direction = (lower != level).int() - (higher != level).int()
        is_loaded = (bits & BELOW_FP16 == 0) & (bits & EXPONENT != 0)
        return (bits + is_loaded * torch.where(direction == 0, 1, direction * distance).int()).view(torch.float32)

    move_elements(master, pieces, recipe, move)
