"""The three products of one weight, or of a gate and its up, on each kind of FP8 tensor core.

A step may be bound by the host, so all that a layer can know in advance is in a `Product`, which it prepares once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.compute.ready import gathered_weights
from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT, SQUARE_FORMAT, Format
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.kernels.products.tokens import token_caster
from mxshard.kernels.products.transposes import token_transposer
from mxshard.runtime.dispatch import is_eager, uses_triton
from mxshard.tensors import ops
from mxshard.tensors.gemm import matmul
from mxshard.tensors.operands import cast_tokens, multiply, padded, shift_weights, transpose_tokens, unpadded
from mxshard.tensors.per_tensor import tensor_amax
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked

# Codes and scales: the first two for a sum over the features, and the last two for a sum over the tokens.
Operand = Sequence[Tensor]
Matrices = Sequence[Any]  # the first six arguments of `shift_weights`

_is_batched = torch._C._functorch.is_legacy_batchedtensor  # type: ignore[attr-defined]


class Product(NamedTuple):
    """It holds for inputs of one dtype, on one device.

    Attributes:
        in_dim: The dimension of the stored weight that the forward product sums over.
        native: Whether it takes Blackwell's MXFP8 GEMM, and not Hopper's with a scale for each token.
        cast_input, cast_grad, transpose: The operators of `tensors/operands.py`, or their prepared launches.
        matrices: None if they must be read from the weights at each call.
        take_ready: Given the summed dimension, the weights as the gather has left them for the GEMM, if it has.
    """

    shape: tuple[int, int]
    in_dim: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    native: bool
    cast_input: Callable[..., Operand] = cast_tokens
    cast_grad: Callable[..., Operand] = cast_tokens
    transpose: Callable[..., Any] = transpose_tokens
    matrices: Matrices | None = None
    take_ready: Callable[[int], Operand | None] | None = None


def prepare(
    x: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    in_dim: int = 1,
    native: bool = False,
    before: str = "",
    after: str = "",
) -> Product:
    """`before` and `after` name an activation that is fused into the cast of its input, or of its output's gradient."""
    first = weights[0]
    rows, cols = first.codes.shape if isinstance(first, ByteBacked) else first.shape
    product = Product((rows * len(weights), cols), in_dim, dtype, first.dtype, native)
    if native:
        return product._replace(cast_input=_cast_blocks, cast_grad=_cast_blocks)
    if not is_eager(x):
        return product
    bounds, take_ready = gathered_weights(weights)
    is_fixed = bounds is not None or isinstance(first, ByteBacked)
    product = product._replace(matrices=matrices_of(weights, bounds) if is_fixed else None, take_ready=take_ready)
    if not uses_triton(x.device):
        return product
    device, inputs, outputs = x.device, product.shape[in_dim], product.shape[1 - in_dim]
    return product._replace(
        cast_input=token_caster(device, inputs * (2 if before else 1), before, dtype if before else x.dtype),
        cast_grad=token_caster(device, outputs, after, *[dtype] * (2 if after else 1)),
        transpose=token_transposer(device, *(round_up(side, 16) for side in product.shape)),
    )


def refuse_other_derivatives(grad: Tensor) -> None:
    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or _is_batched(grad)):
        fix = 'for create_graph=True or is_grads_batched=True, use compute="decoded"'
        raise RuntimeError(f"an FP8 layer has no second derivative, and no batched one; {fix}")


def for_backward(product: Product, grad: Tensor) -> Product:
    """A backward pass may be traced, or be given a tensor subclass, although its forward pass was not."""
    refuse_other_derivatives(grad)
    if product.native or is_eager(grad):
        return product
    return Product(product.shape, product.in_dim, product.dtype, product.weight_dtype, product.native)


def matrices_of(weights: Sequence[Tensor], bounds: Sequence[Tensor] | None = None) -> Matrices:
    """`bounds` limit the magnitudes of plain weights, which are otherwise measured."""
    found: list[Any] = []
    for index, weight in enumerate(weights):
        if isinstance(weight, ByteBacked):
            found += weight.codes, weight.scales, weight.largest
        else:
            values = weight.detach().contiguous()
            found += values, None, tensor_amax(values) if bounds is None else bounds[index]
    return (*found, None, None, None)[:6]


def times_weight(
    product: Product, a: Operand, matrices: Matrices, summed_dim: int, bias: Tensor | None = None
) -> Tensor:
    cols = product.shape[1 - summed_dim]
    if product.native:
        return _times_plane(a, matrices, summed_dim, bias, product.dtype)
    right = None if product.take_ready is None else product.take_ready(summed_dim)
    if right is None:
        right = shift_weights(*matrices, summed_dim, a[1])
    if cols % 16:
        bias = None if bias is None else pad(bias, (0, -cols % 16))
        return unpadded(multiply(a[0], a[1], right[0], right[1], bias, product.dtype, True), a[0].shape[0], cols)
    return multiply(a[0], a[1], right[0], right[1], bias, product.dtype, True)


def weight_gradient(product: Product, grad: Operand, x: Operand) -> Tensor:
    """The sum over the tokens may be long, so it is not left to the tensor cores' short sums."""
    left, right = (grad, x) if product.in_dim == 1 else (x, grad)
    if product.native:
        planes = [Plane.of_bytes(each[-2], each[-1], Format("colwise")) for each in (left, right)]
        return unpadded(matmul(planes[0], planes[1], product.weight_dtype, transpose_a=True), *product.shape)
    a, a_scale, b, b_scale = product.transpose(*left, *right)
    return unpadded(multiply(a, a_scale, b, b_scale, None, product.weight_dtype, False), *product.shape)


def _quantize(x: Tensor, recipe: Recipe) -> list[Tensor]:
    return ops.quantize(x, ",".join(recipe.planes), recipe.element, recipe.rounding, recipe.round_through)


def _cast_blocks(x: Tensor, *_: Any) -> Operand:
    """E4M3 with a scale for each 32 elements, along both dimensions."""
    rows = x.view(-1, x.shape[-1])
    codes, scales, *over_tokens = _quantize(padded(rows, ROW_BLOCK), Recipe())
    return codes[: len(rows)], scales[: len(rows)], *over_tokens


def _times_plane(a: Operand, matrices: Matrices, summed_dim: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The MXFP8 GEMM takes the plane as it is."""
    codes, scales = _quantize(matrices[0], SQUARE) if matrices[1] is None else matrices[:2]
    plane = Plane.of_bytes(padded(codes, ROW_BLOCK), scales, SQUARE_FORMAT)
    result = matmul(Plane.of_bytes(a[0], a[1], ROW_FORMAT), plane, dtype, transpose_b=summed_dim == 1)
    result = unpadded(result, len(a[0]), codes.shape[1 - summed_dim])
    return result if bias is None else result + bias
