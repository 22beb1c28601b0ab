"""MXFP8 codes, moved to one scale for each 128×128 block."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.products.tokens import aligned
from mxshard.kernels.products.weights import shift_codes

SIDE = 128
LONGEST_SHIFT = 19  # in powers of two; it makes any code zero
_WARPS = 8


@triton.jit(do_not_specialize=["across"], do_not_specialize_on_alignment=["grid", "out_scales", "changed"])
def to_blocks_kernel(
    codes: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    changed: tl.tensor,
    across: tl.tensor,
    ROWS_OF_A_SCALE: tl.constexpr,
    FORMAT: tl.constexpr,
    SIDE: tl.constexpr,
    LONGEST_SHIFT: tl.constexpr,
) -> None:
    """A program moves one block. A row has `across` of them."""
    block = tl.program_id(0)
    top = (block // across).to(tl.int64) * SIDE
    left = block % across * SIDE
    cols = across * SIDE
    row = top + tl.arange(0, SIDE)[:, None]
    place = row * cols + tl.max_contiguous(left + tl.arange(0, SIDE), 16)[None, :]
    code = tl.load(codes + place)
    row_of_grid = top // ROWS_OF_A_SCALE + tl.arange(0, SIDE)[:, None] // ROWS_OF_A_SCALE
    byte = tl.load(grid + row_of_grid * (cols // 32) + left // 32 + tl.arange(0, SIDE // 32)[None, :]).to(tl.int32)
    largest = tl.maximum(tl.max(byte), 1)
    byte = tl.maximum(byte, largest - LONGEST_SHIFT)
    tl.store(out + place, shift_codes(code, byte, formats.as_float(largest << 23), FORMAT))
    tl.store(out_scales + block, formats.scale_value(largest))

    # A value is kept if it is a multiple of 2^(shift - 9), and adding the anchor rounds it to one. FP16 takes half the
    # instructions, and a 32nd of each fits it. Decoding the new codes would split pairs, which ptxas 12.8 gets wrong.
    anchor = formats.as_float((123 + largest - byte) << 23 | 1 << 22).to(tl.float16)[:, :, None]
    old = tl.reshape(formats.decode(code, FORMAT).to(tl.float16), (SIDE, SIDE // 32, 32)) * 0.03125
    lost = tl.abs(old + anchor - anchor - old) * 16384.0  # 0, or at least 1
    count = tl.sum(tl.sum(tl.where(lost < 1, lost, 1.0), 2).to(tl.float32))
    tl.atomic_add(changed, count.to(tl.int64), mask=count > 0, sem="relaxed")


def to_blocks(codes: Tensor, grid: Tensor, rows_of_a_scale: int, out: Tensor, scales: Tensor, changed: Tensor) -> None:
    launch(
        to_blocks_kernel,
        (scales.numel(),),
        codes.device,
        *(aligned(codes), grid, out, scales, changed, scales.shape[-1]),
        warps=_WARPS,
        ROWS_OF_A_SCALE=rows_of_a_scale,
        FORMAT=format_of(SQUARE, codes.device),
        SIDE=SIDE,
        LONGEST_SHIFT=LONGEST_SHIFT,
    )
