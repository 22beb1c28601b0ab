"""The cast of tokens, each under a scale of its own, with any gated activation or its derivative fused in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxshard.formats.gates import Gate
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats
from mxshard.kernels.launcher import KernelConstant, Prepared, allocator_on, format_of
from mxshard.kernels.per_tensor import scale_for
from mxshard.kernels.products.tiles import E4M3, FP32

# The most columns that stay in registers, and the columns for each warp.
ROWS = {"cast": (32768, 1024), "activation": (32768, 1024), "derivative": (16384, 512)}
_LOOPED_AT_ONCE = 4096


class Operand(NamedTuple):
    """One side of a GEMM: E4M3 codes, and their float32 scales."""

    codes: Tensor
    scales: Tensor

    @property
    def over_tokens(self) -> Operand:
        """What a weight's gradient needs of a cast of tokens. With a scale for each token, that is the same cast."""
        return self


# `Operand(*pair)` in a third of the host time, for code that is never traced.
as_operand: Callable[[tuple[Tensor, Tensor]], Operand] = functools.partial(tuple.__new__, Operand)


class KernelGate(KernelConstant):
    """A `Gate` as kernels see it: the constant `GATE`."""


@functools.cache
def gate_of(gate: Gate | None) -> KernelGate | None:
    if gate is None:
        return None
    return KernelGate(**{each.name: getattr(gate, each.name) for each in dataclasses.fields(gate) if each.init})


@triton.jit
def _activate(x: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. Each activation is x times a weight between 0 and 1."""
    if GATE.function == "gelu":
        weight = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * weight, weight + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        inner, inner_slope = x * GATE.sharpness, GATE.sharpness
        if GATE.function == "gelu_tanh":
            inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
            inner_slope = 1.5957691216057308 + 0.21406444881780076 * x * x
        weight = tl.fdiv(1.0, 1.0 + tl.exp(-inner))
        return x * weight, weight + x * weight * (1.0 - weight) * inner_slope


@triton.jit
def _columns(start: tl.tensor, COUNT: tl.constexpr, AT_ONCE: tl.constexpr) -> tl.tensor:
    return (start >> 4) * 16 + tl.max_contiguous(tl.arange(0, COUNT), AT_ONCE)


@triton.jit
def _load(
    row: tl.tensor, start: tl.tensor, cols: tl.tensor, COUNT: tl.constexpr, AT_ONCE: tl.constexpr = 8
) -> tl.tensor:
    col = _columns(start, COUNT, AT_ONCE)
    return formats.widen(tl.load(row + col, col < cols, other=0.0))


@triton.jit
def values_to_cast(
    source: tl.tensor,
    grad: tl.tensor,
    start: tl.tensor,
    cols: tl.tensor,
    COUNT: tl.constexpr,
    GATE: tl.constexpr,
    AT_ONCE: tl.constexpr = 8,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What is cast at these columns of a token. Only a derivative has two halves; otherwise they are the same.

    The third result, for a derivative, is the gated product times its gradient.
    """
    if GATE is None:
        x = _load(source, start, cols, COUNT)
        return x, x, x
    else:
        if GATE.is_interleaved != 0:
            gate, up = tl.split(tl.reshape(_load(source, 2 * start, 2 * cols, 2 * COUNT, 2 * AT_ONCE), (COUNT, 2)))
        else:
            gate, up = _load(source, start, cols, COUNT), _load(source + cols, start, cols, COUNT)
        if GATE.limit != 0:
            is_gate_cut, is_up_cut = gate > GATE.limit, tl.abs(up) > GATE.limit
            gate = tl.minimum(gate, GATE.limit, tl.PropagateNan.ALL)
            up = tl.clamp(up, -GATE.limit, GATE.limit, tl.PropagateNan.ALL)
        if GATE.offset != 0:
            up += GATE.offset
        value, slope = _activate(gate, GATE)
        if grad is None:
            return value * up, value * up, up
        else:
            g = _load(grad, start, cols, COUNT, AT_ONCE)
            of_gate, of_up = g * up * slope, g * value
            if GATE.limit != 0:
                return tl.where(is_gate_cut, 0.0, of_gate), tl.where(is_up_cut, 0.0, of_up), of_up * up
            else:
                return of_gate, of_up, of_up * up


@triton.jit
def _largest_of(values: tl.tuple) -> tl.tensor:
    return tl.maximum(formats.magnitude(values[0]), formats.magnitude(values[1]))


@triton.jit
def _store(
    row: tl.tensor, x: tl.tensor, start: tl.tensor, pitch: tl.tensor, AT_ONCE: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    col = _columns(start, x.shape[0], AT_ONCE)
    tl.store(row + col, formats.encode(x, FORMAT), col < pitch)


@triton.jit
def _store_codes(
    codes: tl.tensor,
    values: tl.tuple,
    factor: tl.tensor,
    start: tl.tensor,
    pitch: tl.tensor,
    BOTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FORMAT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    if BOTH and INTERLEAVED:
        _store(codes, tl.interleave(values[0], values[1]) * factor, 2 * start, 2 * pitch, 2 * AT_ONCE, FORMAT)
    else:
        _store(codes, values[0] * factor, start, pitch, AT_ONCE, FORMAT)
        if BOTH:
            _store(codes + pitch, values[1] * factor, start, pitch, AT_ONCE, FORMAT)


@triton.jit(do_not_specialize_on_alignment=["pairs", "weights"])
def cast_tokens_kernel(
    source: tl.tensor,
    grad: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    weight_grads: tl.tensor,
    cols: tl.tensor,
    GATE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    LOOPED: tl.constexpr,
) -> None:
    """A program casts one token. Its first HEAD + TAIL columns stay in registers, and any others are read twice.

    With `pairs`, the rows are those of experts, and the router's weight for a row goes into its scale.
    """
    token, pitch, zero = tl.program_id(0).to(tl.int64), tl.cdiv(cols, 16) * 16, cols * 0
    BOTH: tl.constexpr = grad is not None
    INTERLEAVED: tl.constexpr = False if GATE is None else GATE.is_interleaved != 0
    # A thread's columns of a half. Triton gives tensors of one shape one layout, and a tail's row may be a head's half.
    AT_ONCE: tl.constexpr = 4 if INTERLEAVED else 8
    TAIL_AT_ONCE: tl.constexpr = 2 if INTERLEAVED and BOTH else AT_ONCE
    if pairs is not None:
        pair = tl.load(pairs + token)
        if pair < 0:
            return
        weight = formats.widen(tl.load(weights + pair))
    source += token * cols * (1 if GATE is None else 2)
    codes += token * pitch * (2 if BOTH else 1)
    if BOTH:
        grad += token * cols
    head = values_to_cast(source, grad, zero, cols, HEAD, GATE, AT_ONCE)
    if TAIL:
        tail = values_to_cast(source, grad, zero + HEAD, cols, TAIL, GATE, TAIL_AT_ONCE)
    largest, total = tl.max(_largest_of(head)), tl.sum(head[2])
    if TAIL:
        largest, total = tl.maximum(largest, tl.max(_largest_of(tail))), total + tl.sum(tail[2])
    if LOOPED:
        start, most, sums = zero + HEAD + TAIL, tl.zeros((LOOPED,), tl.int32), tl.zeros((LOOPED,), tl.float32)
        while start < cols:
            part = values_to_cast(source, grad, start, cols, LOOPED, GATE, AT_ONCE)
            most, sums, start = tl.maximum(most, _largest_of(part)), sums + part[2], start + LOOPED
        largest, total = tl.maximum(largest, tl.max(most)), total + tl.sum(sums)
    factor = scale_for(formats.as_float(largest), FORMAT)
    scale = tl.where(largest == 0, 0.0, tl.div_rn(1.0, factor))
    tl.store(scales + token, scale if pairs is None else scale * weight)
    if weight_grads is not None:
        tl.store(weight_grads + pair, formats.narrow(total, weight_grads.dtype.element_ty, FORMAT.native))
    _store_codes(codes, head, factor, zero, pitch, BOTH, INTERLEAVED, FORMAT, AT_ONCE)
    if TAIL:
        _store_codes(codes, tail, factor, zero + HEAD, pitch, BOTH, INTERLEAVED, FORMAT, TAIL_AT_ONCE)
    if LOOPED:
        start = zero + HEAD + TAIL
        while start < cols:
            part = values_to_cast(source, grad, start, cols, LOOPED, GATE, AT_ONCE)
            _store_codes(codes, part, factor, start, pitch, BOTH, INTERLEAVED, FORMAT, AT_ONCE)
            start += LOOPED


def aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


def cast_pitch(width: int, gate: Gate | None, has_grad: bool) -> int:
    """The length of a row of codes."""
    return width // 2 if gate and not has_grad else (width + 15) // 16 * 16


def token_caster(device: torch.device, width: int, gate: Gate | None, *dtypes: torch.dtype) -> Callable[..., Any]:
    """Does what `cast_tokens` does, while the current device stays. `dtypes` are those of `x` and any `grad`."""
    run = cast_launch(device, width // (2 if gate else 1), gate, len(dtypes) > 1, *dtypes).over
    new, pitch = allocator_on(device), cast_pitch(width, gate, len(dtypes) > 1)

    def cast(x: Tensor, grad: Tensor | None = None) -> Operand:
        tokens = x.numel() // width
        codes, scales = new((tokens, pitch), (pitch, 1), E4M3), new((tokens, 1), (1, 1), FP32)
        run(tokens, aligned(x), grad if grad is None else aligned(grad), codes, scales, None, None, None)
        return as_operand((codes, scales))

    return cast


@functools.cache
def cast_launch(device: torch.device, cols: int, gate: Gate | None, has_grad: bool, *dtypes: Any) -> Prepared:
    """`dtypes` tell apart the calls whose buffers differ."""
    assert cols > 1  # Triton would fold that in, and ptxas 12.8 then garbles the padding
    held, for_each_warp = ROWS["derivative" if has_grad else "activation" if gate else "cast"]
    head = min(max(1 << (cols.bit_length() - 1), 256), held)
    tail = max(triton.next_power_of_2(cols - head), 256) if head < min(cols, held) else 0
    looped, warps = _LOOPED_AT_ONCE * (head + tail < cols), min(max(max(head, 2 * tail) // for_each_warp, 1), 32)
    constants: dict[str, Any] = {"GATE": gate_of(gate), "FORMAT": format_of(SQUARE, device)}
    return Prepared(cast_tokens_kernel, (), device, cols, **constants, HEAD=head, TAIL=tail, LOOPED=looped, warps=warps)
