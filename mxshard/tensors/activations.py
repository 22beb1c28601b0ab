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
from mxshard.kernels.products.tokens import Operand, aligned, as_operand, cast_launch, token_caster
from mxshard.runtime.dispatch import uses_triton
from mxshard.tensors.operands import cast_tokens, gated

_NOT_ROUTED = None, None, None  # the arguments of the cast that only experts have


class Wanted(NamedTuple):
    """The forms of some rows: values of `dtype`, unless that is None; and their cast, for a width that 16 divides."""

    dtype: torch.dtype | None = None
    cast: bool = False


NOTHING = Wanted()
_ONLY_CAST = Wanted(cast=True)


class Rows(NamedTuple):
    values: Any = None
    cast: Any = None


def _empty_rows(new: Callable[..., Tensor], tokens: int, width: int, wanted: Wanted) -> tuple[Any, Any, Any]:
    """Values, codes and scales."""
    values = None if wanted.dtype is None else new((tokens, width), (width, 1), wanted.dtype)
    if not wanted.cast:
        return values, None, None
    return values, new((tokens, width), (width, 1), E4M3), new((tokens, 1), (1, 1), FP32)


def _as_rows(values: Tensor | None, codes: Any, scales: Any) -> Rows:
    return Rows(values, None if codes is None else as_operand((codes, scales)))


def _in_forms(rows: Tensor, wanted: Wanted) -> Rows:
    """Of the twins."""
    values = None if wanted.dtype is None else rows.to(wanted.dtype, copy=True)
    return Rows(values, cast_tokens(rows.contiguous()) if wanted.cast else None)


def _aligned(*tensors: Tensor | None) -> tuple[list[Any], list[Any]]:
    """The tensors as a prepared launch needs them, and their dtypes."""
    return [x if x is None else aligned(x) for x in tensors], [x if x is None else x.dtype for x in tensors]


def _summed(parts: Tensor, like: Any) -> Tensor:
    """In the dtype of `like`. torch's own sum and conversion take three times as long on the host."""
    rows, width = parts.shape
    out = allocator_on(parts.device)((width,), (1,), like.dtype)
    norms.sum_launch(parts.device, width, like.dtype)(parts, out, rows=rows)
    return out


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
    if not uses_triton(device := x.device):
        x = x if delta is None else (x.float() + factor * delta.float()).to(x.dtype)
        return x, _in_forms(normalized(x.float(), weight, norm), wanted)
    inputs, dtypes = _aligned(x, delta, weight)
    tokens, width = x.shape
    new = allocator_on(device)
    summed = None if delta is None else new((tokens, width), (width, 1), x.dtype)
    outputs = _empty_rows(new, tokens, width, wanted)
    launch = norms.norm_launch(False, device, width, norm, factor, wanted, *dtypes)
    launch.over(tokens, *inputs, summed, *outputs)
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
    trains = trains and weight is not None
    if not uses_triton(device := grad.device):
        of_x, of_weight = grad.float(), None
        if weight is not None:
            of_x, of_weight = _derivatives(functools.partial(normalized, norm=norm), of_x, x, weight)
        of_x = of_x if residual is None else of_x + residual
        summed = None if residual is None else of_x.to(residual.dtype)
        return summed, _in_forms(of_x * factor, wanted), of_weight if trains else None
    inputs, dtypes = _aligned(grad, x, weight, residual)
    tokens, width = grad.shape
    new = allocator_on(device)
    summed = None if residual is None else new((tokens, width), (width, 1), residual.dtype)
    outputs = _empty_rows(new, tokens, width, wanted)
    launch = norms.norm_launch(True, device, width, norm, factor, wanted, trains, *dtypes)
    programs = launch.programs_for(tokens)
    parts = new((programs, width), (width, 1), FP32) if trains else None
    launch.over(programs, *inputs, summed, *outputs, parts, tokens=tokens)
    return summed, _as_rows(*outputs), None if parts is None else _summed(parts, weight)


def rotated(joined: Tensor, q_weight: Any, k_weight: Any, cos: Tensor, sin: Tensor, heads: Heads) -> list[Tensor]:
    """q, k and v of FP32 values, each [tokens, heads, size]. The tables have a row for each token, or each position."""
    q, k, v = (part.unflatten(1, (-1, heads.size)) for part in joined.split(heads.widths, 1))
    repeats = len(joined) // max(len(cos), 1), 1, heads.rotated // heads.angles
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
    tokens, width = joined.shape
    sequences = tokens // length
    size = heads.size
    if not uses_triton(device := joined.device):
        parts = rotated(joined.float(), q_weight, k_weight, cos, sin, heads)
        return [part.to(joined.dtype, copy=True).unflatten(0, (sequences, length)).transpose(1, 2) for part in parts]
    inputs, dtypes = _aligned(joined, q_weight, k_weight, cos, sin)
    new = allocator_on(device)
    q = new((sequences, heads.queries, length, size), _strides(heads.queries * size, length, size), joined.dtype)
    shape = sequences, heads.keys, length, size
    strides = _strides(heads.keys * size, length, size)
    k = new(shape, strides, joined.dtype)
    v = new(shape, strides, joined.dtype) if q_weight is None and k_weight is None else None
    launch = rotation.rotation_launch(False, device, heads, *dtypes)
    launch.over(tokens, *inputs, q, k, v, positions=cos.shape[0])
    if v is None:
        start = inputs[0].storage_offset() + width - heads.keys * size
        v = inputs[0].as_strided(shape, _strides(width, length, size), start)
    return [q, k, v]


def _strides(pitch: int, length: int, size: int) -> tuple[int, int, int, int]:
    """Of [sequences, heads, length, size], where each token has a row of `pitch` elements."""
    return length * pitch, size, pitch, 1


def _by_token(grad: Tensor) -> Tensor:
    """The same values, with a token's heads side by side. Attention's gradients mostly come so."""
    _, count, length, size = grad.shape
    if grad.stride() == _strides(count * size, length, size):
        return grad
    return grad.transpose(1, 2).contiguous().transpose(1, 2)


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
    sequences, _, length, size = grads[0].shape
    tokens = sequences * length
    of_q, of_k, of_v = heads.widths
    width = of_q + of_k + of_v
    trains = trains and (q_weight is not None or k_weight is not None)
    if not uses_triton(device := cos.device):
        joined = cos.new_zeros(tokens, width) if joined is None else joined
        function = functools.partial(rotated, cos=cos, sin=sin, heads=heads)
        grads = [grad.float().transpose(1, 2).flatten(0, 1) for grad in grads]
        of_joined, of_q_weight, of_k_weight = _derivatives(function, grads, joined, q_weight, k_weight)
        return _in_forms(of_joined, wanted), of_q_weight if trains else None, of_k_weight if trains else None
    inputs, dtypes = _aligned(*map(_by_token, grads), joined, q_weight, k_weight, cos, sin)
    new = allocator_on(device)
    outputs = _empty_rows(new, tokens, width, wanted)
    summed = of_q + of_k if heads.norms_span_all else 2 * size
    launch = rotation.rotation_launch(True, device, heads, wanted, trains, *dtypes)
    programs = launch.programs_for(tokens) if trains else tokens
    parts = new((programs, summed), (summed, 1), FP32) if trains else None
    launch.over(programs, *inputs, *outputs, parts, tokens=tokens, positions=cos.shape[0])
    if parts is None:
        return _as_rows(*outputs), None, None
    is_alike = q_weight is not None and k_weight is not None and q_weight.dtype == k_weight.dtype
    sums = _summed(parts, q_weight if is_alike else parts)
    of_q_weight, of_k_weight = sums.split_with_sizes((of_q, of_k) if heads.norms_span_all else (size, size))
    return _as_rows(*outputs), None if q_weight is None else of_q_weight, None if k_weight is None else of_k_weight


def activate(hidden: Tensor, gate: Gate, wanted: Wanted, casts_hidden: bool) -> tuple[Rows, Operand | None]:
    """The gated product of a gate and its up; and, to keep them in half the memory, their own cast."""
    if not uses_triton(device := hidden.device):
        return _in_forms(gated(hidden.float(), None, gate), wanted), cast_tokens(hidden) if casts_hidden else None
    tokens, width = hidden.shape
    new = allocator_on(device)
    values, codes, scales = _empty_rows(new, tokens, width // 2, wanted)
    _, kept, kept_scales = _empty_rows(new, tokens, width, _ONLY_CAST if casts_hidden else NOTHING)
    launch = cast_launch(device, width // 2, gate, casts_hidden, hidden.dtype, wanted, "forward")
    buffers = aligned(hidden), None, codes, scales, *_NOT_ROUTED, None, values, kept, kept_scales, None
    launch.over(launch.programs_for(tokens), *buffers, tokens=tokens)
    return _as_rows(values, codes, scales), as_operand((kept, kept_scales)) if casts_hidden else None


def activation_derivative(
    grad: Tensor, hidden: Tensor, hidden_scales: Tensor | None, gate: Gate, wanted: Wanted, again: Wanted
) -> tuple[Rows, Rows]:
    """The gradient of `hidden`, which has scales if it is a cast; and its gated product once more."""
    if not uses_triton(device := grad.device):
        rows = hidden.float() if hidden_scales is None else hidden.float() * hidden_scales
        return _in_forms(gated(rows, grad, gate), wanted), _in_forms(gated(rows, None, gate), again)
    tokens, cols = grad.shape
    new = allocator_on(device)
    values, codes, scales = _empty_rows(new, tokens, 2 * cols, wanted)
    product, *of_product = _empty_rows(new, tokens, cols, again)
    launch = cast_launch(device, cols, gate, True, hidden.dtype, grad.dtype, wanted, again)
    buffers = aligned(hidden), aligned(grad), codes, scales, *_NOT_ROUTED, hidden_scales, values, *of_product, product
    launch.over(launch.programs_for(tokens), *buffers, tokens=tokens)
    return _as_rows(values, codes, scales), _as_rows(product, *of_product)


def in_forms(x: Tensor, wanted: Wanted) -> Rows:
    """Rows as they are, or converted."""
    values = None if wanted.dtype is None else x.to(wanted.dtype)
    if not wanted.cast:
        return Rows(values)
    cast = token_caster(x.device, x.shape[1], None, x.dtype) if uses_triton(x.device) else cast_tokens
    return Rows(values, cast(x))
