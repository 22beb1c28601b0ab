"""The passes between the products of a decoder layer, each dispatched to Triton or to its torch twin.

Tensors are contiguous [tokens, features]. A pass computes in FP32, and leaves its result in the forms that are wanted.
A twin's derivative is autograd's. Callers check arguments, and no tracer sees these calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.formats.gates import Gate
from mxshard.formats.layers import Heads, Norm
from mxshard.kernels.launcher import allocator_on
from mxshard.kernels.layers import norms, rotation
from mxshard.kernels.products.tiles import E4M3, FP32
from mxshard.kernels.products.tokens import Operand, aligned, as_operand, cast_launch
from mxshard.runtime.dispatch import uses_triton
from mxshard.tensors.operands import cast_tokens, gated

_NO_NORM = Norm(0.0, 0.0)


class Wanted(NamedTuple):
    """The forms of some rows: values of `dtype` unless that is None; and their cast, whose width is a multiple of 16."""

    dtype: torch.dtype | None = None
    cast: bool = False


NOTHING = Wanted()


class Rows(NamedTuple):
    values: Any = None
    cast: Any = None


def _empty_rows(like: Tensor, width: int, wanted: Wanted) -> tuple[Any, Any, Any]:
    """Values, codes and scales."""
    new, shape, strides = allocator_on(like.device), (len(like), width), (width, 1)
    values = None if wanted.dtype is None else new(shape, strides, wanted.dtype)
    return (
        (values, new(shape, strides, E4M3), new((shape[0], 1), (1, 1), FP32)) if wanted.cast else (values, None, None)
    )


def _as_rows(values: Tensor | None, codes: Any, scales: Any) -> Rows:
    return Rows(values, None if codes is None else as_operand((codes, scales)))


def _in_forms(rows: Tensor, wanted: Wanted) -> Rows:
    """Of the twins."""
    return Rows(
        wanted.dtype and rows.to(wanted.dtype, copy=True), cast_tokens(rows.contiguous()) if wanted.cast else None
    )


def _aligned(*tensors: Tensor | None) -> tuple[list[Any], list[Any]]:
    """The tensors as a prepared launch needs them, and their dtypes."""
    return [x if x is None else aligned(x) for x in tensors], [x if x is None else x.dtype for x in tensors]


def _derivatives(function: Callable[..., Any], grads: Any, *inputs: Tensor | None) -> list[Any]:
    with torch.enable_grad():
        leaves = [None if x is None else x.detach().float().requires_grad_() for x in inputs]
        found = iter(torch.autograd.grad(function(*leaves), [x for x in leaves if x is not None], grads))
    return [None if x is None else next(found) for x in leaves]


def normalized(x: Tensor, weight: Tensor | None, norm: Norm | None) -> Tensor:
    """Over the last dimension of FP32 values."""
    if weight is None or norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * (weight.float() + norm.offset)


def add_and_normalize(
    x: Tensor, delta: Tensor | None, factor: float, weight: Tensor | None, norm: Norm | None, wanted: Wanted
) -> tuple[Tensor, Rows]:
    """x + factor * delta, in the dtype of x; and its norm."""
    if not uses_triton(x.device):
        summed = x if delta is None else (x.float() + factor * delta.float()).to(x.dtype)
        return summed, _in_forms(normalized(summed.float(), weight, norm), wanted)
    inputs, dtypes = _aligned(x, delta, weight)
    width, summed = x.shape[1], None if delta is None else torch.empty_like(x)
    outputs = _empty_rows(x, width, wanted)
    launch = norms.norm_launch(norms.norm_kernel, x.device, width, (*(norm or _NO_NORM), factor), wanted, *dtypes)
    launch.over(len(x), *inputs, summed, *outputs)
    return x if summed is None else summed, _as_rows(*outputs)


def norm_derivative(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    factor: float,
    wanted: Wanted,
    trains: bool,
) -> tuple[Any, Rows, Tensor | None]:
    """The gradient of x plus any `residual`, in the dtype of that; the same times `factor`; and that of the weight."""
    if not uses_triton(grad.device):
        of_x, of_weight = grad.float(), None
        if weight is not None:
            of_x, of_weight = _derivatives(functools.partial(normalized, norm=norm), of_x, x, weight)
        of_x = of_x if residual is None else of_x + residual
        summed = None if residual is None else of_x.to(residual.dtype)
        return summed, _in_forms(of_x * factor, wanted), of_weight if trains else None
    inputs, dtypes = _aligned(grad, x, weight, residual)
    (tokens, width), summed = grad.shape, None if residual is None else torch.empty_like(residual)
    outputs = _empty_rows(grad, width, wanted)
    programs = norms.summing_programs(tokens, width) if trains else tokens
    parts = allocator_on(grad.device)((programs, width), (width, 1), FP32) if trains else None
    numbers = *(norm or _NO_NORM), factor
    launch = norms.norm_launch(norms.norm_derivative_kernel, grad.device, width, numbers, wanted, trains, *dtypes)
    launch.over(programs, *inputs, summed, *outputs, parts, tokens=tokens)
    return summed, _as_rows(*outputs), None if parts is None else parts.sum(0)


def rotated(joined: Tensor, q_weight: Any, k_weight: Any, cos: Tensor, sin: Tensor, heads: Heads) -> list[Tensor]:
    """q, k and v of FP32 values, each [tokens, heads, size]. The tables have a row for each token, or each position."""
    q, k, v = (part.unflatten(1, (-1, heads.size)) for part in joined.split(heads.widths, 1))
    repeats = len(joined) // len(cos), 1, heads.rotated // heads.angles
    cos, sin = (table.float()[:, None].repeat(repeats) for table in (cos, sin))
    results = []
    for x, weight, norm in ((q, q_weight, heads.q_norm), (k, k_weight, heads.k_norm)):
        x = normalized(x.flatten(1) if heads.norms_span_all else x, weight, norm).view_as(x)
        first, second, rest = x.split([heads.rotated // 2, heads.rotated // 2, heads.size - heads.rotated], 2)
        turned = torch.cat([first, second], 2) * cos + torch.cat([-second, first], 2) * sin
        results.append(torch.cat([turned, rest], 2))
    return [*results, v]


def rotate(
    joined: Tensor, q_weight: Any, k_weight: Any, cos: Tensor, sin: Tensor, heads: Heads, length: int
) -> list[Tensor]:
    """q, k and v as attention takes them: [sequences, heads, length, size], with a token's heads side by side.

    With norms, `joined` is kept for their derivative, and so v is a view of it.
    """
    sequences, size = len(joined) // length, heads.size
    if not uses_triton(joined.device):
        parts = rotated(joined.float(), q_weight, k_weight, cos, sin, heads)
        return [part.to(joined.dtype, copy=True).view(sequences, length, -1, size).transpose(1, 2) for part in parts]
    new, is_kept = allocator_on(joined.device), q_weight is not None or k_weight is not None
    counts = (heads.queries, heads.keys) if is_kept else (heads.queries, heads.keys, heads.keys)
    parts = [new((sequences, n, length, size), (length * n * size, size, n * size, 1), joined.dtype) for n in counts]
    inputs, dtypes = _aligned(joined, q_weight, k_weight, cos, sin)
    launch = rotation.rotation_launch(rotation.rotation_kernel, joined.device, heads, *dtypes)
    launch.over(len(joined), *inputs, parts[0], parts[1], None if is_kept else parts[2], positions=len(cos))
    if is_kept:
        width = joined.shape[1]
        parts.append(joined.as_strided(parts[1].shape, (length * width, size, width, 1), width - heads.keys * size))
    return parts


def rotation_derivative(
    grads: Any,
    joined: Any,
    q_weight: Any,
    k_weight: Any,
    cos: Tensor,
    sin: Tensor,
    heads: Heads,
    wanted: Wanted,
    trains: bool,
) -> tuple[Rows, Any, Any]:
    """From the gradients of `rotate`'s results: those of `joined`, and of the two weights. Only norms need `joined`."""
    grads = [grad.transpose(1, 2).contiguous().view(-1, *grad.shape[1::2]) for grad in grads]
    (tokens, *_), width, device = grads[0].shape, sum(heads.widths), cos.device
    if not uses_triton(device):
        joined = cos.new_zeros(tokens, width) if joined is None else joined
        function = functools.partial(rotated, cos=cos, sin=sin, heads=heads)
        of_joined, *of_weights = _derivatives(function, [grad.float() for grad in grads], joined, q_weight, k_weight)
        return _in_forms(of_joined, wanted), of_weights[0], of_weights[1]
    inputs, dtypes = _aligned(*grads, joined, q_weight, k_weight, cos, sin)
    outputs, of_q, of_k = _empty_rows(grads[0], width, wanted), *heads.widths[:2]
    programs = norms.summing_programs(tokens, width) if trains else tokens
    parts = allocator_on(device)((programs, of_q + of_k), (of_q + of_k, 1), FP32) if trains else None
    launch = rotation.rotation_launch(rotation.rotation_derivative_kernel, device, heads, wanted, trains, *dtypes)
    launch.over(programs, *inputs, *outputs, parts, tokens=tokens, positions=len(cos))
    if parts is None:
        return _as_rows(*outputs), None, None
    if heads.norms_span_all:
        return _as_rows(*outputs), *parts.sum(0).split_with_sizes([of_q, of_k])  # type: ignore[return-value]
    by_head = parts.view(programs, -1, heads.size).split_with_sizes([heads.queries, heads.keys], 1)
    return _as_rows(*outputs), by_head[0].sum((0, 1)), by_head[1].sum((0, 1))


def activate(hidden: Tensor, gate: Gate, wanted: Wanted, casts_hidden: bool) -> tuple[Rows, Operand | None]:
    """The gated product of a gate and its up; and, to keep them in half the memory, their own cast."""
    if not uses_triton(hidden.device):
        return _in_forms(gated(hidden.float(), None, gate), wanted), cast_tokens(hidden) if casts_hidden else None
    cols = hidden.shape[1] // 2
    values, codes, scales = _empty_rows(hidden, cols, wanted)
    _, kept, kept_scales = _empty_rows(hidden, 2 * cols, Wanted(cast=casts_hidden))
    launch = cast_launch(hidden.device, cols, gate, casts_hidden, hidden.dtype, wanted, "forward")
    launch.over(len(hidden), hidden, None, codes, scales, None, None, None, None, values, kept, kept_scales, None)
    return _as_rows(values, codes, scales), as_operand((kept, kept_scales)) if casts_hidden else None


def activation_derivative(
    grad: Tensor, hidden: Tensor, hidden_scales: Tensor | None, gate: Gate, wanted: Wanted, again: Wanted
) -> tuple[Rows, Rows]:
    """The gradient of `hidden`, which has scales if it is a cast; and its gated product once more."""
    if not uses_triton(grad.device):
        rows = hidden.float() if hidden_scales is None else hidden.float() * hidden_scales
        return _in_forms(gated(rows, grad, gate), wanted), _in_forms(gated(rows, None, gate), again)
    cols = grad.shape[1]
    values, codes, scales = _empty_rows(grad, 2 * cols, wanted)
    product, *of_product = _empty_rows(grad, cols, again)
    launch = cast_launch(grad.device, cols, gate, True, hidden.dtype, grad.dtype, wanted, again)
    launch.over(len(grad), hidden, grad, codes, scales, None, None, None, hidden_scales, values, *of_product, product)
    return _as_rows(values, codes, scales), _as_rows(product, *of_product)


def in_forms(x: Tensor, wanted: Wanted) -> Rows:
    """Rows as they are, or converted."""
    return Rows(wanted.dtype and x.to(wanted.dtype), cast_tokens(x) if wanted.cast else None)
