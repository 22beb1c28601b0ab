"""Merging LoRA adapters into copies of the masters, where those lie, or into gathered planes of four bits.

Rounding to nearest keeps a small change only on average, over weights that lie anywhere in their rounding intervals.
A base that was quantized before lies in their middles, and would round back. So it is rounded at random instead, up or
down by how near it is. The draws are a hash of each element's place, so they depend on neither the cut nor the call.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.exporting.gathering import start_bucket
from mxshard.exporting.models.peft_models import Adapter
from mxshard.formats.format import E2M1
from mxshard.formats.recipe import Recipe
from mxshard.sources.spreading import hashed_uniform
from mxshard.tensors import reference
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import Master, local_part, own_indices
from mxshard.weights.starting_points import step_of

_MERGED_AT_ONCE = 1 << 22


class Update(NamedTuple):
    """It is `left @ right`, as a stack. Its sums are in FP64, so that they do not depend on the cut."""

    left: Tensor
    right: Tensor
    key: int  # of the draws


def gather_updates(
    bucket: Mapping[str, Master], adapters: Mapping[str, list[Adapter]], recipe: Recipe, device: torch.device
) -> dict[str, Update]:
    """Collective. That of each master which has adapters."""
    factors = {
        f"{name} {number} {side}": factor
        for name in bucket
        for number, adapter in enumerate(adapters.get(name, ()))
        for side, factor in (("a", adapter.a), ("b", adapter.b))
    }
    whole = iter(start_bucket(factors, dict.fromkeys(factors, torch.float32), recipe, device)().values())
    updates = {}
    for name in filter(adapters.__contains__, bucket):
        pairs = [adapter.factors(next(whole), next(whole), bucket[name].shape) for adapter in adapters[name]]
        left, right = torch.cat([pair[0] for pair in pairs], 2), torch.cat([pair[1] for pair in pairs], 1)
        updates[name] = Update(left, right, zlib.crc32(name.encode()))
    return updates


def in_fp32(master: Master, device: torch.device) -> Master:
    """A plain copy, cut as the master is."""
    values, local = master.values, local_part(master.values).detach()
    local = local.decoded() if isinstance(local, ByteBacked) else local
    local = local.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    if isinstance(values, DTensor):
        mesh, placements = values.device_mesh, values.placements
        local = DTensor.from_local(local, mesh, placements, shape=values.shape, stride=values.stride())
    return master._replace(values=local)


def merged(master: Master, update: Update, at_random: Recipe | None) -> Master:
    """A copy in FP32 with the update. Given a recipe of FP8, it is rounded at random to that."""
    left, right, key = update
    master = in_fp32(master, left.device)
    cut, values, stack_shape = master.cut, master.values, (len(left), left.shape[1], right.shape[2])
    held = [torch.arange(side, device=left.device) for side in stack_shape]  # this rank's indices in each dimension
    if isinstance(values, DTensor):
        held[-values.dim() :] = [own_indices(values, dim).to(left.device) for dim in range(values.dim())]
        left, right = left[held[0]][:, held[1]], right[held[0]][..., held[2]]
    rows, cols = left.shape[1], right.shape[2]
    rest, position = local_part(values).view(-1), cut.of_rank(cut.comm.rank).start if cut else 0
    while len(rest):
        (matrix, top), skipped = divmod(position // cols, rows), position % cols
        band = slice(top, top + _MERGED_AT_ONCE // cols + 1)
        change = (left[matrix, band] @ right[matrix]).float().view(-1)[skipped:][: len(rest)]
        part, rest, position = rest[: len(change)].add_(change), rest[len(change) :], position + len(change)
        if at_random:
            places = (held[0][matrix] * stack_shape[1] + held[1][band, None]) * stack_shape[2] + held[2]
            _round_at_random(part, hashed_uniform(places.view(-1)[skipped:][: len(part)], key), at_random)
    return master


def added_to_four_bits(plane: Plane, update: Update) -> Plane:
    """A whole plane with the update, rounded at random under the scales that it has. Its bytes are overwritten."""
    (left, right, key), (rows, cols), (height, width) = update, plane.shape[-2:], plane.format.block
    pairs, grid = (each.view(len(left), *each.shape[-2:]) for each in plane.bytes())
    band = _MERGED_AT_ONCE // cols + 1
    for matrix, top in itertools.product(range(len(left)), range(0, rows, band)):
        numbers, part = torch.arange(top, min(top + band, rows), device=left.device), pairs[matrix, top : top + band]
        global_scale = None if plane.global_scale is None else plane.global_scale.view(-1)[matrix]
        scales = reference.scale_values(grid[matrix, numbers // height], global_scale).repeat_interleave(width, 1)
        change = ((left[matrix, top : top + band] @ right[matrix]).float() / scales[:, :cols]).nan_to_num_(0, 0, 0)
        codes = reference.unpack_pairs(part, cols)
        values = reference.values_of(codes, E2M1) + change
        level = reference.e2m1_level(values.abs().clamp_(max=plane.format.largest))
        draws = hashed_uniform((matrix * rows + numbers[:, None]) * cols + torch.arange(cols, device=left.device), key)
        rounded = level.to(torch.uint8).add_(draws < level.frac()).add_(values.signbit(), alpha=8)
        part.copy_(reference.pack_pairs(rounded.where(change != 0, codes)))
    grid.masked_fill_(~(left.isfinite().all() & right.isfinite().all()), plane.format.nan_scale)
    return plane


def _round_at_random(values: Tensor, draws: Tensor, recipe: Recipe) -> None:
    """To as many bits as an element has, in place. The cast then keeps them, since its scales are powers of two."""
    step = step_of(recipe)
    rounded = ((values.view(torch.int32) + (draws * step).int()) & -step).view(torch.float32)
    values.copy_(rounded.where(values.isfinite(), values))
