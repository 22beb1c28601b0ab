"""A grouped product, and a whole block of experts, as one autograd node each. Their stacks are byte-backed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mxshard.compute.nodes import NOT_KEPT, unflattened
from mxshard.compute.products import refuse_other_derivatives
from mxshard.formats.gates import Gate
from mxshard.tensors.grouped import multiply_groups, stack_gradient, tile_groups
from mxshard.tensors.operands import Operand, cast_tokens
from mxshard.tensors.routing import cast_to_rows, cast_weighted, cast_weighted_derivative, route, sum_rows
from mxshard.weights.byte_backed import ByteBacked


class GroupedLinear(torch.autograd.Function):
    """`torch._grouped_mm(x, stack, ends)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: ByteBacked, ends: Tensor, summed_dim: int) -> Tensor:
        """`summed_dim` is that of the stored matrices: it is 1 if `stack` is their transpose."""
        plane, tables = (stack.codes, stack.scales), tile_groups(ends, x.shape[0])
        cast = cast_tokens(x.contiguous())
        ctx.save_for_backward(*(cast if ctx.needs_input_grad[1] else NOT_KEPT), *plane, *tables)
        ctx.summed_dim = summed_dim
        return unflattened(multiply_groups(*cast, *plane, summed_dim, None, *tables, x.dtype), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_other_derivatives(grad)
        (x, x_scales, codes, grid, *tables), summed_dim = ctx.saved_tensors, ctx.summed_dim
        cast = cast_tokens(grad.contiguous())
        grad_x = grad_stack = None
        if ctx.needs_input_grad[0]:
            grad_x = multiply_groups(*cast, codes, grid, 1 - summed_dim, None, *tables, grad.dtype)
        if ctx.needs_input_grad[1]:
            grad_stack = stack_gradient(*cast, None, x, x_scales, None, *tables, summed_dim, grad.dtype)
            grad_stack = grad_stack.transpose(1, 2) if summed_dim else grad_stack
        return grad_x, grad_stack, None, None


class Experts(torch.autograd.Function):
    """Sends each token through the gated MLPs that `index` names, and adds their results times `weights`.

    A weight goes into the scale of its row's activation, so no pass multiplies by it, and no row's result is kept.
    Of the inner values only the cast is kept, from which the backward pass makes the activation again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: ByteBacked,
        down: ByteBacked,
        bias: Tensor | None,
        index: Tensor,
        gate: Gate,
        summed_dim: int,
        dtype: torch.dtype,
    ) -> Tensor:
        """`bias` is that of `gate_up`. The GEMMs write `dtype`."""
        _, _, wants_gate_up, *_ = ctx.needs_input_grad
        inner, outer = (gate_up.codes, gate_up.scales), (down.codes, down.scales)
        ends, pair_of_row, row_of_pair = route(index, inner[0].shape[0])
        tables, weights = tile_groups(ends, pair_of_row.shape[0]), weights.detach()
        of_tokens, *rows = cast_to_rows(x.contiguous(), row_of_pair)
        hidden = multiply_groups(*rows, *inner, summed_dim, None if bias is None else bias.detach(), *tables, dtype)
        kept = (of_tokens, rows[1]) if wants_gate_up else NOT_KEPT
        activated, kept_hidden = cast_weighted(hidden, gate, pair_of_row, weights, any(ctx.needs_input_grad))
        del hidden, rows
        ctx.save_for_backward(*kept_hidden, weights, pair_of_row, row_of_pair, *kept, *inner, *outer, *tables)
        ctx.facts = gate, summed_dim, dtype, gate_up.dtype, None if bias is None else bias.dtype
        results = multiply_groups(*activated, *outer, summed_dim, None, *tables, dtype)
        return unflattened(sum_rows(results, row_of_pair, x.dtype), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_other_derivatives(grad)
        hidden, hidden_scales, weights, pair_of_row, row_of_pair, x, x_scales, *rest = ctx.saved_tensors
        gate, summed_dim, dtype, stack_dtype, bias_dtype = ctx.facts
        inner, outer, tables = rest[:2], rest[2:4], rest[4:]
        wants_x, _, wants_gate_up, wants_down, wants_bias, *_ = ctx.needs_input_grad
        grad_x = grad_gate_up = grad_down = grad_bias = None
        of_tokens, codes, scales = cast_to_rows(grad.contiguous(), row_of_pair)
        results = multiply_groups(codes, scales, *outer, 1 - summed_dim, None, *tables, dtype)
        del codes
        kept = Operand(hidden, hidden_scales)
        cast, activated, grad_weights = cast_weighted_derivative(kept, results, gate, pair_of_row, weights, wants_down)
        del results
        if wants_down:
            operands = of_tokens, scales, pair_of_row, *activated, None
            grad_down = stack_gradient(*operands, *tables, summed_dim, stack_dtype)
            del operands
        del activated
        if wants_x:
            results = multiply_groups(*cast, *inner, 1 - summed_dim, None, *tables, dtype)
            grad_x = sum_rows(results, row_of_pair, grad.dtype)
            del results
        if wants_gate_up:
            grad_gate_up = stack_gradient(*cast, None, x, x_scales, pair_of_row, *tables, summed_dim, stack_dtype)
        if wants_bias:  # a bias is the weight of an input of ones
            ones = cast_tokens(grad.new_ones(hidden.shape[0], 32))
            grad_bias = stack_gradient(*cast, None, *ones, None, *tables, 0, bias_dtype)[:, 0].contiguous()
        return grad_x, grad_weights, grad_gate_up, grad_down, grad_bias, None, None, None, None


def weighted_biases(index: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """What the biases of the experts' last layer add to each token."""
    is_chosen = index[..., None] == torch.arange(biases.shape[0], device=index.device)
    return torch.where(is_chosen, weights[..., None], 0).sum(1).to(biases.dtype) @ biases
