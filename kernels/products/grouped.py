"""FP8 GEMMs over groups of rows, each with a matrix of its own. `tensors/grouped.py` describes the tables.

A program stays on its multiprocessor and takes tiles in turn, so the next tile's loads run under this one's stores.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats, turns
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.products.routing import TILE

# Tiles are taken in bands of this many rows of tiles, so that those in flight share their operands in the L2 cache.
BAND = tl.constexpr(16)
# Hopper's tensor cores keep 14 bits of a running sum. It is promoted after this many tiles of rows.
PROMOTION = tl.constexpr(16)
# (width of a tile, warps, stages). The others' fit the 99 KB of shared memory that Ada has, and are not tuned.
SHAPES = {"Hopper": (256, 8, 4), "others": (128, 8, 2)}


@triton.jit
def _place(number: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`down` must be a tensor: the interpreters of Triton 3.7 and 3.8 cannot subtract a tensor from a constant here."""
    first = number // (BAND * ACROSS) * BAND
    inside = number - first * ACROSS
    height = tl.minimum(down - first, BAND)
    return first + inside % height, inside // height


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.uint8:  # under the interpreter
        a, b = formats.decode(a, FORMAT), formats.decode(b, FORMAT)
    return tl.dot(a, b.T, total)


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A whole tile would need the shared memory of one of the stages."""
    return tl.split(tl.permute(tl.reshape(x, (TILE, 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["bias"])
def multiply_groups_kernel(
    a: tl.tensor,
    stack: tl.tensor,
    a_scales: tl.tensor,
    stack_scales: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    COLS: tl.constexpr,
    SUMMED: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile may read rows of the next group and of the next matrix. They only reach results that are not stored."""
    ACROSS: tl.constexpr = (COLS + WIDTH - 1) // WIDTH
    down = tl.load(groups + 4 * count - 1)
    for number in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        tile, across = _place(number, down, ACROSS)
        group, top, stop = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
        row, total = top + tl.arange(0, TILE), tl.zeros((TILE, WIDTH), tl.float32)
        scale, byte = tl.load(a_scales + row, row < stop), tl.load(stack_scales + group)
        for start in range(0, SUMMED, TILE):
            total = _dot(a.load([top, start]), stack.load([group * COLS + across * WIDTH, start]), total, FORMAT)
        halves = _halves(total * (scale * formats.scale_value(byte.to(tl.int32)))[:, None])
        for half in tl.static_range(2):
            x, col = halves[half], across * WIDTH + half * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
            if bias is not None:
                x += formats.widen(tl.load(bias + group * COLS + col, col < COLS))
            x = formats.narrow(x, out.dtype.element_ty, FORMAT.native)
            tl.store(out + row.to(tl.int64)[:, None] * COLS + col, x, (row < stop)[:, None] & (col < COLS))


@triton.jit
def _promoted(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The upper halves of the floats, two in a register, and exactly what is left. A whole copy would not fit."""
    even, odd = tl.split(tl.reshape(formats.as_bits(total), (TILE, total.shape[1] // 2, 2)))
    return (even >> 16) & 0xFFFF | odd & -0x10000, total - formats.as_float(formats.as_bits(total) & -0x10000)


@triton.jit(do_not_specialize=["count"])
def sum_over_groups_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    GROUPS: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`a.T @ b` for each group. The loop over a program's results and the loop over a group's tiles are one.

    An empty group takes one step too, whose product is dropped for its scale of 0.
    """
    DOWN: tl.constexpr = (ROWS + TILE - 1) // TILE
    ACROSS: tl.constexpr = (COLS + WIDTH - 1) // WIDTH
    each, programs, own = tl.arange(0, GROUPS), tl.num_programs(0), tl.program_id(0)
    firsts, lasts = tl.load(groups + 4 * each + 2, each < count), tl.load(groups + 4 * each + 3, each < count)
    shares = tl.cdiv((each + 1) * DOWN * ACROSS - own, programs) - tl.cdiv(each * DOWN * ACROSS - own, programs)
    number, left, tile, group, down, across, scale = own - programs, 0, 0, 0, 0, 0, 0.0
    total, upper = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH // 2), tl.int32)
    for _ in range(tl.sum(tl.where(each < count, shares * tl.maximum(lasts - firsts, 1), 0))):
        tile, left = tile + 1, left - 1  # at the end of the loop, these would stop Triton from loading ahead
        if left < 0:
            number += programs
            group = number // (DOWN * ACROSS)
            down, across = _place(number % (DOWN * ACROSS), tl.cast(DOWN, tl.int32), ACROSS)
            tile, scale = tl.load(groups + 4 * group + 2), tl.load(scales + group)
            left = tl.maximum(tl.load(groups + 4 * group + 3) - tile - 1, 0)
        total = _dot(a.load([tile * ROWS + down * TILE, 0]), b.load([tile * COLS + across * WIDTH, 0]), total, FORMAT)
        if left % PROMOTION == 0:
            total += tl.interleave(formats.as_float(upper << 16), formats.as_float(upper & -0x10000))
            if left == 0:
                halves = _halves(tl.where(scale == 0, 0.0, total * scale))
                for half in tl.static_range(2):
                    x = formats.narrow(halves[half], out.dtype, FORMAT.native)
                    out.store(
                        [group, down * TILE, across * WIDTH + half * (WIDTH // 2)], tl.reshape(x, (1, TILE, WIDTH // 2))
                    )
                total, upper = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH // 2), tl.int32)
            else:
                upper, total = _promoted(total)


def _programs_and_shape(device: torch.device, is_fp32: bool) -> tuple[int, int, int, int]:
    """On Hopper, a result in FP32 takes the shared memory of one stage."""
    programs, major, _ = turns.device_facts(device)
    width, warps, stages = SHAPES["Hopper" if major == 9 else "others"]
    return programs, width, warps, stages - (is_fp32 and major == 9)


def _described(codes: Tensor, height: int) -> TensorDescriptor:
    """As one matrix. A step of either GEMM sums over a tile's length. What it reads past the edges is zero."""
    cols, codes = codes.shape[-1], codes.view(torch.uint8) if triton.knobs.runtime.interpret else codes
    return TensorDescriptor(codes, [codes.numel() // cols, cols], [cols, 1], [height, TILE.value])


def multiply_groups(a: Tensor, stack: Tensor, *others: Any, out: Tensor) -> None:
    """`others` are the kernel's arguments from `a_scales` to `tiles`."""
    device, (count, cols, summed) = out.device, stack.shape
    programs, width, warps, stages = _programs_and_shape(device, out.dtype == torch.float32)
    operands = _described(a, TILE.value), _described(stack, width), *others, out, count
    constants: dict[str, Any] = {"COLS": cols, "SUMMED": summed, "FORMAT": format_of(SQUARE, device), "WIDTH": width}
    launch(multiply_groups_kernel, (programs,), device, *operands, warps=warps, stages=stages, **constants)


def sum_over_groups(a: Tensor, b: Tensor, scales: Tensor, groups: Tensor, out: Tensor) -> None:
    device, (count, rows, cols) = out.device, out.shape
    programs, width, warps, stages = _programs_and_shape(device, out.dtype == torch.float32)
    results = TensorDescriptor.from_tensor(out, [1, TILE.value, width // 2])
    operands = _described(a, TILE.value), _described(b, width), results, scales, groups, count
    constants: dict[str, Any] = {"ROWS": rows, "COLS": cols, "GROUPS": 1 << (count - 1).bit_length()}
    constants.update(FORMAT=format_of(SQUARE, device), WIDTH=width)
    launch(sum_over_groups_kernel, (programs,), device, *operands, warps=warps, stages=stages, **constants)
