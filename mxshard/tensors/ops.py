"""Whole-tensor MXFP8 as torch operators, each dispatched to Triton or to the torch path. Callers check arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.blocks import Stack, scale_shape
from mxshard.formats.plane_part import PlanePart
from mxshard.formats.recipe import BLOCKS, Recipe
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
        flat = [PlanePart(plane, data.view(-1), grid.flatten(0, -2)) for plane, data, grid, _ in targets]
        reference.cast(shard.view(-1), stack, start, flat, recipe, measure=measure, write=True)


def decode_into(data: Tensor, scales: Tensor, out: Tensor, plane: str, element: torch.dtype) -> None:
    """Decodes the contiguous bytes of a whole plane into `out`, which has its shape."""
    if not out.numel():
        return
    with profiled("decode"):
        if uses_triton(out.device):
            skews = data.data_ptr() % 16, out.data_ptr() % 16
            dequantize_kernel.prepare(out.shape, plane, element, out.device, out.dtype, skews)(data, scales, out)
        else:
            stack = Stack.of(out.shape)
            source = PlanePart(plane, data.view(-1), scales.view(stack.grid(BLOCKS[plane])))
            reference.decode(source, element, stack, 0, out.view(-1))


def _empty_planes(x: Tensor, planes: str, *_: Any, **__: Any) -> list[Tensor]:
    outputs, shape = [], tuple(x.shape)
    for plane in planes.split(","):
        outputs.append(torch.empty(*shape, dtype=torch.uint8, device=x.device))
        outputs.append(torch.empty(*scale_shape(shape, BLOCKS[plane]), dtype=torch.uint8, device=x.device))
    return outputs


@operator(_empty_planes)
def quantize(
    x: Tensor, planes: str, element: torch.dtype, rounding: str, round_through: torch.dtype | None
) -> list[Tensor]:
    """Data and scale bytes of each of the comma-separated planes in turn."""
    recipe = recipe_of(tuple(planes.split(",")), element, rounding, round_through)
    outputs = _empty_planes(x, planes)
    targets = list(map(PlanePart, recipe.planes, outputs[::2], outputs[1::2]))
    cast_shard(x, Stack.of(x.shape), 0, targets, recipe, measure=True)
    return outputs


@operator(lambda data, scales, plane, element, dtype: data.new_empty(data.shape, dtype=dtype))
def dequantize(data: Tensor, scales: Tensor, plane: str, element: torch.dtype, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    decode_into(data, scales, out, plane, element)
    return out
