"""INT8 with one float32 scale for each head of a strided [batch, seq, heads, head_size] tensor."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import DEFAULT
from mxshard.kernels import formats
from mxshard.kernels.launcher import KernelConstant, format_of, launch

# (elements, warps, bytes of output in a thread's vector)
SHAPES = {"quantize": (4096, 4, 16), "dequantize": (2048, 4, 16)}

_RUNTIME = ["length", "x_batch", "x_token", "x_head", "out_batch", "out_token", "out_head"]


class Heads(KernelConstant):
    """The heads and their tiles as kernels see them: the constant `HEADS`."""

    # Heads in a token of the input and of the output. As constants, dividing by them is a multiplication.
    x_heads: int
    out_heads: int
    size: int
    height: int  # heads in a tile
    width: int  # a longer head takes several rounds
    unit: int  # strides are given in multiples of this, which tells the compiler how far they are aligned
    vector: int


@triton.jit
def _locate(length: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, its heads among the `length` of that batch, and the places in a head."""
    VECTOR: tl.constexpr = HEADS.vector
    tiles = tl.cdiv(length, HEADS.height)
    n = tl.program_id(0) % tiles * HEADS.height + tl.arange(0, HEADS.height)[:, None]
    return (tl.program_id(0) // tiles).to(tl.int64), n, tl.max_contiguous(tl.arange(0, HEADS.width), VECTOR)[None, :]


@triton.jit
def _unsigned(n: tl.tensor) -> tl.tensor:
    return (n if n.dtype == tl.int64 else n.to(tl.uint32)).to(tl.int64)


@triton.jit
def _offset(n: tl.tensor, token: tl.tensor, head: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where head `n` of a batch starts. Unsigned factors make the shortest 64-bit products."""
    n = n.to(tl.uint32)
    return _unsigned(n // COUNT) * _unsigned(token) + _unsigned(n % COUNT) * _unsigned(head)


@triton.jit
def _read(heads: tl.tensor, inside: tl.tensor, place: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    return formats.widen(tl.load(heads + place, inside & (place < HEADS.size), other=0.0))


@triton.jit
def _to_int8(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Rounds values of at most 127 and a fraction to nearest-even, and NaN to 0."""
    if NATIVE:
        code = tl.inline_asm_elementwise(
            """{
            .reg .s32 a, b, c, d, high;
            cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
            cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, high;
            }""",
            "=r,r,r,r,r",
            [x],
            dtype=tl.int8,
            is_pure=True,
            pack=4,
        )
    else:
        # Adding 1.5 × 2^23 leaves the rounded integer in the low bits. The minimum keeps the compiler from fusing
        # that addition with the product that made `x`, which would skip a rounding.
        code = formats.as_bits(tl.minimum(tl.where(x == x, x, 0.0), 127.0) + 12582912.0).to(tl.int8)
    return code


@triton.jit(do_not_specialize=_RUNTIME)
def quantize_per_head_kernel(
    source: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    x_batch: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    out_batch: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    batch, n, place = _locate(length, HEADS)
    source += (batch * x_batch + _offset(n, x_token, x_head, HEADS.x_heads)) * HEADS.unit
    out += (batch * out_batch + _offset(n, out_token, out_head, HEADS.out_heads)) * HEADS.unit
    x = _read(source, n < length, place, HEADS)
    bits = formats.magnitude(formats.amax(x, 1, FORMAT.native))
    for start in range(HEADS.width, HEADS.size, HEADS.width):
        further = formats.amax(_read(source, n < length, start + place, HEADS), 1, FORMAT.native)
        bits = tl.maximum(bits, formats.magnitude(further))
    largest = formats.as_float(bits)
    # The float32 quotient, in fewer instructions: the float64 product is never so near a tie as to round otherwise.
    quotient = (largest.to(tl.float64) * tl.full((), 1 / 127, tl.float64)).to(tl.float32)
    # At least 2^-126, so that the inverse is finite. Inf and NaN times zero are NaN.
    scale = largest * 0.0 + formats.as_float(tl.maximum(formats.as_bits(quotient), 1 << 23))
    inverse = tl.div_rn(1.0, scale)
    tl.store(out + place, _to_int8(x * inverse, FORMAT.native), (n < length) & (place < HEADS.size))
    for start in range(HEADS.width, HEADS.size, HEADS.width):
        code = _to_int8(_read(source, n < length, start + place, HEADS) * inverse, FORMAT.native)
        tl.store(out + start + place, code, (n < length) & (start + place < HEADS.size))
    tl.store(scales + batch * length + n, tl.where(bits == 0, 0.0, scale), n < length)


@triton.jit(do_not_specialize=_RUNTIME)
def dequantize_per_head_kernel(
    data: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    x_batch: tl.tensor,
    x_token: tl.tensor,
    x_head: tl.tensor,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    batch, n, place = _locate(length, HEADS)
    data += (batch * x_batch + _offset(n, x_token, x_head, HEADS.x_heads)) * HEADS.unit
    out += (batch * length + n) * HEADS.size
    for start in range(0, HEADS.size, HEADS.width):
        inside = (n < length) & (start + place < HEADS.size)
        code = tl.load(data + start + place, inside)
        # Added to the bits of 1.5 × 2^23, an integer counts in ones: cheaper than the conversion instruction.
        x = formats.as_float(code.to(tl.int32) + 0x4B400000) - 12582912.0
        x *= tl.load(scales + batch * length + n, n < length)
        tl.store(out + start + place, formats.narrow(x, out.dtype.element_ty, FORMAT.native), inside)


@functools.lru_cache(maxsize=4096)
def _plan(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], elements: int, vector: int
) -> tuple[int, tuple[int, ...], Heads]:
    """The number of programs, the kernel's integer arguments, and its constant."""
    batch, seq, heads, size = shape
    steps = [[step * (side > 1) for side, step in zip(shape[:3], each, strict=False)] for each in strides]
    if seq == 1 or all(whole == seq * token for whole, token, _ in steps):  # one long batch fills its tiles
        batch, seq, steps = 1, batch * seq, [[0, token if seq > 1 else whole, head] for whole, token, head in steps]
    counts = [1, 1]
    for index, (whole, token, head) in enumerate(steps):
        even = token == heads * head  # the kernel can then count heads as tokens, with no division
        counts[index], steps[index] = (1, [whole, head, 0]) if even else (heads, [whole, token, head])
    flat = [step for each in steps for step in each]
    unit = math.gcd(16, size, *flat)
    width = min(max(triton.next_power_of_2(size), 16), elements)
    tiles = Heads(
        x_heads=counts[0],
        out_heads=counts[1],
        size=size,
        height=elements // width,
        width=width,
        unit=unit,
        vector=vector,
    )
    return batch * ceil_div(seq * heads, tiles.height), (seq * heads, *(step // unit for step in flat)), tiles


def _run(kernel: Any, job: str, x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor, *strides: Any) -> None:
    elements, warps, vector = SHAPES[job]
    device = x.device
    programs, sizes, tiles = _plan(x.shape, strides, elements, vector // out.itemsize)
    launch(
        kernel, (programs,), device, x, out, scale, *sizes, FORMAT=format_of(DEFAULT, device), HEADS=tiles, warps=warps
    )


def quantize(x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor) -> None:
    _run(quantize_per_head_kernel, "quantize", x, out, scale, x.stride(), out.stride())


def dequantize(data: torch.Tensor, scale: torch.Tensor, out: torch.Tensor) -> None:
    """`out` is contiguous."""
    _run(dequantize_per_head_kernel, "dequantize", data, out, scale, data.stride())
