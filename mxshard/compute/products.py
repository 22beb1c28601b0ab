"""The three products of one weight, or of several that are joined into one GEMM, on each kind of FP8 tensor core.

A step may be bound by the host, so all that a layer can know in advance is in a `Product`, which it prepares once.
The products take operands that are already cast: by the `Product`'s own casts, or by a kernel that makes the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.compute.ready import gathered_weights
from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT, SQUARE_FORMAT, Format
from mxshard.formats.gates import Gate
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.kernels.products.tokens import token_caster
from mxshard.kernels.products.transposes import token_transposer
from mxshard.runtime.dispatch import is_eager, uses_triton
from mxshard.tensors import ops
from mxshard.tensors.gemm import matmul
from mxshard.tensors.operands import (
    Matrix,
    Operand,
    cast_tokens,
    matrix_shifter,
    multiply,
    padded,
    shift_weights,
    transpose_tokens,
    unpadded,
)
from mxshard.tensors.per_tensor import joint_amax
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked

_is_batched = torch._C._functorch.is_legacy_batchedtensor  # type: ignore[attr-defined]


class Product(NamedTuple):
    """It holds for inputs of one dtype, on one device.

    Attributes:
        shape, rows: Of the weights below each other, and the rows of each.
        in_dim: The dimension of the stored weight that the forward product sums over.
        native: Whether it takes Blackwell's MXFP8 GEMM, and not Hopper's with a scale for each token.
        before, after: An activation that is fused into the cast of its input, or of its output's gradient.
        cast_input, cast_grad, transpose, shift: The operators of `tensors/operands.py`, or their prepared launches.
        matrices: None if they must be read from the weights at each call.
        take_ready: Given the summed dimension, the weights as the gather has left them for the GEMM, if it has.
    """

    shape: tuple[int, int]
    rows: tuple[int, ...]
    in_dim: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    native: bool
    before: Gate | None
    after: Gate | None
    cast_input: Callable[..., Any] = cast_tokens
    cast_grad: Callable[..., Any] = cast_tokens
    transpose: Callable[..., Any] = transpose_tokens
    shift: Callable[..., Operand] = shift_weights
    matrices: Sequence[Matrix] | None = None
    take_ready: Callable[[int], Operand | None] | None = None


def prepare(
    x: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    in_dim: int = 1,
    native: bool = False,
    before: Gate | None = None,
    after: Gate | None = None,
) -> Product:
    """For inputs like `x`. Several weights must be such that `can_join` holds."""
    stored = [each.codes if isinstance(each, ByteBacked) else each for each in weights]
    shapes = [each.shape for each in stored]
    rows = tuple(shape[0] for shape in shapes)
    product = Product((sum(rows), shapes[0][1]), rows, in_dim, dtype, weights[0].dtype, native, before, after)
    if native:
        return product._replace(cast_input=_cast_blocks, cast_grad=_cast_blocks)
    if not is_eager(x):
        return _with_operators(product)
    bounds, take_ready = gathered_weights(weights)
    matrices = None if bounds is None else matrices_of(weights, bounds)  # any others may change, or move
    if not uses_triton(device := x.device):
        return _with_operators(product)._replace(matrices=matrices, take_ready=take_ready)
    inputs, outputs = product.shape[in_dim], product.shape[1 - in_dim]
    return product._replace(
        cast_input=token_caster(device, inputs * (2 if before else 1), before, dtype if before else x.dtype),
        cast_grad=token_caster(device, outputs, after, *[dtype] * (2 if after else 1)),
        transpose=token_transposer(device, *(round_up(side, 16) for side in product.shape)),
        shift=matrix_shifter(device, stored[0].dtype, *shapes),
        matrices=matrices,
        take_ready=take_ready,
    )


def _with_operators(product: Product) -> Product:
    """With nothing prepared, so that a tracer sees every operation."""
    cast_input = functools.partial(cast_tokens, gate=product.before)
    cast_grad = functools.partial(cast_tokens, gate=product.after)
    return Product(*product[:8], cast_input, cast_grad)


def refuse_other_derivatives(grad: Tensor) -> None:
    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or _is_batched(grad)):
        fix = 'for create_graph=True or is_grads_batched=True, use compute="decoded"'
        raise RuntimeError(f"an FP8 or fused layer has no second derivative, and no batched one; {fix}")


def for_backward(grad: Tensor, *products: Product) -> Sequence[Product]:
    """A backward pass may be traced, or be given a tensor subclass, although its forward pass was not."""
    refuse_other_derivatives(grad)
    return products if products[0].native or is_eager(grad) else [_with_operators(each) for each in products]


def matrices_of(weights: Sequence[Tensor], bounds: Sequence[Tensor] | None = None) -> Sequence[Matrix]:
    """`bounds` limit the magnitudes of plain weights, which are otherwise measured."""
    if isinstance(weights[0], ByteBacked):
        return [Matrix(each.codes, each.scales, each.largest) for each in weights]  # type: ignore[attr-defined]
    values = [weight.detach().contiguous() for weight in weights]
    bounds = bounds or [joint_amax(values[0], values[1:])] * len(values)
    return [Matrix(each, None, bound) for each, bound in zip(values, bounds, strict=True)]


def times_weights(
    product: Product, a: Operand, matrices: Sequence[Matrix], summed_dim: int, bias: Tensor | None = None
) -> Tensor:
    cols = product.shape[1 - summed_dim]
    if product.native:
        return _times_planes(a, matrices, summed_dim, bias, product.dtype)
    b = None if product.take_ready is None else product.take_ready(summed_dim)
    if b is None:
        b = product.shift(matrices, summed_dim, a.scales)
    if cols % 16:
        bias = None if bias is None else pad(bias, (0, -cols % 16))
        return unpadded(
            multiply(a.codes, a.scales, b.codes, b.scales, bias, product.dtype, True), a.codes.shape[0], cols
        )
    return multiply(a.codes, a.scales, b.codes, b.scales, bias, product.dtype, True)


def weight_gradients(product: Product, grad: Operand, x: Operand) -> Sequence[Tensor]:
    """Of each weight. The sum over the tokens may be long, so it is not left to the tensor cores' short sums."""
    left, right = (grad, x) if product.in_dim == 1 else (x, grad)
    if product.native:
        planes = [Plane.of_bytes(*each, Format("colwise")) for each in (left, right)]
        joined = matmul(planes[0], planes[1], product.weight_dtype, transpose_a=True)
    else:
        a, a_scale, b, b_scale = product.transpose(left.codes, left.scales, right.codes, right.scales)
        joined = multiply(a, a_scale, b, b_scale, None, product.weight_dtype, False)
    if product.native or product.shape[0] % 16 or product.shape[1] % 16:
        joined = unpadded(joined, *product.shape)
    return joined.split_with_sizes(product.rows) if len(product.rows) > 1 else (joined,)


class _BlockOperand(NamedTuple):
    """E4M3 with a scale for each 32 elements. A sum over the tokens needs a cast of its own."""

    codes: Tensor
    scales: Tensor
    over_tokens: Operand


def _quantize(x: Tensor, recipe: Recipe) -> list[Tensor]:
    return ops.quantize(x, ",".join(recipe.planes), recipe.element, recipe.rounding, recipe.round_through)


def _cast_blocks(x: Tensor) -> _BlockOperand:
    rows = x.view(-1, x.shape[-1])
    codes, scales, *over_tokens = _quantize(padded(rows, ROW_BLOCK), Recipe())
    return _BlockOperand(codes[: len(rows)], scales[: len(rows)], Operand(*over_tokens))


def _times_planes(
    a: Operand, matrices: Sequence[Matrix], summed_dim: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The MXFP8 GEMM takes a plane as it is."""
    planes = [_quantize(data, SQUARE) if grid is None else [data, grid] for data, grid, _ in matrices]
    codes, scales = planes[0] if len(planes) == 1 else map(torch.cat, zip(*planes, strict=True))
    plane = Plane.of_bytes(padded(codes, ROW_BLOCK), scales, SQUARE_FORMAT)
    result = matmul(Plane.of_bytes(a.codes, a.scales, ROW_FORMAT), plane, dtype, transpose_b=summed_dim == 1)
    result = unpadded(result, len(a.codes), codes.shape[1 - summed_dim])
    return result if bias is None else result + bias
