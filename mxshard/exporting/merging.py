"""Merging LoRA adapters into copies of the masters, where those lie.

Rounding to nearest keeps a small change only on average, over weights that lie anywhere in their rounding intervals.
A base that was quantized before lies in their middles, and would round back. So it is rounded at random instead, up or
down by how near it is. The draws are a hash of each element's place, so they depend on neither the cut nor the call.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.exporting.gathering import start_bucket
from mxshard.exporting.models.peft_models import Adapter
from mxshard.formats.recipe import Recipe
from mxshard.sources.spreading import hashed_uniform
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import Master, MasterView, local_part, own_indices
from mxshard.weights.starting_points import step_of

_MERGED_AT_ONCE = 1 << 22
_SAMPLES = 4096  # of each master
_MOST_WEIGHTS = 1024  # of a model, that are examined for an update which would be lost
_MOST_CROWDING = 0.075  # the mean cosine of the places; about half the share of an update that is lost


def _places_between_elements(masters: Iterable[Tensor], recipe: Recipe) -> list[Tensor]:
    """For a sample of the nonzero values of each master on this rank: from 0, on an FP8 value, up to 1."""
    parts, step = [local_part(master).detach().reshape(-1) for master in masters], step_of(recipe)
    parts = [part[:: len(part) // _SAMPLES | 1][:_SAMPLES].to(parts[0].device, torch.float32) for part in parts]
    samples = torch.cat(parts).cpu().split([len(part) for part in parts]) if parts else ()  # one wait for the device
    return [(sample[sample.abs() > 0].view(torch.int32) & (step - 1)) / step for sample in samples]


def check_that_no_update_rounds_back(masters: Mapping[str, Tensor], recipe: Recipe) -> None:
    """Refuses weights that crowd around FP8's values without being on them. Those would round back."""
    names = sorted(masters, key=lambda name: zlib.crc32(name.encode()))[:_MOST_WEIGHTS]
    places = zip(names, _places_between_elements(map(masters.__getitem__, names), recipe), strict=True)
    # Few values may lie anywhere, as the 8 of FP8 do under a scale that is no power of two. BF16 has 16 places.
    moved = {name: torch.cos(2 * math.pi * each) for name, each in places if len(each.unique()) >= 12}
    pooled = torch.cat([torch.zeros(0, device="cpu"), *moved.values()])
    if len(pooled) >= _SAMPLES and pooled.mean() > _MOST_CROWDING:
        raise ValueError(
            f"{max(moved, key=lambda name: float(moved[name].mean()))} and others are quantized weights with a small "
            "update, which a cast would round away. With LoRA, pass the PEFT model to mxshard.export in place of "
            "merging it. For a full fine-tune, call mxshard.spread_masters before it. Or serve this model in BF16. "
            "If training saw the cast of these weights, export its source, or give the cast --accept-rounding."
        )


def quantized_before(masters: Mapping[str, Master], recipe: Recipe, view: MasterView) -> set[str]:
    """Collective. The masters whose values are all FP8's, on every rank."""
    plain = {name: master.values for name, master in masters.items() if not master.is_held_as_bytes}
    places = zip(plain, _places_between_elements(plain.values(), recipe), strict=True)
    others = {name for name, each in places if each.any()}
    for comm in view.comms:
        others = others.union(*comm.share(others, view.device))
    return masters.keys() - others


@torch.no_grad()
def merge(
    bucket: Mapping[str, Master],
    adapters: Mapping[str, list[Adapter]],
    rounded_at_random: Collection[str],
    recipe: Recipe,
    device: torch.device,
) -> dict[str, Master]:
    """Collective. The bucket, with an FP32 copy in place of each master that has adapters. Only those are gathered."""
    factors = {
        f"{name} {number} {side}": factor
        for name in bucket
        for number, adapter in enumerate(adapters.get(name, ()))
        for side, factor in (("a", adapter.a), ("b", adapter.b))
    }
    whole = iter(start_bucket(factors, dict.fromkeys(factors, torch.float32), recipe, device)().values())
    merged = dict(bucket)
    for name in filter(adapters.__contains__, bucket):
        pairs = [adapter.factors(next(whole), next(whole), bucket[name].shape) for adapter in adapters[name]]
        left, right = torch.cat([pair[0] for pair in pairs], 2), torch.cat([pair[1] for pair in pairs], 1)
        key = zlib.crc32(name.encode()) if name in rounded_at_random else None
        merged[name] = _merged(bucket[name], left, right, key, recipe)
    return merged


def _merged(master: Master, left: Tensor, right: Tensor, key: int | None, recipe: Recipe) -> Master:
    """`left @ right` is the update, as a stack. Its sums are in FP64, so that they do not depend on the cut."""
    cut, values, stack_shape = master.cut, master.values, (len(left), left.shape[1], right.shape[2])
    local = local_part(values).detach()
    local = local.decoded() if isinstance(local, ByteBacked) else local
    local = local.to(left.device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    held = [torch.arange(side, device=left.device) for side in stack_shape]  # this rank's indices in each dimension
    if isinstance(values, DTensor):
        held[-values.dim() :] = [own_indices(values, dim).to(left.device) for dim in range(values.dim())]
        left, right = left[held[0]][:, held[1]], right[held[0]][..., held[2]]
    rows, cols = left.shape[1], right.shape[2]
    rest, position = local.view(-1), cut.of_rank(cut.comm.rank).start if cut else 0
    while len(rest):
        (matrix, top), skipped = divmod(position // cols, rows), position % cols
        band = slice(top, top + _MERGED_AT_ONCE // cols + 1)
        update = (left[matrix, band] @ right[matrix]).float().view(-1)[skipped:][: len(rest)]
        part, rest, position = rest[: len(update)].add_(update), rest[len(update) :], position + len(update)
        if key is not None:
            places = (held[0][matrix] * stack_shape[1] + held[1][band, None]) * stack_shape[2] + held[2]
            _round_at_random(part, hashed_uniform(places.view(-1)[skipped:][: len(part)], key), recipe)
    if isinstance(values, DTensor):
        mesh, placements = values.device_mesh, values.placements
        local = DTensor.from_local(local, mesh, placements, shape=values.shape, stride=values.stride())
    return master._replace(values=local)


def _round_at_random(values: Tensor, draws: Tensor, recipe: Recipe) -> None:
    """To as many bits as an element has, in place. The cast then keeps them, since its scales are powers of two."""
    step = step_of(recipe)
    rounded = ((values.view(torch.int32) + (draws * step).int()) & -step).view(torch.float32)
    values.copy_(rounded.where(values.isfinite(), values))
