"""FP8 GEMMs with one scale for each operand, as Hopper and Ada have them. On the CPU, the same numbers in torch.

An operand is an FP8 matrix, [outer, summed], with a float32 scale. The GEMM needs the summed side padded to a multiple
of 16, and the outer side too on the right. The compiler leaves the operators here whole. It sees the GPU's GEMM
itself, since its own call of that takes half the host time.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.kernels import operands as operands_kernel
from mxshard.kernels.operands import kind_of, operand_shapes, shifted_layout
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import reference
from mxshard.tensors.per_tensor import scale_for, tensor_amax
from mxshard.tensors.scale_layouts import repeat_square

E4M3 = torch.float8_e4m3fn


def padded(x: Tensor, multiple: int) -> Tensor:
    """A matrix with zeros added to both sides."""
    short = (0, -x.shape[1] % multiple, 0, -x.shape[0] % multiple)
    return pad(x, short) if any(short) else x


def unpadded(product: Tensor, rows: int, cols: int) -> Tensor:
    if product.shape == (rows, cols):
        return product
    return product[:rows, :cols].clone(memory_format=torch.contiguous_format)


def _empty_operands(
    x: Tensor, row_maxima: Tensor | None, element: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = operand_shapes(x.numel() // x.shape[-1], x.shape[-1], plain, transposed)
    as_is, turned = (x.new_empty(shape, dtype=element) for shape in shapes)
    return as_is, turned, x.new_empty((), dtype=torch.float32)


@operator(_empty_operands)
def cast_operand(
    x: Tensor, row_maxima: Tensor | None, element: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of a contiguous tensor, cast as by `quantize_per_tensor`: as they are, transposed, and their scale.

    `row_maxima`, the largest magnitude in each row, spares a pass over `x`. An orientation that is not asked for
    comes back empty.
    """
    source, measured = kind_of(x), x if row_maxima is None else row_maxima
    if uses_triton(source[0]):
        of_maxima = None if row_maxima is None else kind_of(row_maxima)
        return operands_kernel.caster(source, x.shape, of_maxima, element, plain, transposed)(x, measured)
    as_is, turned, _ = _empty_operands(x, row_maxima, element, plain, transposed)
    scale = scale_for(tensor_amax(measured), element)
    codes = reference.encode(padded(x.view(-1, x.shape[-1]), 16).float() * scale, element)
    if plain:
        as_is.view(torch.uint8).copy_(codes[: len(as_is)])
    if transposed:
        turned.view(torch.uint8).copy_(codes.T)
    return as_is, turned, scale.reciprocal()


def largest_scale(scales: Tensor) -> Tensor:
    """The largest of some E8M0 bytes, as a float32 number."""
    return reference.powers_of_two(scales.max())


def _empty_shifted(data: Tensor, scales: Tensor, largest: Tensor, summed_dim: int, after: Tensor | None) -> Tensor:
    return data.new_empty_strided(*shifted_layout(data.shape, summed_dim), dtype=E4M3)


@operator(_empty_shifted)
def shift_plane(data: Tensor, scales: Tensor, largest: Tensor, summed_dim: int, after: Tensor | None) -> Tensor:
    """A square E4M3 plane under its `largest` scale, as the right side of a GEMM: [summed, outer], column by column.

    Scales are powers of two, so an element keeps its value unless it falls below E4M3's normal range. `after` is not
    read: it stops a compiled forward pass from making the backward pass's copy, and keeping it.
    """
    if not data.untyped_storage().nbytes():
        check_tensor("the weight", data, (torch.uint8,))
    shape, source = data.shape, kind_of(data)
    if uses_triton(source[0]):
        return operands_kernel.shifter(source, shape, summed_dim)(data, scales, largest)
    factors = torch.exp2((scales.int() - scales.max()).float())
    factors = repeat_square(repeat_square(factors, "rowwise", shape[0]), "colwise", shape[1])
    codes = reference.encode(padded(data.view(E4M3).float() * factors, 16), E4M3)
    by_outer = codes.T.contiguous() if summed_dim == 0 else codes
    return by_outer.view(E4M3).T


@operator(lambda a, a_scale, b, b_scale, bias, dtype: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype))
def _emulate_scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        product = torch.mm(a.float(), b.float()).mul_(a_scale).mul_(b_scale)
    return (product if bias is None else product.add_(bias)).to(dtype)


def multiply(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """`a @ b + bias` of FP8 matrices. `fast` lets the tensor cores keep their own, shorter, running sums."""
    if not a.is_cuda:
        return _emulate_scaled_mm(a, a_scale, b, b_scale, bias, dtype)
    # `F.scaled_mm` ends in the same GEMM, and adds host time.
    if bias is not None and dtype == torch.float32:  # cuBLAS adds no bias to an FP32 result
        return torch._scaled_mm(a, b, a_scale, b_scale, None, None, dtype, fast) + bias
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, dtype, fast)
