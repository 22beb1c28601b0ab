"""Where a kernel, or its torch twin, finds one plane of a shard."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class PlanePart(NamedTuple):
    """One plane of a shard."""

    plane: str
    data: Tensor  # flat bytes, one for each element of the shard
    grid: Tensor  # 2D; at least the grid rows that the shard touches
    first: int = 0  # the grid row that `grid` starts at
