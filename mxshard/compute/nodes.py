"""A linear layer, and a gated MLP, as one autograd node each. Of a product's input, only its FP8 cast is kept."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from mxshard.compute.products import Product, for_backward, matrices_of, times_weights, weight_gradients
from mxshard.tensors.operands import Matrix, Operand

untracked_view = torch.ops.aten._unsafe_view.default._op
NOT_KEPT: Any = None, None  # in place of a cast that no weight's gradient needs


def unflattened(y: Tensor, like: torch.Size) -> Tensor:
    """As in torch's own linear, the result is not a view: a write in place would drop the hooks of one."""
    if torch.compiler.is_compiling():
        # Always a new tensor: torch 2.11 gives zero gradients to a node whose result is also one of its intermediates.
        return torch.ops.aten._unsafe_view.default(y, (*like[:-1], y.shape[1]))
    return y if len(like) == 2 else untracked_view(y, (*like[:-1], -1))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product, is_transposed: bool
    ) -> Tensor:
        """`is_transposed` says that `weight` is the transpose of the matrix that is stored."""
        matrices = product.matrices or matrices_of((weight,))
        cast = product.cast_input(x.contiguous())
        ctx.save_for_backward(*(cast.over_tokens if ctx.needs_input_grad[1] else NOT_KEPT), *matrices[0])
        ctx.facts = product, x.shape, is_transposed
        bias = None if bias is None else bias.to(product.dtype).contiguous()
        return unflattened(times_weights(product, cast, matrices, product.in_dim, bias), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        product, shape, is_transposed = ctx.facts
        x_codes, x_scales, data, grid, largest = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _, _ = ctx.needs_input_grad
        (product,) = for_backward(grad, product)
        grad_x = grad_weight = None
        if wants_x or wants_weight:
            cast = product.cast_grad(grad.contiguous())
        if wants_x:
            grad_x = times_weights(product, cast, (Matrix(data, grid, largest),), 1 - product.in_dim).view(shape)
        if wants_weight:
            (grad_weight,) = weight_gradients(product, cast.over_tokens, Operand(x_codes, x_scales))
            grad_weight = grad_weight.t() if is_transposed else grad_weight
        return grad_x, grad_weight, grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None, None, None


class GatedMLP(torch.autograd.Function):
    """Gate and up are one GEMM, whose result is kept, and the activation and its derivative are fused into casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inner: Product, outer: Product, down: Tensor, *gate_and_up: Tensor) -> Tensor:
        """`gate_and_up` are two weights, or the halves of one. All sides are multiples of 16."""
        of_inner = inner.matrices or matrices_of(gate_and_up)
        of_outer = outer.matrices or matrices_of((down,))
        _, _, _, wants_down, *wants_inner = ctx.needs_input_grad
        cast_x = inner.cast_input(x.contiguous())
        hidden = times_weights(inner, cast_x, of_inner, 1)
        activated = outer.cast_input(hidden)
        kept = *(cast_x if any(wants_inner) else NOT_KEPT), *(activated if wants_down else NOT_KEPT)
        ctx.save_for_backward(hidden, *kept, *itertools.chain(*of_outer, *of_inner))
        ctx.facts = inner, outer, x.shape
        return unflattened(times_weights(outer, activated, of_outer, 1), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inner, outer, shape = ctx.facts
        hidden, x_codes, x_scales, activated_codes, activated_scales, *saved = ctx.saved_tensors
        of_down, *of_inner = map(Matrix, saved[::3], saved[1::3], saved[2::3])
        inner, outer = for_backward(grad, inner, outer)
        wants_x, _, _, wants_down, *wants_inner = ctx.needs_input_grad
        grad_x = grad_down = None
        grads_inner: Any = [None] * len(of_inner)
        cast = outer.cast_grad(grad.contiguous())
        if wants_down:
            (grad_down,) = weight_gradients(outer, cast, Operand(activated_codes, activated_scales))
        if wants_x or any(wants_inner):
            cast = inner.cast_grad(hidden, times_weights(outer, cast, (of_down,), 0))
        if wants_x:
            grad_x = times_weights(inner, cast, of_inner, 0).view(shape)
        if any(wants_inner):
            grads_inner = weight_gradients(inner, cast, Operand(x_codes, x_scales))
        return grad_x, None, None, grad_down, *grads_inner
