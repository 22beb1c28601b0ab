"""Whole-tensor MXFP8 as torch operators, each dispatched to Triton or to the torch path. Callers check arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.format import FORMATS, Format, PlanePart
from mxshard.formats.recipe import Recipe
from mxshard.kernels import cast as cast_kernel
from mxshard.kernels import dequantize as dequantize_kernel
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.runtime.profiling import profiled
from mxshard.tensors import reference

recipe_of = functools.cache(Recipe)


def cast_shard(
    shard: Tensor, stack: Stack, start: int, targets: Sequence[PlanePart], recipe: Recipe, *, measure: bool
) -> None:
    if not shard.numel():
        return
    if uses_triton(shard.device):
        cast_kernel.cast(shard, stack, start, targets, recipe, measure=measure)
    else:
        flat = [PlanePart(format, data.view(-1), grid.flatten(0, -2)) for format, data, grid, _ in targets]
        reference.cast(shard.view(-1), stack, start, flat, recipe, measure=measure, write=True)


def decode_into(data: Tensor, scales: Tensor, out: Tensor, plane: str, element: torch.dtype) -> None:
    """Decodes the contiguous bytes of a whole plane into `out`, which has its shape."""
    if not out.numel():
        return
    device = out.device
    with profiled("decode"):
        if uses_triton(device):
            skews = data.data_ptr() % 16, out.data_ptr() % 16
            dequantize_kernel.prepare(out.shape, plane, element, device, out.dtype, skews)(data, scales, out)
        else:
            stack, format = Stack.of(out.shape), FORMATS[plane, element]
            source = PlanePart(format, data.view(-1), scales.view(stack.grid(format.block)))
            reference.decode(source, stack, out.view(-1))


def _empty_planes(x: Tensor, formats: Sequence[Format]) -> list[Tensor]:
    outputs, shape, device = [], tuple(x.shape), x.device
    for format in formats:
        outputs.append(torch.empty(*shape, dtype=torch.uint8, device=device))
        outputs.append(torch.empty(*format.scale_shape(shape), dtype=torch.uint8, device=device))
    return outputs


@operator(lambda x, planes, element, *_: _empty_planes(x, [FORMATS[kind, element] for kind in planes.split(",")]))
def quantize(
    x: Tensor, planes: str, element: torch.dtype, rounding: str, round_through: torch.dtype | None
) -> list[Tensor]:
    """Data and scale bytes of each of the comma-separated planes in turn."""
    recipe = recipe_of(tuple(planes.split(",")), element, rounding, round_through)
    formats = recipe.formats
    outputs = _empty_planes(x, formats)
    targets = list(map(PlanePart, formats, outputs[::2], outputs[1::2]))
    cast_shard(x, Stack.of(x.shape), 0, targets, recipe, measure=True)
    return outputs


@operator(lambda data, scales, plane, element, dtype: data.new_empty(data.shape, dtype=dtype))
def dequantize(data: Tensor, scales: Tensor, plane: str, element: torch.dtype, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    decode_into(data, scales, out, plane, element)
    return out
