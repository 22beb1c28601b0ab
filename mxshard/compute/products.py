"""The three products of a linear layer whose weight is a square plane, on each kind of FP8 tensor core."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT, SQUARE_FORMAT, Format
from mxshard.formats.recipe import Recipe
from mxshard.runtime.dispatch import is_traced
from mxshard.tensors import operands
from mxshard.tensors.gemm import matmul
from mxshard.tensors.planes import Plane, quantize

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Operand(NamedTuple):
    """An activation or a gradient, [tokens, features], cast for one product."""

    data: Tensor
    scales: Tensor


class Casts(NamedTuple):
    """An operand for each dimension that a product may sum over."""

    over_features: Operand
    over_tokens: Operand


class WeightBytes(NamedTuple):
    data: Tensor
    scales: Tensor
    largest: Tensor  # the largest of `scales`, as a float32 number


class PerTensorProducts:
    """Hopper, Ada and the CPU: one scale for each operand."""

    @staticmethod
    def cast(x: Tensor, is_gradient: bool, over_features: bool, over_tokens: bool) -> Casts:
        # The compiler fuses a reduction of rows into the kernel that makes `x`, which saves a pass over it. One of the
        # whole tensor it splits in its own way, and then runs apart.
        row_maxima = x.detach().abs().amax(-1).contiguous() if is_traced(x) else None
        element = E5M2 if is_gradient else E4M3
        plain, transposed, scale = operands.cast_operand(x, row_maxima, element, over_features, over_tokens)
        return Casts(Operand(plain, scale), Operand(transposed, scale))

    @staticmethod
    def times_weight(
        a: Operand, weight: WeightBytes, summed_dim: int, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """The forward product may use the tensor cores' own, shorter, running sums."""
        shifted, cols = operands.shift_plane(*weight, summed_dim, a.scales), weight.data.shape[1 - summed_dim]
        if bias is not None:
            bias = pad(bias, (0, -cols % 16)) if cols % 16 else bias.contiguous()
        product = operands.multiply(*a, shifted, weight.largest, bias, dtype, a.data.dtype == E4M3)
        return operands.unpadded(product, a.data.shape[0], cols)

    @staticmethod
    def outer(left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
        return operands.multiply(*left, right.data.t(), right.scales, None, dtype, False)


_ROWWISE, _COLWISE, _BOTH = Recipe(("rowwise",)), Recipe(("colwise",)), Recipe()


class BlockProducts:
    """Blackwell: the MXFP8 GEMM takes the plane as it is, and E4M3 operands with a scale for each 32 elements."""

    @staticmethod
    def cast(x: Tensor, is_gradient: bool, over_features: bool, over_tokens: bool) -> Casts:
        recipe = _BOTH if over_features and over_tokens else _ROWWISE if over_features else _COLWISE
        x = x.detach().view(-1, x.shape[-1])
        planes = quantize(operands.padded(x, ROW_BLOCK), recipe)
        return Casts(_operand(planes.rowwise, x, len(x)), _operand(planes.colwise, x, None))

    @staticmethod
    def times_weight(
        a: Operand, weight: WeightBytes, summed_dim: int, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        plane = Plane.of_bytes(operands.padded(weight.data, ROW_BLOCK), weight.scales, SQUARE_FORMAT)
        product = matmul(Plane.of_bytes(*a, ROW_FORMAT), plane, dtype, transpose_b=summed_dim == 1)
        product = operands.unpadded(product, len(a.data), weight.data.shape[1 - summed_dim])
        return product if bias is None else product + bias

    @staticmethod
    def outer(left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
        return matmul(
            Plane.of_bytes(*left, Format("colwise")), Plane.of_bytes(*right, Format("colwise")), dtype, transpose_a=True
        )


Products = type[PerTensorProducts] | type[BlockProducts]


def products_for(has_mxfp8_gemm: bool) -> Products:
    return BlockProducts if has_mxfp8_gemm else PerTensorProducts


def _operand(plane: Plane | None, like: Tensor, rows: int | None) -> Operand:
    if plane is None:
        return Operand(like.new_empty(0), like.new_empty(0))
    return Operand(*(each[:rows] for each in plane.bytes()))
