"""The exact cast of a DTensor, however it is cut. Only scales and codes travel.

A rank spreads its elements over the blocks that they touch, with zeros for those of other ranks, and measures them.
The ranks take the maximum of each scale, and each casts its own elements under the result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.formats.blocks import Block
from mxshard.formats.recipe import Recipe
from mxshard.runtime.comm import Comm
from mxshard.sharded.three_steps import partial_cast
from mxshard.tensors import ops, reference
from mxshard.tensors.planes import Plane, quantize
from mxshard.tensors.scale_layouts import arrange_scales
from mxshard.weights.masters import assemble, own_indices


class _Spread(NamedTuple):
    """A rank's elements, in whole blocks. Each index has one tensor for each dimension, to broadcast."""

    values: Tensor
    blocks: tuple[Tensor, ...]  # where those blocks lie in the whole grid
    places: tuple[Tensor, ...]  # where the rank's elements lie in `values`

    def of_own_matrices(self, numbers: Tensor) -> Tensor:
        """From one for each matrix of the whole stack."""
        return numbers[self.blocks[:-2]].reshape(self.values.shape[:-2])


def cast_scattered(master: DTensor, recipe: Recipe, amax: Tensor | None, device: torch.device) -> Plane:
    """The whole plane, on every rank of the mesh. The recipe has one. `amax` is as for `quantize`."""
    (format,), (kind,), mesh = recipe.formats, recipe.planes, master.device_mesh
    local = master.to_local().to(device)
    grid = torch.zeros(format.scale_shape(master.shape), dtype=torch.uint8, device=device)
    spread = _spread(local, master, format.block) if local.numel() else None
    if spread:
        own_amax = None if amax is None else spread.of_own_matrices(amax)
        grid[spread.blocks] = quantize(spread.values, recipe, amax=own_amax).planes[kind].bytes()[1]
    for dim, placement in enumerate(master.placements):
        if not placement.is_replicate():
            Comm(mesh.get_group(dim)).max(grid)
    global_scale = None if amax is None else ops.global_scales(amax)
    own = _encode(spread, grid, global_scale, recipe) if spread else torch.empty_like(local, dtype=torch.uint8)
    codes = reference.pack_pairs(assemble(own, master)) if format.has_four_bits else assemble(own, master)
    return Plane.of_bytes(codes, grid, format, global_scale, master.shape[-1])


def _along(dim: int, dims: int) -> list[int]:
    return [-1 if each == dim else 1 for each in range(dims)]


def _spread(local: Tensor, master: DTensor, block: Block) -> _Spread:
    shape, blocks, places = [], [], []
    for dim, side in enumerate([*[1] * (local.dim() - 2), *block]):
        indices = own_indices(master, dim).to(local.device)
        touched, position = torch.unique(indices // side, return_inverse=True)
        shape.append(len(touched) * side)
        blocks.append(touched.view(_along(dim, local.dim())))
        places.append((position * side + indices % side).view(_along(dim, local.dim())))
    values = local.new_zeros(shape)
    values[tuple(places)] = local
    return _Spread(values, tuple(blocks), tuple(places))


def _encode(spread: _Spread, grid: Tensor, global_scale: Tensor | None, recipe: Recipe) -> Tensor:
    """A byte for each of the rank's own elements. A stack of whole blocks is cast as one tall matrix."""
    (kind,), values = recipe.planes, spread.values
    if recipe.format.has_four_bits:  # no kernel encodes NVFP4 under scales that are given
        (height, width), byte = recipe.format.block, grid[spread.blocks][..., None, :, None]
        blocks = reference.round_through(values, recipe).unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        own_scale = None if global_scale is None else spread.of_own_matrices(global_scale)[..., None, None, None, None]
        return reference.encode_e2m1(blocks, byte, own_scale).view_as(values)[spread.places]
    rows, cols = math.prod(values.shape[:-1]), values.shape[-1]
    own_grid, data = grid[spread.blocks].flatten(0, -2), torch.empty_like(values, dtype=torch.uint8)
    if kind == "colwise":
        scales = arrange_scales(own_grid, kind, "colwise", cols, False)
        partial_cast(values.view(-1), None, data.view(-1), None, scales, rows, cols, 0, recipe)
    else:
        scales = arrange_scales(own_grid, kind, "rowwise", rows, False)
        partial_cast(values.view(-1), data.view(-1), None, scales, None, rows, cols, 0, recipe)
    return data[spread.places]
