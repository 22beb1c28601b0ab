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
from mxshard.kernels import formats, turns
from mxshard.kernels.launcher import KernelConstant, Prepared, allocator_on, format_of
from mxshard.kernels.per_tensor import scale_for
from mxshard.kernels.products.tiles import E4M3, FP32

# The most columns that stay in registers, and the columns for each warp.
ROWS = {"cast": (32768, 1024), "activation": (32768, 1024), "derivative": (16384, 512)}
# For a longer token: the columns that stay, those of a round, the warps, and the registers of a thread. Two such
# programs share a multiprocessor, so that one computes while the other waits.
_LONG_ROWS = 4096, 4096, 16, 64
_NARROWEST_IN_TURNS = 2048  # narrower programs share a multiprocessor with enough others
_ONLY_THE_CAST = (None,) * 8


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
def _sigmoid(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:  # Triton's exponential and division each spend three more instructions on subnormal numbers
        PTX: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        return tl.inline_asm_elementwise(PTX, "=f,f", [x * -1.4426950408889634], tl.float32, True, pack=1)
    else:
        return tl.fdiv(1.0, 1.0 + tl.exp(-x))


@triton.jit
def _activate(x: tl.tensor, GATE: tl.constexpr, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. Each activation is x times a weight between 0 and 1."""
    if GATE.function == "gelu":
        weight = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * weight, weight + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        inner, inner_slope = x * GATE.sharpness, GATE.sharpness
        if GATE.function == "gelu_tanh":
            inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
            inner_slope = 1.5957691216057308 + 0.21406444881780076 * x * x
        weight = _sigmoid(inner, NATIVE)
        return x * weight, weight + x * weight * (1.0 - weight) * inner_slope


@triton.jit
def _columns(start: tl.tensor, COUNT: tl.constexpr, AT_ONCE: tl.constexpr) -> tl.tensor:
    return (start >> 4) * 16 + tl.max_contiguous(tl.arange(0, COUNT), AT_ONCE)


@triton.jit
def _load(
    row: tl.tensor,
    start: tl.tensor,
    cols: tl.tensor,
    COUNT: tl.constexpr,
    AT_ONCE: tl.constexpr = 8,
    scale: tl.tensor = None,
    FORMAT: tl.constexpr = None,
) -> tl.tensor:
    """With a scale, the row holds codes."""
    col = _columns(start, COUNT, AT_ONCE)
    if scale is None:
        return formats.widen(tl.load(row + col, col < cols, other=0.0))
    else:
        return formats.decode(tl.load(row + col, col < cols, other=0), FORMAT) * tl.load(scale)


@triton.jit
def values_to_cast(
    source: tl.tensor,
    grad: tl.tensor,
    start: tl.tensor,
    cols: tl.tensor,
    COUNT: tl.constexpr,
    GATE: tl.constexpr,
    FORMAT: tl.constexpr,
    AT_ONCE: tl.constexpr = 8,
    scale: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """At these columns of a token: the two halves of the result, those of the side result, and a term of a sum.

    Only a derivative has two halves; otherwise they are the same. Its side result is the gated product, and its term
    is that times its gradient. The side result of a gated product is the gate and up themselves.
    """
    if GATE is None:
        x = _load(source, start, cols, COUNT)
        return x, x, x, x, x
    else:
        if GATE.is_interleaved != 0:
            both = _load(source, 2 * start, 2 * cols, 2 * COUNT, 2 * AT_ONCE, scale, FORMAT)
            given_gate, given_up = tl.split(tl.reshape(both, (COUNT, 2)))
        else:
            given_gate = _load(source, start, cols, COUNT, 8, scale, FORMAT)
            given_up = _load(source + cols, start, cols, COUNT, 8, scale, FORMAT)
        gate, up = given_gate, given_up
        if GATE.limit != 0:
            gate = tl.minimum(gate, GATE.limit, tl.PropagateNan.ALL)
            up = tl.clamp(up, -GATE.limit, GATE.limit, tl.PropagateNan.ALL)
        if GATE.offset != 0:
            up += GATE.offset
        value, slope = _activate(gate, GATE, FORMAT.native)
        product = value * up
        if grad is None:
            return product, product, given_gate, given_up, up
        else:
            g = _load(grad, start, cols, COUNT, AT_ONCE)
            of_gate, of_up = g * up * slope, g * value
            term = of_up * up
            if GATE.limit != 0:
                of_gate = tl.where(given_gate > GATE.limit, 0.0, of_gate)
                of_up = tl.where(tl.abs(given_up) > GATE.limit, 0.0, of_up)
            return of_gate, of_up, product, product, term


@triton.jit
def largest_of(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """As bits. It takes one instruction, and their two magnitudes would take three."""
    return tl.maximum(tl.abs(first), tl.abs(second), tl.PropagateNan.ALL).to(tl.int32, bitcast=True)


@triton.jit
def store_values(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> None:
    """FP32 values, as codes if the pointers are to bytes."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, formats.encode(x, FORMAT), mask)
    else:
        tl.store(pointers, formats.narrow(x, pointers.dtype.element_ty, FORMAT.native), mask)


@triton.jit
def store_scale(pointer: tl.tensor, largest: tl.tensor, FORMAT: tl.constexpr, weight: tl.tensor = 1.0) -> tl.tensor:
    """Stores a token's scale times `weight`, given the bits of its amax. Returns what its values are multiplied by."""
    factor = scale_for(formats.as_float(largest), FORMAT)
    tl.store(pointer, tl.where(largest == 0, 0.0, tl.div_rn(1.0, factor)) * weight)
    return factor


@triton.jit
def _store_halves(
    out: tl.tensor,
    halves: tl.tuple,
    place: tl.tuple,
    BOTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FORMAT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`place` is the token, the first column here, and the length of a half. Codes pad that to a multiple of 16."""
    token, start, pitch = place
    if out.dtype.element_ty == tl.uint8:
        pitch = tl.cdiv(pitch, 16) * 16
    row = out + token * pitch * (2 if BOTH else 1)
    if BOTH and INTERLEAVED:
        col = _columns(2 * start, 2 * halves[0].shape[0], 2 * AT_ONCE)
        store_values(row + col, tl.interleave(halves[0], halves[1]), col < 2 * pitch, FORMAT)
    else:
        col = _columns(start, halves[0].shape[0], AT_ONCE)
        store_values(row + col, halves[0], col < pitch, FORMAT)
        if BOTH:
            store_values(row + pitch + col, halves[1], col < pitch, FORMAT)


@triton.jit
def _store_results(
    outputs: tl.tuple,
    results: tl.tuple,
    place: tl.tuple,
    BOTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FORMAT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`outputs` holds the values, the codes and the factor of the result, and then those of the side result."""
    for side in tl.static_range(2):
        first, second = results[2 * side], results[2 * side + 1]
        if outputs[3 * side] is not None:
            _store_halves(outputs[3 * side], (first, second), place, side != BOTH, INTERLEAVED, FORMAT, AT_ONCE)
        if outputs[3 * side + 1] is not None:
            scaled = first * outputs[3 * side + 2], second * outputs[3 * side + 2]
            _store_halves(outputs[3 * side + 1], scaled, place, side != BOTH, INTERLEAVED, FORMAT, AT_ONCE)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["pairs", "weights"])
def cast_tokens_kernel(
    source: tl.tensor,
    grad: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    weight_grads: tl.tensor,
    source_scales: tl.tensor,
    values: tl.tensor,
    side_codes: tl.tensor,
    side_scales: tl.tensor,
    side_values: tl.tensor,
    tokens: tl.tensor,
    cols: tl.tensor,
    GATE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    LOOPED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A token's first HEAD + TAIL columns stay in registers, and any others are read twice.

    The result and the side result of `values_to_cast` are each stored as codes, as values, as both or not at all.
    With `source_scales` the source is a cast. With `pairs`, the rows are those of experts, and the router's weight
    for a row goes into the scales of its gated product and of its derivative. With one stage a program casts one
    token, and with more the programs take them in turn.
    """
    zero = cols * 0
    BOTH: tl.constexpr = grad is not None
    INTERLEAVED: tl.constexpr = False if GATE is None else GATE.is_interleaved != 0
    # The columns of a half that one thread holds. Triton gives all tensors of one shape the same layout, and an
    # interleaved row of the tail can have the shape of a half of the head.
    AT_ONCE: tl.constexpr = 4 if INTERLEAVED else 8
    TAIL_AT_ONCE: tl.constexpr = 2 if INTERLEAVED and (BOTH or side_codes is not None) else AT_ONCE
    if pairs is not None:  # noqa: SIM102
        if tl.load(pairs + tl.program_id(0)) < 0:  # the rows that have no pair come last
            return
    own_tokens = 1 if STAGES == 1 else tl.cdiv(tokens - tl.program_id(0), tl.num_programs(0))
    for turn in tl.range(own_tokens, num_stages=STAGES):
        token = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64)
        weight = 1.0
        if pairs is not None:
            pair = tl.load(pairs + token)
            weight = formats.widen(tl.load(weights + pair, pair >= 0, other=0.0))
        row = source + token * cols * (1 if GATE is None else 2)
        of_row = grad + token * cols if BOTH else None
        scale = None if source_scales is None else source_scales + token
        if LOOPED:  # the loop would wait for the memory in each of its rounds
            turns.prefetch(row, cols * (1 if GATE is None else 2), True, FORMAT)
            if BOTH:
                turns.prefetch(of_row, cols, True, FORMAT)
        head = values_to_cast(row, of_row, zero, cols, HEAD, GATE, FORMAT, AT_ONCE, scale)
        if TAIL:
            tail = values_to_cast(row, of_row, zero + HEAD, cols, TAIL, GATE, FORMAT, TAIL_AT_ONCE, scale)
        largest = tl.max(largest_of(head[0], head[1]))
        side_largest = tl.max(largest_of(head[2], head[3]))
        total = tl.sum(head[4])
        if TAIL:
            largest = tl.maximum(largest, tl.max(largest_of(tail[0], tail[1])))
            side_largest = tl.maximum(side_largest, tl.max(largest_of(tail[2], tail[3])))
            total += tl.sum(tail[4])
        if LOOPED:
            start = zero + HEAD + TAIL
            most, side_most = tl.zeros((LOOPED,), tl.int32), tl.zeros((LOOPED,), tl.int32)
            sums = tl.zeros((LOOPED,), tl.float32)
            while start < cols:
                part = values_to_cast(row, of_row, start, cols, LOOPED, GATE, FORMAT, AT_ONCE, scale)
                most = tl.maximum(most, largest_of(part[0], part[1]))
                side_most = tl.maximum(side_most, largest_of(part[2], part[3]))
                sums += part[4]
                start += LOOPED
            largest = tl.maximum(largest, tl.max(most))
            side_largest = tl.maximum(side_largest, tl.max(side_most))
            total += tl.sum(sums)
        factor, side_factor = 1.0, 1.0
        if codes is not None:
            factor = store_scale(scales + token, largest, FORMAT, weight)
        if side_codes is not None:
            side_factor = store_scale(side_scales + token, side_largest, FORMAT, weight if BOTH else 1.0)
        if weight_grads is not None:
            store_values(weight_grads + pair, total, pair >= 0, FORMAT)
        outputs = values, codes, factor, side_values, side_codes, side_factor
        _store_results(outputs, head, (token, zero, cols), BOTH, INTERLEAVED, FORMAT, AT_ONCE)
        if TAIL:
            _store_results(outputs, tail, (token, zero + HEAD, cols), BOTH, INTERLEAVED, FORMAT, TAIL_AT_ONCE)
        if LOOPED:
            start = zero + HEAD + TAIL
            while start < cols:
                part = values_to_cast(row, of_row, start, cols, LOOPED, GATE, FORMAT, AT_ONCE, scale)
                _store_results(outputs, part, (token, start, cols), BOTH, INTERLEAVED, FORMAT, AT_ONCE)
                start += LOOPED


def aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


def cast_pitch(width: int, gate: Gate | None, has_grad: bool) -> int:
    """The length of a row of codes."""
    return width // 2 if gate and not has_grad else (width + 15) // 16 * 16


def token_caster(device: torch.device, width: int, gate: Gate | None, *dtypes: torch.dtype) -> Callable[..., Any]:
    """Does what `cast_tokens` does, while the current device stays. `dtypes` are those of `x` and any `grad`."""
    launch = cast_launch(device, width // (2 if gate else 1), gate, len(dtypes) > 1, *dtypes)
    new, pitch = allocator_on(device), cast_pitch(width, gate, len(dtypes) > 1)

    def cast(x: Tensor, grad: Tensor | None = None) -> Operand:
        tokens = x.numel() // width
        codes, scales = new((tokens, pitch), (pitch, 1), E4M3), new((tokens, 1), (1, 1), FP32)
        inputs = aligned(x), grad if grad is None else aligned(grad)
        launch.over(launch.programs_for(tokens), *inputs, codes, scales, *_ONLY_THE_CAST, tokens=tokens)
        return as_operand((codes, scales))

    return cast


@functools.cache
def cast_launch(device: torch.device, cols: int, gate: Gate | None, holds_more: bool, *dtypes: Any) -> Prepared:
    """A derivative or a side result `holds_more` in registers. `dtypes` tell apart the calls whose buffers differ."""
    assert cols > 1  # Triton would fold that in, and ptxas 12.8 then garbles the padding
    held, for_each_warp = ROWS["derivative" if holds_more else "activation" if gate else "cast"]
    constants: dict[str, Any] = {"GATE": gate_of(gate), "FORMAT": format_of(SQUARE, device)}
    one_each = cast_tokens_kernel, (turns.ONE_FOR_EACH_TOKEN,), device, cols
    if cols > held:
        head, looped, warps, most_registers = _LONG_ROWS
        constants |= {"HEAD": head, "TAIL": 0, "LOOPED": looped, "STAGES": 1}
        limit = most_registers if constants["FORMAT"].native else None
        return Prepared(*one_each, **constants, warps=warps, registers=limit)
    head = max(1 << (cols.bit_length() - 1), 256)
    tail = max(triton.next_power_of_2(cols - head), 256) if head < cols else 0
    takes_turns = holds_more and head >= _NARROWEST_IN_TURNS
    warps = min(max((head if takes_turns else max(head, 2 * tail)) // for_each_warp, 1), 32)
    token_bytes = 3 * (head + tail) * (4 if FP32 in dtypes else 2)  # of a gate, its up and a gradient
    stages = turns.stages_for(device, token_bytes) if takes_turns else 1
    constants |= {"HEAD": head, "TAIL": tail, "LOOPED": 0, "STAGES": stages}
    if stages == 1:
        return Prepared(*one_each, **constants, warps=warps)
    grid = (turns.one_wave(device, warps, 16),)
    registers = 128 if warps < 16 else None  # so that 16 warps fit into a multiprocessor
    return Prepared(cast_tokens_kernel, grid, device, cols, **constants, warps=warps, registers=registers)
