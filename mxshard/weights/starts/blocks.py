"""A walk over this rank's part of a master, in whole blocks, with the scales of its last cast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.formats.format import PlanePart
from mxshard.formats.recipe import Recipe
from mxshard.sharded.pipeline import CastPiece
from mxshard.tensors import reference
from mxshard.tensors.windows import Window, windows


class Scales(NamedTuple):
    """In one plane: the scale byte of each element of a rectangle, and NVFP4's global scale for each of its rows."""

    byte: Tensor
    global_scale: Tensor | None

    def codes(self, sizes: Tensor, recipe: Recipe) -> Tensor:
        """The code of each magnitude."""
        sizes = reference.round_through(sizes, recipe)
        if recipe.format.has_four_bits:
            return reference.encode_e2m1(sizes, self.byte, self.global_scale)
        return reference.encode_blocks(sizes, self.byte, recipe.element)

    def level(self, sizes: Tensor, recipe: Recipe) -> Tensor:
        """Rises with a magnitude wherever its code does, and where as an amax it would reach or pass its scale."""
        own_byte = reference.block_scales(reference.round_through(sizes, recipe), self.global_scale, recipe)
        return self.codes(sizes, recipe) + (own_byte.int() - self.byte).sign()

    def may_set_the_global_scale(self, sizes: Tensor, recipe: Recipe) -> Tensor:
        if self.global_scale is None:
            return torch.zeros_like(sizes, dtype=torch.bool)
        return reference.global_scales(reference.round_through(sizes, recipe)) <= self.global_scale


# From float32 magnitudes, their scales in each plane, and their indices in the flattened part: other magnitudes.
Move = Callable[[Tensor, Sequence[Scales], Tensor], Tensor]


def move_elements(master: Tensor, pieces: Sequence[CastPiece], recipe: Recipe, move: Move) -> None:
    """Applies `move` in place, to each element whose bytes it keeps. `pieces` are those of equal parts of `master`."""
    # Through `.data`, since a backward pass that is under way may have saved the master.
    parts = master.data.view(len(pieces), -1)
    for number, (part, (stack, start, planes)) in enumerate(zip(parts, pieces, strict=True)):
        for window in windows(stack, start, start + len(part), part.device):
            values = window.read(part, start)
            sizes = values.float().abs()
            scales = [_scales_in(window, plane, sizes) for plane in planes]
            rows, cols = (torch.arange(each.start, each.stop, device=part.device) for each in window[1:])
            indices = (rows[:, None] * stack.cols + cols - start).clamp(0, len(part) - 1) + number * len(part)
            moved = move(sizes, scales, indices).to(part.dtype).float()
            keeps_bytes = sizes.isfinite() & moved.isfinite()
            for each in scales:
                keeps_bytes &= each.level(moved, recipe) == each.level(sizes, recipe)
                keeps_bytes &= ~each.may_set_the_global_scale(torch.maximum(sizes, moved), recipe)
            window.write(part, start, torch.where(keeps_bytes, moved.to(part.dtype).copysign(values), values))


def _scales_in(window: Window, plane: PlanePart, sizes: Tensor) -> Scales:
    blocks = window.to_blocks(sizes, plane.format.block)
    byte = window.scales(plane.grid.to(sizes.device), plane.first, plane.format.block, blocks)
    of_the_stack = None if plane.global_scale is None else plane.global_scale.to(sizes.device)
    global_scale = window.global_scales(of_the_stack, blocks)
    if global_scale is not None:
        global_scale = window.from_blocks(global_scale.expand_as(blocks))[:, :1]
    return Scales(window.from_blocks(byte.expand_as(blocks)), global_scale)
