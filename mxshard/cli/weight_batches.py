"""Casts whole weights a batch at a time. A batch is laid end to end and cut evenly across the ranks."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.cli.world import World
from mxshard.exporting.gathering import split_into_buckets
from mxshard.formats.ranges import clip_range
from mxshard.formats.recipe import Recipe
from mxshard.policy.fused_layers import scale_groups
from mxshard.runtime.checks import check_sides
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.shards import Shard
from mxshard.tensors.planes import MXTensor, quantize, shared_amax

Batch = dict[str, Tensor]

_PIECE = 1 << 22  # elements whose error is summed at a time


class Outcome(NamedTuple):
    """A batch once cast and gathered."""

    tensors: dict[str, MXTensor]
    errors: list[list[float]]  # [weights, planes] the norm of the error over the norm of the weight
    exchange_bytes: int
    gather_bytes: int
    cast_seconds: float
    gather_seconds: float


def elements(batch: Mapping[str, Tensor]) -> int:
    return sum(weight.numel() for weight in batch.values())


def quantized_bytes(batch: Batch, recipe: Recipe) -> int:
    return sum(format.nbytes(weight.shape) for weight in batch.values() for format in recipe.formats)


def groups_in(weights: Batch, recipe: Recipe | None) -> dict[str, str]:
    """The weights that share a global scale, as they would in training."""
    return scale_groups({name: weight.shape for name, weight in weights.items()}, recipe)


def split(weights: Batch, limit: int, recipe: Recipe | None = None) -> list[Batch]:
    """Runs of weights with at most `limit` elements. A weight that has more is not split, nor is a group."""
    for name, weight in weights.items():
        check_sides(name, weight.shape)
    return split_into_buckets(weights, limit, groups_in(weights, recipe))


def check_memory(batch: Batch, recipe: Recipe, world: World) -> None:
    """Refuses a batch that cannot fit: a rank's masters, three copies of the result, and one weight in FP32."""
    name = max(batch, key=lambda name: batch[name].numel())
    needed = 4 * elements(batch) // world.size + 3 * quantized_bytes(batch, recipe) + 4 * batch[name].numel()
    if world.device.type == "cuda":
        present = torch.cuda.get_device_properties(world.device).total_memory
    else:
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present // world.neighbours:
        fix = "lower --batch-elements" if len(batch) > 1 else "run fewer ranks on each device, or --exclude it"
        raise ValueError(
            f"the batch with {name} needs {needed / 1e9:.1f} GB on each rank, which has "
            f"{present / world.neighbours / 1e9:.1f} GB; {fix}"
        )


def cast(batch: Batch, recipe: Recipe, exchange: str, world: World) -> Outcome:
    shards = _read_share(batch, groups_in(batch, recipe), world)
    caster = ShardCaster(shards, recipe, exchange=exchange)
    start = _clock(world)
    caster.cast()
    middle = _clock(world)
    tensors = caster.gather()
    seconds = middle - start, _clock(world) - middle
    squares = torch.stack([_squares(shard, tensor, world) for shard, tensor in zip(shards, tensors, strict=True)])
    world.comm.sum(squares)
    errors = (squares[:, 1:] / squares[:, :1].clamp(min=1e-300)).sqrt().tolist()
    sent = caster.exchange_bytes, caster.gather_bytes * (world.size > 1)
    return Outcome(dict(zip(batch, tensors, strict=True)), errors, *sent, *seconds)


def verify(batch: Batch, tensors: Mapping[str, MXTensor], recipe: Recipe, device: torch.device) -> None:
    """Raises unless `tensors` hold the bytes of each weight cast uncut."""
    groups = groups_in(batch, recipe)
    for name, weight in batch.items():
        fused = [batch[other].to(device) for other in groups if groups[other] == groups.get(name)]
        uncut = quantize(weight.to(device), recipe, amax=shared_amax(fused, recipe) if fused else None)
        if difference := differs(tensors[name], uncut):
            raise ValueError(f"{name} is not exact: its {difference} differ from those of the uncut cast")


def differs(actual: MXTensor, expected: MXTensor) -> str | None:
    """Names the first part whose bytes are not the same."""
    for kind, plane in expected.planes.items():
        parts = zip(("data", "scales", "global scales"), actual.planes[kind].tensors(), plane.tensors(), strict=False)
        for part, ours, theirs in reversed(list(parts)):
            if not torch.equal(*(each.to(ours.device).reshape(-1).view(torch.uint8) for each in (ours, theirs))):
                return f"{kind} {part}"
    return None


def _read_share(batch: Batch, groups: Mapping[str, str], world: World) -> list[Shard]:
    start, stop = (elements(batch) * rank // world.size for rank in (world.rank, world.rank + 1))
    shards, origin = [], 0
    for name, weight in batch.items():
        own = clip_range(start, stop, origin, weight.numel())
        shards.append(
            Shard(weight.view(-1)[own].to(world.device, copy=True), weight.shape, own.start, groups.get(name))
        )
        origin += weight.numel()
    return shards


def _clock(world: World) -> float:
    """The time once this rank's device is idle."""
    if world.device.type == "cuda":
        torch.cuda.synchronize(world.device)
    return time.perf_counter()


def _squares(shard: Shard, tensor: MXTensor, world: World) -> Tensor:
    """Sums of squares over this rank's piece: of the weight, and then of each plane's error."""
    sums = torch.zeros(1 + len(tensor.planes), dtype=torch.float64, device=world.device)
    if shard.master is None or not shard.master.numel():
        return sums
    masters = shard.master.split(_PIECE)
    sums[0] = sum(master.double().square().sum() for master in masters)
    for index, plane in enumerate(tensor.planes.values(), 1):
        decoded = plane.dequantize().view(-1)[shard.offset :][: shard.master.numel()].split(_PIECE)
        sums[index] = sum(
            (ours - master).double().square().sum() for ours, master in zip(decoded, masters, strict=True)
        )
        del decoded
    return sums
