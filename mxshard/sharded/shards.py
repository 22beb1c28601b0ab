"""A user's shards, checked on every rank together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import INPUTS, Recipe
from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.checks import check_offset, check_recipe, check_shape, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.sharded.plan import Cuts, global_slots


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's piece of one weight.

    Attributes:
        master: The contiguous piece, read at every cast. None, or empty, if this rank owns nothing.
        shape: The shape of the whole weight.
        offset: Where the piece starts in the flattened weight. Ignored if the rank owns nothing.
        scale_group: For NVFP4: weights with the same name here share a global scale, matrix by matrix.
    """

    master: Tensor | None
    shape: Sequence[int]
    offset: int | None = 0
    scale_group: str | None = None


class LocalShards(NamedTuple):
    """What a rank tells the others about its shards."""

    device_type: str | None
    pieces: Ints  # [weights, 3] start, stop, and index of the dtype in INPUTS


def declare(shards: Any, recipe: Any, exchange: Any, comm: Comm) -> tuple[list[tuple[int, ...]], LocalShards]:
    """Checks this rank's arguments. Returns the shapes of the weights, and what it holds of them."""
    check_recipe(recipe)
    if exchange not in ("seams", "grids"):
        raise ValueError(f"exchange must be 'seams' or 'grids'; got {exchange!r}")
    if exchange == "grids" and recipe.format.has_global_scale:
        raise ValueError("exchange is 'grids', but NVFP4 has no scales before its exchange; use 'seams'")
    if not isinstance(shards, Sequence):
        raise TypeError(f"shards must be a list of mxshard.Shard; got {type(shards).__name__}")
    if not shards:
        raise ValueError(
            "shards is empty; list every weight on every rank, with master=None where the rank owns nothing"
        )
    shapes = []
    pieces = np.zeros((len(shards), 3), dtype=np.int64)
    device = None
    stacked: dict[str, tuple[int, ...]] = {}
    for index, shard in enumerate(shards):
        name = f"shards[{index}]"
        if not isinstance(shard, Shard):
            raise TypeError(f"{name} must be an mxshard.Shard; got {type(shard).__name__}")
        shape = check_shape(f"{name}.shape", shard.shape)
        shapes.append(shape)
        if not isinstance(shard.scale_group, str | None):
            raise TypeError(f"{name}.scale_group must be a string or None; got {shard.scale_group!r}")
        if shard.scale_group is not None and stacked.setdefault(shard.scale_group, shape[:-2]) != shape[:-2]:
            raise ValueError(
                f"{name} has other matrices than the rest of {shard.scale_group!r}; change its scale_group"
            )
        if shard.master is None or (isinstance(shard.master, Tensor) and not shard.master.numel()):
            continue
        check_tensor(f"{name}.master", shard.master, device=device)
        if device is None:
            device = shard.master.device
            comm.check_device(f"{name}.master", device)
        start = check_offset(f"{name}.offset", shard.offset, shard.master.numel(), shape)
        pieces[index] = start, start + shard.master.numel(), INPUTS.index(shard.master.dtype)
    return shapes, LocalShards(device.type if device else None, pieces)


def _local_device(shards: Any) -> torch.device | None:
    masters = [getattr(shard, "master", None) for shard in shards] if isinstance(shards, Sequence) else []
    tensors = sorted((m for m in masters if isinstance(m, Tensor)), key=lambda master: not master.numel())
    return tensors[0].device if tensors else None


def _facts(recipe: Recipe, exchange: str, shapes: Sequence[tuple[int, ...]], shards: Sequence[Shard]) -> Facts:
    facts = {"the recipe": recipe, "the exchange": exchange, "the number of shards": len(shapes)}
    facts |= {f"shards[{index}].shape": shape for index, shape in enumerate(shapes)}
    groups = ((index, shard.scale_group) for index, shard in enumerate(shards))
    return facts | {f"shards[{index}].scale_group": group for index, group in groups if group is not None}


def agree_on_cuts(shards: Sequence[Shard], recipe: Recipe, exchange: str, comm: Comm) -> tuple[Cuts, torch.device]:
    """Every rank's intervals, and this rank's device. Every rank sees the same facts, so all raise or none does."""
    device = _local_device(shards)
    check = functools.partial(declare, shards, recipe, exchange, comm)
    shapes, own = agree(comm, check, lambda declared: _facts(recipe, exchange, declared[0], shards), device)
    ranks = comm.share(own, device)
    starts, stops, dtypes = np.stack([rank.pieces for rank in ranks]).transpose(2, 0, 1)
    slots = global_slots(Stack.of_many(shapes).matrices, [shard.scale_group for shard in shards])
    cuts = Cuts(shapes, starts, stops, slots)
    _check_one_dtype_for_each_weight(dtypes, held=stops > starts)
    kind, *others = sorted({rank.device_type for rank in ranks if rank.device_type})
    if others:
        raise ValueError("ranks disagree on the device of their masters: some use the CPU and some CUDA. Use the same.")
    if device is None or device.type != kind:
        device = torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    return cuts, device


def _check_one_dtype_for_each_weight(dtypes: Ints, held: Ints) -> None:
    """Both are [ranks, weights]. A rank that holds nothing of a weight gives dtype 0."""
    mixed = ((dtypes != dtypes.max(0)) & held).any(0)
    if mixed.any():
        index = int(mixed.argmax())
        found = [INPUTS[kind] for kind in np.unique(dtypes[held[:, index], index])]
        raise ValueError(f"ranks disagree on the dtype of shards[{index}].master: {found}. Use the same.")
