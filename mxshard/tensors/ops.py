"""Whole-tensor casts as torch operators, each dispatched to Triton or to the torch path. Callers check arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.format import E4M3, E8M0, FORMATS, Format, PlanePart, format_with
from mxshard.formats.recipe import NVFP4, Recipe
from mxshard.kernels import amax as amax_kernel
from mxshard.kernels import cast as cast_kernel
from mxshard.kernels import dequantize as dequantize_kernel
from mxshard.kernels import global_scales as global_scales_kernel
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
        flat = [each._replace(data=each.data.view(-1), grid=each.grid.flatten(0, -2)) for each in targets]
        reference.cast(shard.view(-1), stack, start, flat, recipe, measure=measure, write=True)


def raise_amax(shard: Tensor, stack: Stack, start: int, recipe: Recipe, amax: Tensor) -> None:
    """Raises each matrix's amax, which is the int32 bits of a float32, to that of a flat shard."""
    if shard.numel():
        (amax_kernel if uses_triton(shard.device) else reference).raise_amax(shard, stack, start, recipe, amax)


def fill_global_scales(amax: Tensor, out: Tensor) -> None:
    """From the first entries of a flat `amax`, which may be float32 or its bits."""
    if uses_triton(out.device):
        global_scales_kernel.fill(amax, out)
    else:
        out.view(-1).copy_(reference.global_scales(amax[: out.numel()].view(torch.float32)))


def decode_into(data: Tensor, scales: Tensor, global_scale: Tensor | None, out: Tensor, format: Format) -> None:
    """Decodes the contiguous bytes of a whole plane into `out`, which has its shape."""
    if not out.numel():
        return
    if global_scale is not None and global_scale.dim() > out.dim() - 2:  # each part of a matrix has its own
        out = out.view(*global_scale.shape, -1, out.shape[-1])
    device = out.device
    with profiled("decode"):
        if uses_triton(device):
            skews = data.data_ptr() % 16, out.data_ptr() % 16
            dequantize_kernel.prepare(out.shape, format, device, out.dtype, skews)(data, scales, global_scale, out)
        else:
            stack = Stack.of(out.shape)
            of_the_stack = None if global_scale is None else global_scale.view(-1)
            source = PlanePart(format, data.view(-1), scales.view(stack.grid(format.block)), 0, of_the_stack)
            reference.decode(source, stack, out.view(-1))


@operator(lambda x, _: x.new_empty(x.shape[:-2], dtype=torch.float32))
def matrix_amax(x: Tensor, round_through: torch.dtype | None) -> Tensor:
    amax = torch.zeros(x.shape[:-2], dtype=torch.float32, device=x.device)
    recipe = recipe_of(NVFP4.planes, NVFP4.element, NVFP4.rounding, round_through, NVFP4.scale)
    raise_amax(x.view(-1), Stack.of(x.shape), 0, recipe, amax.view(-1).view(torch.int32))
    return amax


@operator(torch.empty_like)
def global_scales(amax: Tensor) -> Tensor:
    fill_global_scales(amax.view(-1), out := torch.empty_like(amax))
    return out


def _empty_planes(
    x: Tensor, planes: str, element: torch.dtype, rounding: str, through: object, global_scale: Tensor | None = None
) -> list[Tensor]:
    outputs = []
    shape = tuple(x.shape)
    device = x.device
    for kind in planes.split(","):
        format = FORMATS[kind, element, global_scale is not None]
        outputs.append(torch.empty(*format.code_shape(shape), dtype=torch.uint8, device=device))
        outputs.append(torch.empty(*format.scale_shape(shape), dtype=torch.uint8, device=device))
    return outputs


@operator(_empty_planes)
def quantize(
    x: Tensor,
    planes: str,
    element: torch.dtype,
    rounding: str,
    round_through: torch.dtype | None,
    global_scale: Tensor | None = None,
) -> list[Tensor]:
    """Data and scale bytes of each of the comma-separated planes in turn. With a `global_scale`, those of NVFP4."""
    scale, of_the_stack = (E8M0, None) if global_scale is None else (E4M3, global_scale.view(-1))
    recipe = recipe_of(tuple(planes.split(",")), element, rounding, round_through, scale)
    outputs = _empty_planes(x, planes, element, rounding, round_through, global_scale)
    parts = zip(recipe.formats, outputs[::2], outputs[1::2], strict=True)
    cast_shard(x, Stack.of(x.shape), 0, [PlanePart(*each, 0, of_the_stack) for each in parts], recipe, measure=True)
    return outputs


def _empty_values(
    data: Tensor, scales: Tensor, plane: str, element: torch.dtype, dtype: torch.dtype, cols: int | None = None, *_: Any
) -> Tensor:
    return data.new_empty(data.shape if cols is None else (*data.shape[:-1], cols), dtype=dtype)


def _decode(
    data: Tensor,
    scales: Tensor,
    plane: str,
    element: torch.dtype,
    dtype: torch.dtype,
    cols: int | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """Four bits need `cols`, the length of a row."""
    out = _empty_values(data, scales, plane, element, dtype, cols)
    decode_into(data, scales, global_scale, out, format_with(plane, element, scales, global_scale))
    return out


dequantize = operator(_empty_values, name="dequantize")(_decode)
# The compiler would merge two equal operators, and keep the forward pass's result for the backward pass.
dequantize_again = operator(_empty_values, name="dequantize_again")(_decode)
