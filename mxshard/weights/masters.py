"""The tensors that an export reads, and the ways in which the ranks may hold one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from mxshard.formats.ranges import Ints, ceil_div
from mxshard.formats.recipe import Recipe
from mxshard.runtime.comm import Comm
from mxshard.tensors.planes import Plane
from mxshard.weights.frozen_weight import FrozenWeight, stored_plane


class Whole(NamedTuple):
    """Every rank holds all of it."""

    master: Tensor


class FlatPiece(NamedTuple):
    """Rank r of `comm` holds elements [bounds[r], bounds[r + 1]) of the flattened tensor."""

    master: Tensor
    bounds: Ints
    comm: Comm


class Scattered(NamedTuple):
    """Cut in any other way: on a later dimension, or over several dimensions of a mesh."""

    master: DTensor


class ReadyBytes(NamedTuple):
    """A weight that has no master. `gather` is collective, and returns its whole plane."""

    gather: Callable[[], Plane]


Holding = Whole | FlatPiece | Scattered | ReadyBytes


class HeldTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # in which the model computes with it
    holding: Holding


class Training(NamedTuple):
    """What an adapter reads from the way a model is sharded. Parameters go by their `id`.

    Attributes:
        held: The parameters whose masters are not the tensors that the modules hold.
        recipe: None if training casts nothing.
        cast: The parameters that training casts.
        stepped: The parameters as an optimizer lists them, where those are other objects.
    """

    held: dict[int, HeldTensor]
    recipe: Recipe | None
    cast: set[int]
    stepped: set[int]


def held_tensor(name: str, master: Tensor, dtype: torch.dtype | None = None) -> HeldTensor:
    """For a plain tensor or a DTensor."""
    if master.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values; load the weights before the export")
    if isinstance(master._local_tensor if isinstance(master, DTensor) else master, FrozenWeight):
        return held_bytes(master, dtype)
    master = master.detach()
    holding = _holding_of(name, master) if isinstance(master, DTensor) else Whole(master)
    return HeldTensor(tuple(master.shape), dtype or master.dtype, holding)


def held_bytes(weight: Tensor, dtype: torch.dtype | None = None) -> HeldTensor:
    """For a weight that `frozen="mxfp8"` holds. Casting its decoded values again may give other bytes."""

    def copy_of_plane() -> Plane:
        plane = stored_plane(weight)
        assert plane is not None
        return Plane(plane.data.clone(), plane.scales.clone(), plane.kind)

    return HeldTensor(tuple(weight.shape), dtype or weight.dtype, ReadyBytes(copy_of_plane))


def _holding_of(name: str, master: DTensor) -> Holding:
    mesh, placements = master.device_mesh, master.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} has placements {placements}; redistribute it so that none is Partial")
    cuts = [dim for dim, placement in enumerate(placements) if not placement.is_replicate() and mesh.size(dim) > 1]
    if not master.numel():
        return Whole(master.to_local().new_empty(master.shape))
    if not cuts:
        return Whole(master.to_local())
    if len(cuts) > 1 or type(placements[cuts[0]]) is not Shard or not placements[cuts[0]].is_shard(0):
        return Scattered(master)
    comm, rows = Comm(mesh.get_group(cuts[0])), master.shape[0]
    bounds = np.minimum(np.arange(comm.size + 1) * ceil_div(rows, comm.size), rows) * (master.numel() // rows)
    if master.to_local().numel() != bounds[comm.rank + 1] - bounds[comm.rank]:
        raise ValueError(f"{name} is not cut as torch.chunk cuts, which its placement says; use distribute_tensor")
    return FlatPiece(master.to_local(), bounds, comm)
