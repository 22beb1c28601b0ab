"""Merging LoRA adapters into copies of the masters, where those lie, or into gathered planes.

Rounding to nearest keeps a small change only on average, over weights that lie anywhere in their rounding intervals.
A quantized base lies in their middles, and would round back. So it is rounded at random instead, up or down by how near
it is. A base of 16 bits has ties, which any change would flip, so it is first spread over its own rounding intervals.
The draws are a hash of each element's place, so they depend on neither the cut nor the call.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from mxshard.exporting.gathering import start_bucket
from mxshard.exporting.models.peft_models import Adapter
from mxshard.formats.format import Format
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.tensors import reference
from mxshard.tensors.block_fp8 import SIDE
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import Master, local_part, max_over_ranks, own_indices
from mxshard.weights.starts.samples import step_of
from mxshard.weights.starts.spreading import hashed_uniform

_MERGED_AT_ONCE = 1 << 22
_BF16_STEP = 1 << 16  # from one value to the next, in the bits of a float32
_FP16_STEP = 1 << 13


class Update(NamedTuple):
    """It is `left @ right`, as a stack. Its sums are in FP64, so that they do not depend on the cut."""

    left: Tensor
    right: Tensor
    key: int  # of the draws


class Band(NamedTuple):
    """Some rows of one matrix of a whole plane, in whole blocks."""

    plane: Plane
    matrix: int
    rows: slice
    start: int  # of its elements, in the flattened weight

    def change(self, update: Update) -> Tensor:
        return (update.left[self.matrix, self.rows] @ update.right[self.matrix]).float()

    def places(self) -> Tensor:
        """That of each element, in the flattened weight."""
        shape = self.plane.shape
        return torch.arange(self.start, self.start + shape.numel(), device=self.plane.data.device).view(shape)


def as_its_bytes_lie(plane: Plane, update: Update | None) -> tuple[Plane, Update | None]:
    """Both for a plane that is not transposed, and has one global scale for each matrix. `shaped_like` undoes it."""
    if plane.is_transposed:
        plane, update = plane.transposed(), update and Update(update.right.mT, update.left.mT, update.key)
    if plane.global_scale is not None and plane.global_scale.dim() > plane.data.dim() - 2:
        parts = plane.global_scale.shape[-1]
        codes, scales = (each.unflatten(-2, (parts, -1)) for each in plane.bytes())
        plane = Plane.of_bytes(codes, scales, plane.format, plane.global_scale)
        if update:
            left = update.left.unflatten(1, (parts, -1)).flatten(0, 1)
            update = Update(left, update.right.repeat_interleave(parts, 0), update.key)
    return plane, update


def shaped_like(plane: Plane, original: Plane) -> Plane:
    if plane.data.dim() > original.data.dim():
        codes, scales = (each.flatten(-3, -2) for each in plane.bytes())
        plane = Plane.of_bytes(codes, scales, plane.format, plane.global_scale)
    return plane.transposed() if original.is_transposed else plane


def bands_of(plane: Plane) -> Iterator[Band]:
    rows, cols = plane.shape[-2:]
    codes, grid = (each.view(-1, *each.shape[-2:]) for each in plane.bytes())
    height, block_height = round_up(_MERGED_AT_ONCE // cols + 1, SIDE), plane.format.block[0]
    for matrix in range(len(codes)):
        global_scale = None if plane.global_scale is None else plane.global_scale.view(-1)[matrix]
        for top in range(0, rows, height):
            own = slice(top, top + height)
            scales = grid[matrix, top // block_height : own.stop // block_height]
            part = Plane.of_bytes(codes[matrix, own], scales, plane.format, global_scale, cols)
            yield Band(part, matrix, own, (matrix * rows + top) * cols)


def joined(bands: list[tuple[Tensor, Tensor]], shape: torch.Size, format: Format, global_scale: Tensor | None) -> Plane:
    """A whole plane, from the codes and the scales of each band."""
    codes, scales = map(torch.cat, zip(*bands, strict=True))
    codes, scales = codes.view(format.code_shape(shape)), scales.view(format.scale_shape(shape))
    return Plane.of_bytes(codes, scales, format, global_scale, shape[-1])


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


def steps_of_16_bits(masters: Mapping[str, Master], device: torch.device) -> dict[str, int]:
    """Collective. For each master whose values are all BF16's, or all FP16's: the step between those, in FP32 bits."""
    is_finer = {}
    for name, master in masters.items():
        bits = local_part(master.values).detach().float().view(torch.int32)
        is_finer[name] = torch.stack([(bits & (step - 1)).any() for step in (_BF16_STEP, _FP16_STEP)]).int().to(device)
    found = {name: flags.tolist() for name, flags in max_over_ranks(is_finer, masters).items()}
    return {
        name: _FP16_STEP if finer_than_bf16 else _BF16_STEP
        for name, (finer_than_bf16, finer_than_fp16) in found.items()
        if not finer_than_fp16
    }


def merged(master: Master, update: Update, recipe: Recipe, at_random: bool = False, step: int | None = None) -> Master:
    """A copy in FP32 with the update, for a cast with `recipe`.

    Args:
        at_random: Rounds it at random to that recipe, which is of FP8.
        step: That of `steps_of_16_bits`, over which the base is spread.
    """
    left, right, key = update
    master = in_fp32(master, left.device)
    values, stack_shape = master.values, (len(left), left.shape[1], right.shape[2])
    held = [torch.arange(side, device=left.device) for side in stack_shape]  # this rank's indices in each dimension
    if isinstance(values, DTensor):
        held[-values.dim() :] = [own_indices(values, dim).to(left.device) for dim in range(values.dim())]
        left, right = left[held[0]][:, held[1]], right[held[0]][..., held[2]]
    rows, cols = left.shape[1], right.shape[2]
    rest = local_part(values).view(-1)
    position = master.own_range().start
    while len(rest):
        row, skipped = divmod(position, cols)
        matrix, top = divmod(row, rows)
        band = slice(top, top + _MERGED_AT_ONCE // cols + 1)
        change = (left[matrix, band] @ right[matrix]).float().view(-1)[skipped:][: len(rest)]
        part, rest = rest[: len(change)], rest[len(change) :]
        position += len(change)
        if not (at_random or step):
            part.add_(change)
            continue
        places = (held[0][matrix] * stack_shape[1] + held[1][band, None]) * stack_shape[2] + held[2]
        draws = hashed_uniform(places.view(-1)[skipped:][: len(part)], key)
        if step:
            part.copy_(_spread(part, draws, step, recipe).add_(change).where(change != 0, part))
        else:
            _round_at_random(part.add_(change), draws, recipe)
    return master


def added_in_fp8(plane: Plane, update: Update | None, recipe: Recipe) -> Plane:
    """The cast of a whole plane's values with the update, rounded at random. `recipe` has one plane, of FP8."""
    bands = []
    for band in bands_of(plane):
        values = band.plane.dequantize()
        if update:
            _round_at_random(values.add_(band.change(update)), hashed_uniform(band.places(), update.key), recipe)
        bands.append(quantize(values, recipe).planes[recipe.planes[0]].bytes())
    return joined(bands, plane.shape, recipe.format, None)


def added_under_its_scales(plane: Plane, update: Update) -> Plane:
    """For a checkpoint's own FP8, of which a new cast would choose other scales. Elements are rounded at random.

    A block that outgrows its scale gets one that is larger by a power of two, which moves no element off its value.
    """
    format, bands = plane.format, []
    block = (SIDE, SIDE) if format.has_float_scales else format.block
    repeats = block[0] // format.block[0], block[1] // format.block[1]
    for band in bands_of(plane):
        (codes, grid), (rows, cols) = band.plane.bytes(), band.plane.shape
        scales = reference.scale_values(grid[:: repeats[0], :: repeats[1]], None).double()[:, None, :, None]
        elements = in_blocks(reference.values_of(codes, format.element), block).double()
        change = in_blocks(band.change(update), block)
        values = elements * scales + change
        needed = values.abs().amax((1, 3), keepdim=True) / format.largest
        grown = torch.where(scales > 0, scales * (needed / scales).log2().ceil().clamp(min=0).exp2().round(), needed)
        is_kept = (change == 0) & (grown == scales)
        elements = (
            elements.where(is_kept, (values / grown).nan_to_num(0)).flatten(2).flatten(0, 1)[:rows, :cols].float()
        )
        _round_at_random(elements, hashed_uniform(band.places(), update.key), SQUARE)
        grown = grown[:, 0, :, 0].float().repeat_interleave(repeats[0], 0).repeat_interleave(repeats[1], 1)
        grown = grown if format.has_float_scales else (grown.view(torch.int32) >> 23).to(torch.uint8)
        bands.append((reference.encode(elements, format.element), grown[: grid.shape[0], : grid.shape[1]]))
    return joined(bands, plane.shape, format, None)


def in_blocks(x: Tensor, block: tuple[int, int]) -> Tensor:
    """A matrix as [rows of blocks, height, columns of blocks, width], padded with zeros."""
    height, width = block
    x = pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return x.view(-1, height, x.shape[1] // width, width)


def _spread(values: Tensor, draws: Tensor, step: int, recipe: Recipe) -> Tensor:
    """Each moves by up to half a `step`. Its cast stays, since a tie moves to the side that it rounds to."""
    bits, fp8_step = values.view(torch.int32), step_of(recipe)
    shift = ((draws - 0.5) * step).int()
    is_tie = bits & (fp8_step - 1) == fp8_step // 2
    shift = torch.where(is_tie, torch.where(bits & fp8_step != 0, shift.abs(), -shift.abs()), shift)
    return (bits + shift).view(torch.float32).where(values != 0, values)


def _round_at_random(values: Tensor, draws: Tensor, recipe: Recipe) -> None:
    """To as many bits as an element has, in place. The cast then keeps them, since its scales are powers of two."""
    step = step_of(recipe)
    rounded = ((values.view(torch.int32) + (draws * step).int()) & -step).view(torch.float32)
    values.copy_(rounded.where(values.isfinite(), values))
