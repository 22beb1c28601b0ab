"""A linear layer, and a gated MLP, as one autograd node each. Of a product's input, only its FP8 cast is kept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mxshard.compute.products import Product, for_backward, matrices_of, times_weight, weight_gradient

_unsafe_view = torch.ops.aten._unsafe_view.default._op
NOT_KEPT: Any = None, None  # in place of a cast that no weight's gradient needs


def unflattened(y: Tensor, like: torch.Size) -> Tensor:
    """As in torch's own linear, the result is not a view: a write in place would drop the hooks of one."""
    if torch.compiler.is_compiling():
        # Always a new tensor: torch 2.11 gives zero gradients to a node whose result is also one of its intermediates.
        return torch.ops.aten._unsafe_view.default(y, (*like[:-1], y.shape[1]))
    return y if len(like) == 2 else _unsafe_view(y, (*like[:-1], -1))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product, is_transposed: bool
    ) -> Tensor:
        """`is_transposed` says that `weight` is the transpose of the matrix that is stored."""
        matrices, cast = product.matrices or matrices_of((weight,)), product.cast_input(x.contiguous(), None, "")
        ctx.save_for_backward(*(cast[-2:] if ctx.needs_input_grad[1] else NOT_KEPT), *matrices)
        ctx.facts = product, x.shape, is_transposed
        bias = None if bias is None else bias.to(product.dtype).contiguous()
        return unflattened(times_weight(product, cast, matrices, product.in_dim, bias), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (product, shape, is_transposed), (x_codes, x_scales, *matrices) = ctx.facts, ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _, _ = ctx.needs_input_grad
        product, grad_x, grad_weight = for_backward(product, grad), None, None
        if wants_x or wants_weight:
            cast = product.cast_grad(grad.contiguous(), None, "")
        if wants_x:
            grad_x = times_weight(product, cast, matrices, 1 - product.in_dim).view(shape)
        if wants_weight:
            grad_weight = weight_gradient(product, cast, (x_codes, x_scales))
            grad_weight = grad_weight.t() if is_transposed else grad_weight
        return grad_x, grad_weight, grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None, None, None


class GatedMLP(torch.autograd.Function):
    """Gate and up are one GEMM, whose result is kept, and the activation and its derivative are fused into casts."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        up: Tensor | None,
        down: Tensor,
        inner: Product,
        outer: Product,
        activation: str,
    ) -> Tensor:
        """With no `up`, it is the second half of `gate`. All sides are multiples of 16."""
        of_inner = inner.matrices or matrices_of((gate,) if up is None else (gate, up))
        of_outer = outer.matrices or matrices_of((down,))
        _, wants_gate, wants_up, wants_down, *_ = ctx.needs_input_grad
        cast_x = inner.cast_input(x.contiguous(), None, "")
        hidden = times_weight(inner, cast_x, of_inner, 1)
        cast = outer.cast_input(hidden, None, activation)
        kept = *(cast_x if wants_gate or wants_up else NOT_KEPT), *(cast if wants_down else NOT_KEPT)
        ctx.save_for_backward(hidden, *kept, *of_inner, *of_outer)
        ctx.facts = inner, outer, activation, x.shape, up is not None
        return unflattened(times_weight(outer, cast, of_outer, 1), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inner, outer, activation, shape, has_up = ctx.facts
        hidden, x_codes, x_scales, activated_codes, activated_scales, *matrices = ctx.saved_tensors
        of_inner, of_outer = matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]
        inner, outer = for_backward(inner, grad), for_backward(outer, grad)
        wants_x, wants_gate, wants_up, wants_down, *_ = ctx.needs_input_grad
        grad_x = grad_gate = grad_up = grad_down = None
        cast = outer.cast_grad(grad.contiguous(), None, "")
        if wants_down:
            grad_down = weight_gradient(outer, cast, (activated_codes, activated_scales))
        if wants_x or wants_gate or wants_up:
            cast = inner.cast_grad(hidden, times_weight(outer, cast, of_outer, 0), activation)
        if wants_x:
            grad_x = times_weight(inner, cast, of_inner, 0).view(shape)
        if wants_gate or wants_up:
            grad_gate = weight_gradient(inner, cast, (x_codes, x_scales))
            if has_up:
                grad_gate, grad_up = grad_gate.chunk(2)
        return grad_x, grad_gate, grad_up, grad_down, None, None, None
