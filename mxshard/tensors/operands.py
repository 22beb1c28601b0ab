"""FP8 GEMMs with one scale for each operand, as Hopper and Ada have them. On the CPU, the same numbers in torch.

An operand is FP8 bytes, [outer, summed], with a float32 scale. The GEMM needs the summed side padded to a multiple of
16, and the outer side too on the right. Each function is an operator, which the compiler leaves whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import DEFAULT
from mxshard.kernels import operands as operands_kernel
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import reference
from mxshard.tensors.ops import recipe_of
from mxshard.tensors.per_tensor import scale_for

E4M3 = torch.float8_e4m3fn


def _empty_operands(
    x: Tensor, amax: Tensor, element: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, cols = x.shape
    return (
        x.new_empty((rows, round_up(cols, 16)) if plain else (0,), dtype=torch.uint8),
        x.new_empty((round_up(cols, 16), round_up(rows, 16)) if transposed else (0,), dtype=torch.uint8),
        x.new_empty((), dtype=torch.float32),
    )


def _padded(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % 16, 0, -x.shape[0] % 16))


@operator(_empty_operands)
def cast_operand(
    x: Tensor, amax: Tensor, element: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """A contiguous matrix, cast as by `quantize_per_tensor`: as it is, transposed, and the scale that decodes both.

    An orientation that is not asked for comes back empty.
    """
    as_is, turned, scale_inv = _empty_operands(x, amax, element, plain, transposed)
    if uses_triton(x.device):
        outputs = as_is if plain else None, turned if transposed else None
        operands_kernel.cast(x, amax, scale_inv, *outputs, recipe_of(DEFAULT.planes, element))
        return as_is, turned, scale_inv
    scale = scale_for(amax, element)
    codes = reference.encode(_padded(x).float() * scale, element)
    if plain:
        as_is.copy_(codes[: len(x)])
    if transposed:
        turned.copy_(codes.T)
    return as_is, turned, scale.reciprocal()


def shift_plane(data: Tensor, scales: Tensor, largest: Tensor, transpose: bool) -> tuple[Tensor, Tensor]:
    """The bytes of a square E4M3 plane as an operand, all under its `largest` scale.

    Scales are powers of two, so an element keeps its value unless it falls below E4M3's normal range.
    """
    check_tensor("the weight", data, (torch.uint8,))
    if uses_triton(data.device):
        rows, cols = round_up(data.shape[0], 16), round_up(data.shape[1], 16)
        out, scale = (
            data.new_empty((cols, rows) if transpose else (rows, cols)),
            data.new_empty((), dtype=torch.float32),
        )
        operands_kernel.shift(data, scales, largest, scale, out, transpose)
        return out, scale
    factors = torch.exp2((scales.int() - largest).float())
    factors = factors.repeat_interleave(32, 0).repeat_interleave(32, 1)[: data.shape[0], : data.shape[1]]
    codes = reference.encode(_padded(data.view(E4M3).float() * factors), E4M3)
    return codes.T.contiguous() if transpose else codes, reference.powers_of_two(largest.to(torch.uint8))


def _multiply(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """`a @ b.T + bias` of FP8 matrices. `fast` lets the tensor cores keep their own, shorter, running sums."""
    if a.is_cuda:
        fused_bias = bias if dtype != torch.float32 else None  # cuBLAS has none for an FP32 result
        # `F.scaled_mm` ends in the same GEMM, and adds host time.
        product = torch._scaled_mm(a, b.t(), a_scale, b_scale, fused_bias, out_dtype=dtype, use_fast_accum=fast)
        return product if bias is fused_bias else product.add_(bias)  # type: ignore[arg-type]
    with torch.autocast("cpu", enabled=False):
        product = torch.mm(a.float(), b.float().T).mul_(a_scale).mul_(b_scale)
    return (product if bias is None else product.add_(bias)).to(dtype)


def unpadded(product: Tensor, rows: int, cols: int) -> Tensor:
    if product.shape == (rows, cols):
        return product
    return product[:rows, :cols].clone(memory_format=torch.contiguous_format)


def _empty_weight_product(
    a: Tensor,
    a_scale: Tensor,
    element: torch.dtype,
    data: Tensor,
    scales: Tensor,
    largest: Tensor,
    summed_dim: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    return a.new_empty((a.shape[0], data.shape[1 - summed_dim]), dtype=dtype)


# The shift is inside the operator so that a compiled forward pass cannot make the backward pass's copy, and keep it.
@operator(_empty_weight_product)
def multiply_by_plane(
    a: Tensor,
    a_scale: Tensor,
    element: torch.dtype,
    data: Tensor,
    scales: Tensor,
    largest: Tensor,
    summed_dim: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    """An operand times a square plane, summed over the plane's dimension `summed_dim`."""
    shifted, scale = shift_plane(data, scales, largest, transpose=summed_dim == 0)
    cols = data.shape[1 - summed_dim]
    if bias is not None:
        bias = pad(bias, (0, -cols % 16)) if cols % 16 else bias.contiguous()
    return unpadded(_multiply(a.view(element), a_scale, shifted.view(E4M3), scale, bias, dtype, fast), a.shape[0], cols)


def _empty_product(a: Tensor, *others: Any) -> Tensor:
    *_, shape, dtype = others
    return a.new_empty(shape, dtype=dtype)


@operator(_empty_product)
def multiply_operands(
    a: Tensor,
    a_scale: Tensor,
    a_element: torch.dtype,
    b: Tensor,
    b_scale: Tensor,
    b_element: torch.dtype,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """`a @ b.T`, which has `shape` without its padding."""
    return unpadded(_multiply(a.view(a_element), a_scale, b.view(b_element), b_scale, None, dtype, False), *shape)
