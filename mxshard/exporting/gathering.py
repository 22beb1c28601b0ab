"""Makes a model's tensors whole on every rank, a bucket at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.exporting.flat_pieces import Finish, WantedPiece, start_pieces
from mxshard.exporting.scattered import cast_scattered
from mxshard.formats.recipe import Recipe
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.masters import Master, assemble, stored_plane


def split_into_buckets(tensors: Mapping[str, Master], limit: int) -> list[dict[str, Master]]:
    """Runs of tensors with at most `limit` elements. A tensor that has more is a bucket of its own."""
    buckets: list[dict[str, Master]] = []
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
    bucket: Mapping[str, Master], dtypes: Mapping[str, torch.dtype], recipe: Recipe, device: torch.device
) -> Finish:
    """Collective, as is its result. A tensor that `dtypes` lists is converted, and any other is cast.

    Flat pieces leave at once, and any other tensor is gathered at the finish. All come in new memory.
    """
    pieces: defaultdict[object, list[WantedPiece]] = defaultdict(list)
    for name, (values, shape, _, _, cut) in bucket.items():
        if cut is not None:
            pieces[cut.comm.group].append(WantedPiece(name, values, cut, shape, dtypes.get(name)))
    started = [start_pieces(wanted, recipe, device) for wanted in pieces.values()]

    @torch.no_grad()
    def finish() -> dict[str, Plane | Tensor]:
        gathered: dict[str, Plane | Tensor] = {}
        while started:
            gathered |= started.pop(0)()
        return {
            name: _whole(master, dtypes.get(name), recipe, device) if master.cut is None else gathered[name]
            for name, master in bucket.items()
        }

    return finish


def _whole(master: Master, dtype: torch.dtype | None, recipe: Recipe, device: torch.device) -> Plane | Tensor:
    values = master.values.detach()
    if master.is_held_as_bytes:
        return stored_plane(values).dequantize(dtype) if dtype else stored_plane(values)
    if isinstance(values, DTensor):
        return (
            assemble(values.to_local().to(device, dtype), values) if dtype else cast_scattered(values, recipe, device)
        )
    if dtype:
        return values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    return quantize(values.to(device).contiguous(), recipe).planes[recipe.planes[0]]
