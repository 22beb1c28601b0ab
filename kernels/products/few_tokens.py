"""Experts for a few tokens, as in `generate()`: a plane's bytes are decoded in registers, and nothing is cast."""

from __future__ import annotations

import triton
import triton.language as tl

from mxshard.kernels import formats
from mxshard.kernels.products.tokens import values_to_cast

TILES = {1: (8, 512), 0: (128, 64)}  # by the dimension of a stored matrix that is summed over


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
