"""The three products of a linear layer whose weight is a square plane, on each kind of FP8 tensor core."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.formats.format import Format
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

    ACTIVATION, GRADIENT = E4M3, E5M2

    @classmethod
    def cast(cls, x: Tensor, is_gradient: bool, over_features: bool, over_tokens: bool) -> Casts:
        # The compiler fuses a reduction of rows into the kernel that makes `x`, which saves a pass over it. One of the
        # whole tensor it splits in its own way, and then runs apart.
        row_maxima = x.detach().abs().amax(-1).contiguous() if is_traced(x) else None
        element = cls.GRADIENT if is_gradient else cls.ACTIVATION
        plain, transposed, scale = operands.cast_operand(x, row_maxima, element, over_features, over_tokens)
        return Casts(Operand(plain, scale), Operand(transposed, scale))

    @classmethod
    def forward(cls, x: Operand, weight: WeightBytes, in_dim: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return operands.multiply_by_plane(*x, *weight, in_dim, bias, dtype, True)

    @classmethod
    def input_gradient(cls, grad: Operand, weight: WeightBytes, in_dim: int, dtype: torch.dtype) -> Tensor:
        return operands.multiply_by_plane(*grad, *weight, 1 - in_dim, None, dtype, False)

    @classmethod
    def weight_gradient(cls, grad: Operand, x: Operand, weight: WeightBytes, in_dim: int, dtype: torch.dtype) -> Tensor:
        left, right = (grad, x) if in_dim == 1 else (x, grad)
        rows, cols = weight.data.shape
        return operands.multiply_operands(*left, *right, rows, cols, dtype)


_ROWWISE, _COLWISE, _BOTH = Recipe(("rowwise",)), Recipe(("colwise",)), Recipe()
_, _BLOCK = Format("rowwise").block


class BlockProducts:
    """Blackwell: the MXFP8 GEMM takes the plane as it is, and E4M3 operands with a scale for each 32 elements."""

    @classmethod
    def cast(cls, x: Tensor, is_gradient: bool, over_features: bool, over_tokens: bool) -> Casts:
        recipe = _BOTH if over_features and over_tokens else _ROWWISE if over_features else _COLWISE
        x = x.detach().view(-1, x.shape[-1])
        planes = quantize(operands.padded(x, _BLOCK), recipe)
        return Casts(_operand(planes.rowwise, x, len(x)), _operand(planes.colwise, x, None))

    @classmethod
    def forward(cls, x: Operand, weight: WeightBytes, in_dim: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        product = cls._times_weight(x, weight, in_dim, dtype)
        return product if bias is None else product + bias

    @classmethod
    def input_gradient(cls, grad: Operand, weight: WeightBytes, in_dim: int, dtype: torch.dtype) -> Tensor:
        return cls._times_weight(grad, weight, 1 - in_dim, dtype)

    @classmethod
    def weight_gradient(cls, grad: Operand, x: Operand, weight: WeightBytes, in_dim: int, dtype: torch.dtype) -> Tensor:
        left, right = (grad, x) if in_dim == 1 else (x, grad)
        product = matmul(_plane(*left, "colwise"), _plane(*right, "colwise"), dtype, transpose_a=True)
        return operands.unpadded(product, *weight.data.shape)

    @staticmethod
    def _times_weight(a: Operand, weight: WeightBytes, summed_dim: int, dtype: torch.dtype) -> Tensor:
        plane = _plane(operands.padded(weight.data, _BLOCK), weight.scales, "square")
        product = matmul(_plane(*a, "rowwise"), plane, dtype, transpose_b=summed_dim == 1)
        return operands.unpadded(product, len(a.data), weight.data.shape[1 - summed_dim])


Products = type[PerTensorProducts] | type[BlockProducts]


def products_for(has_mxfp8_gemm: bool) -> Products:
    return BlockProducts if has_mxfp8_gemm else PerTensorProducts


def _operand(plane: Plane | None, like: Tensor, rows: int | None) -> Operand:
    if plane is None:
        return Operand(like.new_empty(0), like.new_empty(0))
    return Operand(*(each[:rows] for each in plane.bytes()))


def _plane(data: Tensor, scales: Tensor, kind: str) -> Plane:
    return Plane.of_bytes(data, scales, Format(kind))
