"""Rowwise MXFP8 of a whole tensor, laid out for a GEMM as FlashInfer lays it out."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.blocks import padded_shape
from mxshard.formats.format import ELEMENTS, ROW_BLOCK, ROW_FORMAT
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import Recipe
from mxshard.kernels import rows as rows_kernel
from mxshard.runtime.checks import check_dtype, check_fp8_recipe, check_int, check_sides, check_tensor
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import ops
from mxshard.tensors.scale_layouts import swizzle, unswizzle

ROWWISE = Recipe(planes=("rowwise",))


def _is_swizzled(layout: Any) -> bool:
    if layout not in ("swizzled", "linear"):
        raise ValueError(f"layout must be 'swizzled' or 'linear'; got {layout!r}")
    return layout == "swizzled"


def _scale_count(rows: int, cols: int, swizzled: bool) -> int:
    height, width = padded_shape(rows, cols // ROW_BLOCK, "rowwise") if swizzled else (rows, cols // ROW_BLOCK)
    return height * width


def _empty_rows(x: Tensor, alignment: int, swizzled: bool, *_: Any) -> tuple[Tensor, Tensor]:
    *stack, cols = x.shape
    rows, cols = math.prod(stack), round_up(cols, alignment)
    data = torch.empty(rows, cols, dtype=torch.uint8, device=x.device)
    return data, data.new_empty(_scale_count(rows, cols, swizzled))


@operator(_empty_rows)
def _quantize_rows(
    x: Tensor, alignment: int, swizzled: bool, element: torch.dtype, rounding: str, round_through: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    if uses_triton(x.device):
        data, scales = _empty_rows(x, alignment, swizzled)
        recipe = ops.recipe_of(ROWWISE.planes, element, rounding, round_through)
        rows_kernel.quantize(x, data, scales, recipe, swizzled)
        return data, scales
    matrix = x.flatten(0, -2)
    short = -x.shape[-1] % alignment
    data, grid = ops.quantize(pad(matrix, (0, short)) if short else matrix, "rowwise", element, rounding, round_through)
    return data, swizzle(grid) if swizzled else grid.view(-1)


@operator(lambda data, scales, swizzled, element, dtype: data.new_empty(data.shape, dtype=dtype))
def _dequantize_rows(data: Tensor, scales: Tensor, swizzled: bool, element: torch.dtype, dtype: torch.dtype) -> Tensor:
    if uses_triton(data.device):
        out = torch.empty_like(data, dtype=dtype, memory_format=torch.contiguous_format)
        rows_kernel.dequantize(data, scales, out, ops.recipe_of(ROWWISE.planes, element), swizzled)
        return out
    grid = unswizzle(scales, data.shape[0], data.shape[1] // ROW_BLOCK) if swizzled else scales
    return ops.dequantize(data, grid, "rowwise", element, dtype)


def quantize_rows(
    x: Tensor, alignment: int = ROW_BLOCK, layout: str = "swizzled", recipe: Recipe = ROWWISE
) -> tuple[Tensor, Tensor]:
    """Casts a contiguous tensor, flattened to [M, K], to MXFP8 with 1×32 blocks.

    Scale byte 0 means 2^-127, where FlashInfer's host code flushes the block. With B blocks in a padded row, block c of
    row r has its scale at:

        linear     r * B + c
        swizzled   (r // 128 * ceil(B / 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4

    Args:
        alignment: A multiple of 32. Rows are padded with zeros to a multiple of it.
        layout: "linear" stores scales row by row; "swizzled" pads them to 128×4 tiles in a GEMM's order.
        recipe: The element and the rounding. Its planes must be `("rowwise",)`.

    Returns:
        FP8 data of shape [M, padded K], and flat `float8_e8m0fnu` scales.
    """
    check_tensor("x", x, meta=True)
    shape = x.shape
    check_sides("x", shape)
    alignment = check_int("alignment", alignment, ROW_BLOCK)
    if alignment % ROW_BLOCK:
        raise ValueError(f"alignment must be a multiple of {ROW_BLOCK}; got {alignment}")
    check_sides("a row of x, padded to alignment,", (1, round_up(shape[-1], alignment)))
    check_fp8_recipe(recipe)
    if recipe.planes != ROWWISE.planes:
        raise ValueError(f"recipe has planes {recipe.planes}; use planes=('rowwise',), or call mxshard.quantize")
    swizzled = _is_swizzled(layout)
    data, scales = _quantize_rows(x, alignment, swizzled, recipe.element, recipe.rounding, recipe.round_through)
    return data.view(recipe.element), scales.view(ROW_FORMAT.scale)


def dequantize_rows(
    data: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32, layout: str = "swizzled"
) -> Tensor:
    """Decodes what `quantize_rows` made with the same `layout`, to [M, padded K]. Scales may also be uint8."""
    check_tensor("data", data, ELEMENTS, meta=True)
    shape = data.shape
    if len(shape) != 2 or shape[1] % ROW_BLOCK:
        raise ValueError(
            f"data has shape {tuple(shape)}; pass a matrix whose rows are padded to a multiple of {ROW_BLOCK}"
        )
    check_sides("data", shape)
    check_tensor("scales", scales, (ROW_FORMAT.scale, torch.uint8), data.device, meta=True)
    check_dtype("the result", dtype)
    swizzled = _is_swizzled(layout)
    if scales.shape != (count := _scale_count(shape[0], shape[1], swizzled),):
        raise ValueError(
            f"scales has shape {tuple(scales.shape)}; {layout} scales for data of shape {tuple(shape)} have shape "
            f"({count},). Pass flat scales, and the layout that they were made with."
        )
    return _dequantize_rows(data.view(torch.uint8), scales.view(torch.uint8), swizzled, data.dtype, dtype)
