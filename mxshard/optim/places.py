"""Where the elements of a shard lie in the uncut parameter, in a form that a kernel can evaluate."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.weights.masters import local_part, own_indices


class Place(NamedTuple):
    """Element i of the flattened shard is element `start + i + i // run * gap + i // outer_run * outer_gap`."""

    start: int = 0
    run: int = 1
    gap: int = 0
    outer_run: int = 1
    outer_gap: int = 0

    def of(self, indices: Tensor) -> Tensor:
        whole = indices + self.start
        for run, gap in (self.run, self.gap), (self.outer_run, self.outer_gap):
            if gap:
                whole += indices // run * gap
        return whole


def place_of(name: str, param: DTensor) -> Place:
    shape = local_part(param).shape
    if shape == param.shape or 0 in shape:
        return Place()
    refusal = (
        f"{name} is cut too irregularly for mxshard.AdamW ({param.placements}); shard it evenly, on fewer dimensions"
    )
    start = 0
    run = span = 1  # without another gap, element `run` would lie `span` after the first
    gaps = []
    for dim in reversed(range(param.dim())):
        own = own_indices(param, dim).cpu()
        stride = math.prod(param.shape[dim + 1 :])
        stretches = int((own.diff() != 1).sum()) + 1  # there are several where gate and up are cut alike
        if len(own) != shape[dim] or len(own) % stretches:
            raise ValueError(refusal)
        grid = (own - own[0]).view(stretches, -1)
        distance = int(grid[1, 0]) if stretches > 1 else 0
        if not torch.equal(grid, grid[:1] + distance * torch.arange(stretches, device="cpu")[:, None]):
            raise ValueError(refusal)
        start += int(own[0]) * stride
        for count, step in (grid.shape[1], stride), (stretches, distance * stride):
            if count > 1:
                gaps += [run, step - span] if step != span else []
                run, span = run * count, step * count
    if len(gaps) > 4 or max(gaps[::2], default=0) >= 2**31:
        raise ValueError(refusal)
    return Place(start, *gaps)
