"""The two autograd nodes of a decoder layer: one before the mixer's own work, and one after it.

For the backward pass they keep the residual stream, the input of any norm, and the MLP's inner values, which are cast
if its products are in FP8. The inputs of the products are made again from those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.compute.decoders.projections import Projection
from mxshard.compute.nodes import unflattened
from mxshard.compute.products import refuse_other_derivatives
from mxshard.formats.gates import Gate
from mxshard.formats.layers import Heads, Norm
from mxshard.runtime.dispatch import never_traced
from mxshard.tensors import activations as passes
from mxshard.tensors.activations import NOTHING, Rows, Wanted


class Entry(NamedTuple):
    """A norm and what reads it: a projection, or else a module that is given values of `dtype`."""

    norm: Norm | None
    projection: Projection | None
    dtype: torch.dtype

    @property
    def reads(self) -> Wanted:
        return Wanted(self.dtype) if self.projection is None else self.projection.reads

    def gradients(self, grad: Rows, x: Tensor, weight: Tensor | None, tape: list[Any]) -> tuple[Tensor, list[Any]]:
        """Of the projection's input, and of its parameters."""
        projection: Any = self.projection
        of_normed, state = projection.input_gradient(grad, tape)
        if projection.reads_again == NOTHING:
            return of_normed, projection.gradients(state, Rows())
        _, normed = passes.add_and_normalize(x, None, 1.0, weight, self.norm, projection.reads_again)
        return of_normed, projection.gradients(state, normed)


class Exit(NamedTuple):
    """How a half ends: any projection, any norm, and the factor in the sum with the residual stream."""

    projection: Projection | None
    norm: Norm | None
    factor: float

    def normalized(self, delta: Tensor, weight: Tensor | None, dtype: torch.dtype, tape: list[Any]) -> Tensor:
        if self.norm is None:
            return delta
        tape += delta, weight
        return passes.add_and_normalize(delta, None, 1.0, weight, self.norm, Wanted(dtype))[1].values

    def gradient(self, grad: Tensor, wanted: Wanted, trains: bool, tape: list[Any]) -> tuple[Rows, Tensor | None]:
        """From that of the sum: the gradient of what came before the norm, and of its weight."""
        if self.norm is None and self.factor == 1:
            return passes.in_forms(grad, wanted), None
        weight, delta = (None, None) if self.norm is None else (tape.pop(), tape.pop())
        return passes.norm_derivative(grad, delta, weight, self.norm, None, self.factor, wanted, trains)[1:]


class Steps(NamedTuple):
    """What the nodes of one layer have prepared. A body that is called as it is has no projections."""

    mixer_entry: Entry
    heads: Heads | None
    mixer_exit: Exit
    mlp_entry: Entry
    gate: Gate | None
    mlp_exit: Exit


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def _backward(function: Callable[..., Any]) -> Any:
    """The forward pass has chosen the dtypes, whatever autocast is on when the gradients are asked for."""

    @functools.wraps(function)
    def without_autocast(*args: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args)

    return never_traced(without_autocast)


class BeforeMixer(torch.autograd.Function):
    """Gives `x` again, so that the residual's gradient comes here too; and then q, k and v, or else the norm."""

    @staticmethod
    def forward(
        ctx: Any, steps: Steps, x: Tensor, cos: Any, sin: Any, weight: Any, q_weight: Any, k_weight: Any, *params: Any
    ) -> tuple[Tensor, ...]:
        entry, heads, rows = steps.mixer_entry, steps.heads, _rows(x)
        ctx.steps, ctx.shape = steps, x.shape
        _, normed = passes.add_and_normalize(rows, None, 1.0, weight, entry.norm, entry.reads)
        if entry.projection is None or heads is None:
            ctx.save_for_backward(rows, weight)
            return x, unflattened(normed.values, x.shape)
        tape = [rows, weight]
        joined = entry.projection.forward(normed, params, tape, x.shape[1] == 1)
        cos, sin = _rows(cos), _rows(sin)
        has_norms = q_weight is not None or k_weight is not None
        ctx.save_for_backward(*tape, joined if has_norms else None, q_weight, k_weight, cos, sin)
        return x, *passes.rotate(joined, q_weight, k_weight, cos, sin, heads, x.shape[1])

    @staticmethod
    @_backward
    def backward(ctx: Any, residual: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_other_derivatives(residual)
        entry, heads = ctx.steps.mixer_entry, ctx.steps.heads
        x, weight, *tape = ctx.saved_tensors
        trains, trains_q, trains_k = ctx.needs_input_grad[4:7]
        of_q = of_k = None
        if entry.projection is None:
            of_normed, of_params = _rows(grads[0]), []
        else:
            *tape, joined, q_weight, k_weight, cos, sin = tape
            wanted = entry.projection.reads_of_grad
            of_joined, of_q, of_k = passes.rotation_derivative(
                grads, joined, q_weight, k_weight, cos, sin, heads, wanted, trains_q or trains_k
            )
            of_normed, of_params = entry.gradients(of_joined, x, weight, tape)
        of_x, _, of_weight = passes.norm_derivative(
            of_normed, x, weight, entry.norm, _rows(residual), 1.0, NOTHING, trains
        )
        of_q, of_k = of_q if trains_q else None, of_k if trains_k else None
        return None, of_x.view(ctx.shape), None, None, of_weight, of_q, of_k, *of_params


class AfterMixer(torch.autograd.Function):
    """`mixed` is what attention gives its last product, or else the mixer's result.

    It gives the layer's output; or, for an MLP that is called as it is, the residual stream and that MLP's input.
    """

    @staticmethod
    def forward(
        ctx: Any, steps: Steps, keeps: bool, x: Tensor, mixed: Tensor, first: Any, weight: Any, last: Any, *params: Any
    ) -> Any:
        """`first`, `weight` and `last` belong to the three norms. `keeps` says whether a backward pass may follow."""
        _, _, mixer_exit, entry, gate, mlp_exit = steps
        ctx.steps, ctx.shapes, ctx.mixed_dtype = steps, (x.shape, mixed.shape), mixed.dtype
        delta = _rows(mixed)
        is_generating = x.shape[1] == 1
        tape: list[Any] = []
        if (outer := mixer_exit.projection) is not None:
            tape.append(None if outer.reads_again == NOTHING else delta)
            delta = outer.forward(passes.in_forms(delta, outer.reads), params[: outer.param_count], tape, is_generating)
            params = params[outer.param_count :]
        delta = mixer_exit.normalized(delta, first, x.dtype, tape)
        summed, normed = passes.add_and_normalize(_rows(x), delta, mixer_exit.factor, weight, entry.norm, entry.reads)
        inner, down = entry.projection, mlp_exit.projection
        if inner is None or down is None or gate is None:
            ctx.save_for_backward(*tape, summed, weight)
            return unflattened(summed, x.shape), unflattened(normed.values, x.shape)
        del delta
        hidden = inner.forward(normed, params[: inner.param_count], tape, is_generating)
        del normed
        activated, cast = passes.activate(hidden, gate, down.reads, keeps and inner.reads.cast)
        tape += cast or (hidden, None)
        del hidden
        delta = down.forward(activated, params[inner.param_count :], tape, is_generating)
        delta = mlp_exit.normalized(delta, last, x.dtype, tape)
        ctx.save_for_backward(*tape, summed, weight)
        return unflattened(torch.add(summed, delta, alpha=mlp_exit.factor), x.shape)

    @staticmethod
    @_backward
    def backward(ctx: Any, grad: Tensor, of_normed: Any = None) -> tuple[Tensor | None, ...]:
        refuse_other_derivatives(grad)
        _, _, mixer_exit, entry, gate, mlp_exit = ctx.steps
        *tape, summed, weight = ctx.saved_tensors
        trains_first, trains, trains_last = ctx.needs_input_grad[4:7]
        grad, of_first, of_last = _rows(grad), None, None
        if gate is None:
            of_normed, of_mlp = _rows(of_normed), []
        else:
            down = mlp_exit.projection
            of_delta, of_last = mlp_exit.gradient(grad, down.reads_of_grad, trains_last, tape)
            of_activated, state = down.input_gradient(of_delta, tape)
            scales, hidden = tape.pop(), tape.pop()
            wanted = entry.projection.reads_of_grad, down.reads_again
            of_hidden, activated = passes.activation_derivative(of_activated, hidden, scales, gate, *wanted)
            of_down = down.gradients(state, activated)
            del of_delta, of_activated, activated, state
            of_normed, of_inner = entry.gradients(of_hidden, summed, weight, tape)
            of_mlp = of_inner + of_down
            del of_hidden
        outer = mixer_exit.projection
        wanted = Wanted(ctx.mixed_dtype) if outer is None else outer.reads_of_grad
        # The derivative of this norm also writes what the mixer's last product reads, unless another norm is between.
        is_direct = mixer_exit.norm is None and (outer is not None or mixer_exit.factor != 1)
        of_x, of_mixed, of_weight = passes.norm_derivative(
            of_normed, summed, weight, entry.norm, grad, mixer_exit.factor, wanted if is_direct else NOTHING, trains
        )
        if not is_direct:
            of_mixed, of_first = mixer_exit.gradient(of_x, wanted, trains_first, tape)
        of_outer = []
        if outer is not None:
            of_attended, state = outer.input_gradient(of_mixed, tape)
            attended = tape.pop()
            of_outer = outer.gradients(
                state, Rows() if attended is None else passes.in_forms(attended, outer.reads_again)
            )
            of_mixed = Rows(of_attended)
        of_inputs = of_x.view(ctx.shapes[0]), of_mixed.values.view(ctx.shapes[1])
        return None, None, *of_inputs, of_first, of_weight, of_last, *of_outer, *of_mlp
