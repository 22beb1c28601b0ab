"""The exact cast of a DTensor, however it is cut. Only scales and FP8 bytes travel.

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
from mxshard.tensors.planes import Plane, quantize
from mxshard.tensors.scale_layouts import arrange_scales
from mxshard.weights.masters import assemble, own_indices


class _Spread(NamedTuple):
    """A rank's elements, in whole blocks. Each index has one tensor for each dimension, to broadcast."""

    values: Tensor
    blocks: tuple[Tensor, ...]  # where those blocks lie in the whole grid
    places: tuple[Tensor, ...]  # where the rank's elements lie in `values`


def cast_scattered(master: DTensor, recipe: Recipe, device: torch.device) -> Plane:
    """The whole plane, on every rank of the mesh. The recipe has one."""
    (format,), (kind,), mesh = recipe.formats, recipe.planes, master.device_mesh
    local = master.to_local().to(device)
    grid = torch.zeros(format.scale_shape(master.shape), dtype=torch.uint8, device=device)
    spread = _spread(local, master, format.block) if local.numel() else None
    if spread:
        grid[spread.blocks] = quantize(spread.values, recipe).planes[kind].bytes()[1]
    for dim, placement in enumerate(master.placements):
        if not placement.is_replicate():
            Comm(mesh.get_group(dim)).max(grid)
    data = _encode(spread, grid, recipe) if spread else torch.empty_like(local, dtype=torch.uint8)
    return Plane.of_bytes(assemble(data, master), grid, format)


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


def _encode(spread: _Spread, grid: Tensor, recipe: Recipe) -> Tensor:
    """The bytes of the rank's own elements. A stack of whole blocks is cast as one tall matrix."""
    (kind,), values = recipe.planes, spread.values
    rows, cols = math.prod(values.shape[:-1]), values.shape[-1]
    own_grid, data = grid[spread.blocks].flatten(0, -2), torch.empty_like(values, dtype=torch.uint8)
    if kind == "colwise":
        scales = arrange_scales(own_grid, kind, "colwise", cols, False)
        partial_cast(values.view(-1), None, data.view(-1), None, scales, rows, cols, 0, recipe)
    else:
        scales = arrange_scales(own_grid, kind, "rowwise", rows, False)
        partial_cast(values.view(-1), data.view(-1), None, scales, None, rows, cols, 0, recipe)
    return data[spread.places]
