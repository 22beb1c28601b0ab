"""Operands of FP8 GEMMs, which read both along the summed dimension: tokens and weights.

Sides are padded with zeros as `tensors/operands.py` says. No kernel is specialised on the count of tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats
from mxshard.kernels.launcher import Prepared, allocator_on, format_of
from mxshard.kernels.per_tensor import scale_for

# (height, width, warps, columns that a thread loads at once) of a tile, tuned on Hopper
SHAPES = {"transpose": (128, 128, 8, 16), "shift": (32, 256, 4, 16), "shift and transpose": (128, 128, 4, 16)}
# For a token's cast: the most columns that stay in registers, and the columns for each warp.
ROWS = {"cast": (32768, 1024), "activation": (32768, 1024), "derivative": (16384, 512)}
_LOOPED_AT_ONCE = 4096
_FEW_TOKENS = 8192  # whose scales every program can read; more are worth a launch that measures them first
E4M3, FP32 = SQUARE.element, torch.float32


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. Each activation is x times a weight between 0 and 1."""
    if ACTIVATION == "gelu":
        weight = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        return x * weight, weight + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        inner, inner_slope = x, 1.0
        if ACTIVATION == "gelu_tanh":
            inner = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
            inner_slope = 1.5957691216057308 + 0.21406444881780076 * x * x
        weight = tl.fdiv(1.0, 1.0 + tl.exp(-inner))
        return x * weight, weight + x * weight * (1.0 - weight) * inner_slope


@triton.jit
def _columns(start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.max_contiguous(tl.multiple_of(start, 16) + tl.arange(0, COUNT), 8)


@triton.jit
def _values(
    source: tl.tensor, grad: tl.tensor, col: tl.tensor, cols: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What is cast at these columns of a token. Only a derivative has two halves; otherwise they are the same."""
    first = formats.widen(tl.load(source + col, col < cols, other=0.0))
    second = first
    if ACTIVATION != "":
        up = formats.widen(tl.load(source + cols + col, col < cols, other=0.0))
        value, slope = _activate(first, ACTIVATION)
        if grad is None:
            first = value * up
            second = first
        else:
            g = formats.widen(tl.load(grad + col, col < cols, other=0.0))
            first, second = g * up * slope, g * value
    return first, second


@triton.jit
def _largest_of(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(formats.magnitude(first), formats.magnitude(second))


@triton.jit
def _store_codes(
    codes: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    factor: tl.tensor,
    col: tl.tensor,
    pitch: tl.tensor,
    BOTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    tl.store(codes + col, formats.encode(first * factor, FORMAT), col < pitch)
    if BOTH:
        tl.store(codes + pitch + col, formats.encode(second * factor, FORMAT), col < pitch)


@triton.jit
def cast_tokens_kernel(
    source: tl.tensor,
    grad: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    cols: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    LOOPED: tl.constexpr,
) -> None:
    """A program casts one token. Its first HEAD + TAIL columns stay in registers, and any others are read twice."""
    token, pitch = tl.program_id(0).to(tl.int64), tl.cdiv(cols, 16) * 16
    BOTH: tl.constexpr = grad is not None
    source += token * cols * (1 if ACTIVATION == "" else 2)
    codes += token * pitch * (2 if BOTH else 1)
    if BOTH:
        grad += token * cols
    head_cols = tl.max_contiguous(tl.arange(0, HEAD), 8)
    head = _values(source, grad, head_cols, cols, ACTIVATION)
    if TAIL:
        tail_cols = tl.max_contiguous(HEAD + tl.arange(0, TAIL), 8)
        tail = _values(source, grad, tail_cols, cols, ACTIVATION)
    largest = tl.max(_largest_of(*head))
    if TAIL:
        largest = tl.maximum(largest, tl.max(_largest_of(*tail)))
    if LOOPED:
        start, most = HEAD + TAIL + cols * 0, tl.zeros((LOOPED,), tl.int32)
        while start < cols:
            most = tl.maximum(most, _largest_of(*_values(source, grad, _columns(start, LOOPED), cols, ACTIVATION)))
            start += LOOPED
        largest = tl.maximum(largest, tl.max(most))
    factor = scale_for(formats.as_float(largest), FORMAT)
    tl.store(scales + token, tl.where(largest == 0, 0.0, tl.div_rn(1.0, factor)))
    _store_codes(codes, *head, factor, head_cols, pitch, BOTH, FORMAT)
    if TAIL:
        _store_codes(codes, *tail, factor, tail_cols, pitch, BOTH, FORMAT)
    if LOOPED:
        start = HEAD + TAIL + cols * 0
        while start < cols:
            col = _columns(start, LOOPED)
            _store_codes(codes, *_values(source, grad, col, cols, ACTIVATION), factor, col, pitch, BOTH, FORMAT)
            start += LOOPED


@triton.jit
def _largest_scale(scales: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The loop takes whole groups of 16, so that it loads vectors whatever the count."""
    start, whole = tokens * 0, tokens // 16 * 16
    place = tl.arange(0, CHUNK // 4)[:, None] * 4 + tl.arange(0, 4)[None, :]
    largest = tl.zeros((CHUNK // 4,), tl.int32)
    while start < whole:
        token = (start >> 4) * 16 + place
        largest = tl.maximum(largest, tl.max(formats.magnitude(tl.load(scales + token, token < whole, other=0.0)), 1))
        start += CHUNK
    rest = whole + tl.arange(0, CHUNK // 4)
    return formats.as_float(
        tl.max(tl.maximum(largest, formats.magnitude(tl.load(scales + rest, rest < tokens, other=0.0))))
    )


@triton.jit
def _store(
    out: tl.tensor, code: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor, pitch: tl.tensor
) -> None:
    row, col = top + tl.arange(0, code.shape[0])[:, None], left + tl.arange(0, code.shape[1])[None, :]
    tl.store(out + row.to(tl.int64) * pitch + col, code, (row < rows) & (col < cols))


@triton.jit(do_not_specialize=["tokens", "are_known"])
def transpose_tokens_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    a_largest: tl.tensor,
    a_out: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    b_largest: tl.tensor,
    b_out: tl.tensor,
    tokens: tl.tensor,
    are_known: tl.tensor,
    a_cols: tl.tensor,
    b_cols: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Both operands of a weight gradient. The last tokens come first, since their cast has left them in the cache.

    Unless the largest scales `are_known`, each program finds its own, and the first of each operand stores it.
    """
    number, a_across = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(a_cols, WIDTH)
    across = a_across + tl.cdiv(b_cols, WIDTH)
    top, place = number // across * HEIGHT, number % across
    if place < a_across:
        codes, scales, largest, out, cols = a, a_scales, a_largest, a_out, a_cols
    else:
        codes, scales, largest, out, cols, place = b, b_scales, b_largest, b_out, b_cols, place - a_across
    cols, pitch = cols // 16 * 16, tl.cdiv(tokens, 16) * 16
    token, col = (
        top + tl.arange(0, HEIGHT)[:, None],
        tl.max_contiguous(place * WIDTH + tl.arange(0, WIDTH), VECTOR)[None, :],
    )
    is_inside = (token < tokens) & (col < cols)
    code = tl.load(codes + token.to(tl.int64) * cols + col, is_inside, other=0, cache_modifier=".cg")
    scale = tl.load(scales + token, token < tokens, other=0.0)
    if are_known:
        most = tl.load(largest)
    else:
        most = _largest_scale(scales, tokens, 2048)
        if top + place == 0:
            tl.store(largest, most)
    factor = scale * tl.div_rn(1.0, tl.where(most == 0, 1.0, most))
    _store(
        out,
        tl.trans(formats.encode(formats.decode(code, FORMAT) * factor, FORMAT)),
        place * WIDTH,
        top,
        cols,
        pitch,
        pitch,
    )


@triton.jit
def shift_codes(code: tl.tensor, byte: tl.tensor, largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A tile of codes, moved from the scale `byte` of each 32 columns to the scale `largest`."""
    factor = formats.as_float(tl.maximum(127 + byte.to(tl.int32) - (formats.as_bits(largest) >> 23), 0) << 23)
    x = tl.reshape(formats.decode(code, FORMAT), (code.shape[0], code.shape[1] // 32, 32)) * factor[:, :, None]
    return formats.encode(tl.reshape(x, code.shape), FORMAT)


@triton.jit(do_not_specialize_on_alignment=["a_grid", "a_largest", "b_grid", "b_largest"])
def shift_weights_kernel(
    a: tl.tensor,
    a_grid: tl.tensor,
    a_largest: tl.tensor,
    b: tl.tensor,
    b_grid: tl.tensor,
    b_largest: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TRANSPOSE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One weight, or two below each other. Without grids they are plain values, and `largest` is a magnitude."""
    part, across = tl.program_id(1), tl.cdiv(cols, WIDTH)
    top, left = tl.program_id(0) // across * HEIGHT, tl.program_id(0) % across * WIDTH
    row, col = top + tl.arange(0, HEIGHT)[:, None], tl.max_contiguous(left + tl.arange(0, WIDTH), VECTOR)[None, :]
    x = tl.load((a if part == 0 else b) + row.to(tl.int64) * cols + col, (row < rows) & (col < cols), other=0)
    scale = formats.as_float(tl.maximum(formats.magnitude(tl.load(a_largest)), formats.magnitude(tl.load(b_largest))))
    if a_grid is None:
        byte, factor = formats.choose_scale(scale, FORMAT)
        code, scale = formats.encode(formats.widen(x) * factor, FORMAT), formats.scale_value(byte.to(tl.int32))
    else:
        block, grid = left // 32 + tl.arange(0, WIDTH // 32)[None, :], a_grid if part == 0 else b_grid
        is_inside = (row < rows) & (block * 32 < cols)
        byte = tl.load(grid + (row >> 5).to(tl.int64) * tl.cdiv(cols, 32) + block, is_inside, other=0)
        code = shift_codes(x, byte, scale, FORMAT)
    rows, cols = tl.cdiv(rows, 16) * 16, tl.cdiv(cols, 16) * 16
    if TRANSPOSE:
        _store(out + part * rows, tl.trans(code), left, top, cols, rows, rows * tl.num_programs(1))
        outer = left + tl.arange(0, WIDTH)
        if top + part == 0:
            tl.store(out_scales + outer, scale, outer < cols)
    else:
        _store(out + (part * rows).to(tl.int64) * cols, code, top, left, rows, cols, cols)
        outer = top + tl.arange(0, HEIGHT)
        if left == 0:
            tl.store(out_scales + part * rows + outer, scale, outer < rows)


# A layer makes these launches at every step. The arguments are all that a kernel is compiled for.


def aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


def cast_pitch(width: int, activation: str, has_grad: bool) -> int:
    """The length of a row of codes."""
    return width // 2 if activation and not has_grad else (width + 15) // 16 * 16


def token_caster(device: torch.device, width: int, activation: str, *dtypes: torch.dtype) -> Callable[..., Any]:
    """Does what `cast_tokens` does, while the current device stays. `dtypes` are those of `x` and any `grad`."""
    run, new = _cast_launch(device, width // (2 if activation else 1), activation, *dtypes).over, allocator_on(device)
    pitch = cast_pitch(width, activation, len(dtypes) > 1)

    def cast(x: Tensor, grad: Tensor | None, _: str) -> tuple[Tensor, Tensor]:
        tokens = x.numel() // width
        codes, scales = new((tokens, pitch), (pitch, 1), E4M3), new((tokens, 1), (1, 1), FP32)
        run(tokens, aligned(x), grad if grad is None else aligned(grad), codes, scales)
        return codes, scales

    return cast


@functools.cache
def _cast_launch(device: torch.device, cols: int, activation: str, *dtypes: torch.dtype) -> Prepared:
    assert cols > 1  # Triton would fold that in, and ptxas 12.8 then garbles the padding
    held, for_each_warp = ROWS["derivative" if len(dtypes) > 1 else "activation" if activation else "cast"]
    head = min(max(1 << (cols.bit_length() - 1), 256), held)
    tail = max(triton.next_power_of_2(cols - head), 256) if head < min(cols, held) else 0
    looped, warps = _LOOPED_AT_ONCE * (head + tail < cols), min(max(max(head, 2 * tail) // for_each_warp, 1), 32)
    constants: dict[str, Any] = {
        "ACTIVATION": activation,
        "FORMAT": format_of(SQUARE, device),
        "HEAD": head,
        "TAIL": tail,
    }
    return Prepared(cast_tokens_kernel, (), device, cols, **constants, LOOPED=looped, warps=warps)


def empty_transposes(new: Any, tokens: int, a_cols: int, b_cols: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    pitch = (tokens + 15) // 16 * 16
    return (
        new((a_cols, pitch), (pitch, 1), E4M3),
        new((), (), FP32),
        new((pitch, b_cols), (1, pitch), E4M3),
        new((), (), FP32),
    )


def token_transposer(device: torch.device, a_cols: int, b_cols: int) -> Callable[..., Any]:
    """Does what `transpose_tokens` does, while the current device stays."""
    (height, width, *_), new = SHAPES["transpose"], allocator_on(device)
    run, across = _transposing_launch(device, a_cols, b_cols).over, ceil_div(a_cols, width) + ceil_div(b_cols, width)

    def transpose(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tokens = a.shape[0]
        left, a_largest, right, b_largest = results = empty_transposes(new, tokens, a_cols, b_cols)
        buffers, has_many = (a, a_scales, a_largest, left, b, b_scales, b_largest, right), int(tokens > _FEW_TOKENS)
        if has_many:
            run(across, *buffers, tokens=tokens, are_known=0)
        run((tokens + height - 1) // height * across, *buffers, tokens=tokens, are_known=has_many)
        return results

    return transpose


def _tiled(
    kernel: Any, job: str, grid: tuple[int, ...], device: torch.device, *sides: int, **constants: Any
) -> Prepared:
    height, width, warps, vector = SHAPES[job]
    constants.update(FORMAT=format_of(SQUARE, device), HEIGHT=height, WIDTH=width, VECTOR=vector)
    return Prepared(kernel, grid, device, *sides, **constants, warps=warps)


@functools.cache
def _transposing_launch(device: torch.device, a_cols: int, b_cols: int) -> Prepared:
    return _tiled(transpose_tokens_kernel, "transpose", (), device, a_cols, b_cols)


@functools.cache
def weight_shifter(
    device: torch.device, dtype: torch.dtype, shape: torch.Size, parts: int, transpose: bool
) -> Prepared:
    job, (rows, cols) = "shift and transpose" if transpose else "shift", shape
    grid = ceil_div(rows, SHAPES[job][0]) * ceil_div(cols, SHAPES[job][1]), parts
    return _tiled(shift_weights_kernel, job, grid, device, rows, cols, TRANSPOSE=transpose)
