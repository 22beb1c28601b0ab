"""Products of a few tokens, as in `generate()`. A weight is decoded in registers, and no token is cast."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats, turns
from mxshard.kernels.launcher import Prepared, format_of
from mxshard.kernels.products.tokens import store_values, values_to_cast

TILES = {1: (8, 512), 0: (128, 64)}  # by the dimension of a stored matrix that is summed over
TOKENS = tl.constexpr(16)  # of a program of `multiply_few_kernel`
_BLOCKS_AT_ONCE = 8  # of its band, with a warp for each


@triton.jit(do_not_specialize=["experts"], do_not_specialize_on_alignment=["index", "weights", "bias", "grid"])
def multiply_pairs_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    grid: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TOP: tl.constexpr,
    GATE: tl.constexpr,
    SUMMED_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without a gate, a row of `out` is one pair's: its token times its expert's matrix.

    With one, `x` holds those rows, and a row of `out` is the weighted sum over a token's pairs of their gated products.
    """
    PAIRS: tl.constexpr = 1 if GATE is None else TOP
    OUTER: tl.constexpr = HEIGHT if SUMMED_DIM else WIDTH
    INNER: tl.constexpr = WIDTH if SUMMED_DIM else HEIGHT
    outputs, inputs, first = rows if SUMMED_DIM else cols, cols if SUMMED_DIM else rows, tl.program_id(0) * OUTER
    output, total, pair = first + tl.arange(0, OUTER), tl.zeros((OUTER,), tl.float32), tl.program_id(1) * PAIRS
    while pair < (tl.program_id(1) + 1) * PAIRS:
        expert = tl.load(index + pair).to(tl.int64)
        if expert >= 0 and expert < experts:
            source = x + (pair // TOP if GATE is None else 2 * pair).to(tl.int64) * inputs
            start, sums = inputs * 0, tl.zeros((HEIGHT, WIDTH), tl.float32)
            while start < inputs:
                top, left = first if SUMMED_DIM else start, (start >> 5) * 32 if SUMMED_DIM else first
                row, col = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
                code = tl.load(codes + (expert * rows + row) * cols + col, (row < rows) & (col < cols), other=0)
                block = left // 32 + tl.arange(0, WIDTH // 32)[None, :]
                band = (expert * tl.cdiv(rows, 32) + row // 32) * tl.cdiv(cols, 32)
                byte = tl.load(grid + band + block, (row < rows) & (block * 32 < cols), other=0)
                matrix = tl.reshape(formats.decode(code, FORMAT), (HEIGHT, WIDTH // 32, 32))
                matrix = tl.reshape(matrix * formats.scale_value(byte.to(tl.int32))[:, :, None], (HEIGHT, WIDTH))
                sums += matrix * tl.expand_dims(
                    values_to_cast(source, None, start, inputs, INNER, GATE, FORMAT)[0], 1 - SUMMED_DIM
                )
                start += INNER
            result = tl.sum(sums, SUMMED_DIM)
            if bias is not None:
                result += formats.widen(tl.load(bias + expert * outputs + output, output < outputs))
            total += result if GATE is None else result * formats.widen(tl.load(weights + pair))
        pair += 1
    target = out + tl.program_id(1).to(tl.int64) * outputs + output
    tl.store(target, formats.narrow(total, out.dtype.element_ty, FORMAT.native), output < outputs)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["a_grid", "b_grid", "c_grid"])
def multiply_few_kernel(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    a: tl.tensor,
    a_grid: tl.tensor,
    b: tl.tensor,
    b_grid: tl.tensor,
    c: tl.tensor,
    c_grid: tl.tensor,
    tokens: tl.tensor,
    b_top: tl.tensor,
    c_top: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    SUMMED_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`x` times up to three weights below each other. Without grids they are masters, which are cast on the way.

    A program takes one band. Each block is a product of its own, so that a warp needs no other until the last sum.
    A lone weight may be stored with its inputs first. `x` and `bias` are rounded to the dtype of `out`, as by autocast.
    """
    top = tl.program_id(1) * 32
    weight, grid, band = a, a_grid, tl.program_id(1)
    if top >= b_top:
        weight, band = tl.where(top < c_top, b, c), (top - tl.where(top < c_top, b_top, c_top)) // 32
        if a_grid is not None:
            grid = tl.where(top < c_top, b_grid, c_grid)
    DTYPE: tl.constexpr = out.dtype.element_ty
    row_pitch, col_pitch = COLS if SUMMED_DIM else 1, 1 if SUMMED_DIM else rows.to(tl.int64)
    weight = tl.multiple_of(weight, 16) + band.to(tl.int64) * 32 * row_pitch
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    sums = tl.zeros((BLOCKS, TOKENS, 32), tl.float32)
    for first in tl.range(0, COLS // 32, BLOCKS, num_stages=STAGES):
        block = first + tl.arange(0, BLOCKS)[:, None, None]
        col, exists = block * 32 + tl.arange(0, 32)[None, None, :], block < COLS // 32
        stored = tl.load(weight + tl.arange(0, 32)[None, :, None] * row_pitch + col * col_pitch, exists, other=0)
        if a_grid is None:
            master = formats.widen(stored)
            amax = formats.amax(formats.amax(master, 2, FORMAT.native), 1, FORMAT.native)
            byte, factor = formats.choose_scale(amax, FORMAT)
            code = formats.encode(master * factor, FORMAT)
        else:
            entry = band * (COLS // 32) + block if SUMMED_DIM else block * (rows // 32) + band
            code, byte = stored, tl.load(grid + entry, exists, other=0)
        values = formats.decode(code, FORMAT) * formats.scale_value(byte.to(tl.int32))
        values = formats.narrow(values, DTYPE, FORMAT.native)
        inputs = tl.load(x + token[None, :, None] * COLS + col, exists & (token < tokens)[None, :, None], other=0.0)
        inputs = formats.narrow(formats.widen(inputs), DTYPE, FORMAT.native) if inputs.dtype != DTYPE else inputs
        if not FORMAT.native:  # the interpreter cannot multiply BF16, and TF32 holds it exactly
            inputs, values = formats.widen(inputs), formats.widen(values)
        sums = tl.dot(inputs, tl.permute(values, (0, 2, 1)), sums)
    output = top + tl.arange(0, 32)[None, :]
    result = tl.sum(sums, 0)
    if bias is not None:
        result += formats.widen(formats.narrow(formats.widen(tl.load(bias + output)), DTYPE, FORMAT.native))
    store_values(out + token[:, None] * rows + output, result, (token < tokens)[:, None], FORMAT)


@functools.cache
def few_tokens_launch(
    device: torch.device,
    rows: tuple[int, ...],
    cols: int,
    summed_dim: int,
    given: torch.dtype,
    stored: torch.dtype,
    *_: Any,
) -> Prepared:
    """`given` is the dtype of the tokens. More arguments tell apart the calls whose other buffers differ."""
    tops = rows[0], sum(rows[:2]), sum(rows)
    stages = turns.stages_for(device, _BLOCKS_AT_ONCE * 32 * (32 * stored.itemsize + TOKENS.value * given.itemsize))
    constants: dict[str, Any] = {"COLS": cols, "SUMMED_DIM": summed_dim, "FORMAT": format_of(SQUARE, device)}
    constants |= {"BLOCKS": _BLOCKS_AT_ONCE, "STAGES": stages}
    return Prepared(multiply_few_kernel, (0, sum(rows) // 32), device, *tops, **constants, warps=_BLOCKS_AT_ONCE)
