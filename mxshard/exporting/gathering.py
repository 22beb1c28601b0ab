"""Makes a model's tensors whole on every rank, a bucket at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from mxshard.exporting.flat_pieces import Finish, WantedPiece, start_pieces
from mxshard.exporting.scattered import cast_scattered, gather_scattered
from mxshard.formats.recipe import Recipe
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.masters import FlatPiece, HeldTensor, ReadyBytes, Scattered, Whole


def split_into_buckets(tensors: Mapping[str, HeldTensor], limit: int) -> list[dict[str, HeldTensor]]:
    """Runs of tensors with at most `limit` elements. A tensor that has more is a bucket of its own."""
    buckets: list[dict[str, HeldTensor]] = []
    room = -1
    for name, tensor in tensors.items():
        if math.prod(tensor.shape) > room:
            buckets.append({})
            room = limit
        buckets[-1][name] = tensor
        room -= math.prod(tensor.shape)
    return buckets


@torch.no_grad()
def start_bucket(
    bucket: Mapping[str, HeldTensor], dtypes: Mapping[str, torch.dtype], recipe: Recipe, device: torch.device
) -> Finish:
    """Collective, as is its result. A tensor that `dtypes` lists is converted, and any other is cast.

    Flat pieces leave at once, and any other tensor is gathered at the finish. All come in new memory.
    """
    pieces: defaultdict[object, list[WantedPiece]] = defaultdict(list)
    for name, (shape, _, holding) in bucket.items():
        if isinstance(holding, FlatPiece):
            pieces[holding.comm.group].append(WantedPiece(name, holding, shape, dtypes.get(name)))
    started = [start_pieces(wanted, recipe, device) for wanted in pieces.values()]

    @torch.no_grad()
    def finish() -> dict[str, Plane | Tensor]:
        gathered: dict[str, Plane | Tensor] = {}
        while started:
            gathered |= started.pop(0)()
        for name, (_, _, holding) in bucket.items():
            if not isinstance(holding, FlatPiece):
                gathered[name] = (
                    _converted(holding, dtypes[name], device) if name in dtypes else _cast(holding, recipe, device)
                )
        return {name: gathered[name] for name in bucket}

    return finish


def _converted(holding: Whole | Scattered | ReadyBytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(holding, ReadyBytes):
        return holding.gather().dequantize(dtype)
    if isinstance(holding, Scattered):
        return gather_scattered(holding.master, dtype, device)
    return holding.master.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _cast(holding: Whole | Scattered | ReadyBytes, recipe: Recipe, device: torch.device) -> Plane:
    if isinstance(holding, ReadyBytes):
        return holding.gather()
    if isinstance(holding, Scattered):
        return cast_scattered(holding.master, recipe, device)
    return quantize(holding.master.to(device).contiguous(), recipe).planes[recipe.planes[0]]
