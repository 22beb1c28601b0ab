"""Number formats inside kernels: widening, narrowing, FP8 and FP4 codes, and their scales.

`NATIVE` uses the conversion instructions of SM90 and later. Without it the same bits come from integer arithmetic,
which serves GPUs that have no FP8 type and Triton's interpreter, whose own conversions round wrongly.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x| as an integer. These order like the floats, with NaN above Inf, so a maximum keeps NaN."""
    return as_bits(x) & 0x7FFFFFFF


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(x: tl.tensor, AXIS: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The largest |x| along an axis, which is kept; NaN if there is one."""
    if NATIVE:  # |x| is free in the float instruction, which saves a register for each element
        largest = tl.reduce(tl.abs(x), AXIS, _larger, keep_dims=True)
    else:
        largest = as_float(tl.max(magnitude(x), AXIS, keep_dims=True))
    return largest


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """FP32, BF16 or FP16 to FP32."""
    if x.dtype == tl.bfloat16:
        wide = as_float(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """FP32 to FP32, BF16 or FP16, rounded to nearest-even."""
    if tl.bfloat16 == DTYPE and not NATIVE:
        bits = as_bits(x)
        rounded = tl.where(magnitude(x) > 0x7F800000, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def round_through(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.through == "bfloat16":
        x = widen(narrow(x, tl.bfloat16, FORMAT.native))
    elif FORMAT.through == "float16":
        x = widen(narrow(x, tl.float16, FORMAT.native))
    return x


@triton.jit
def choose_scale(largest: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For an amax: the E8M0 byte, and the inverse of the scale that it stands for."""
    if FORMAT.floor:
        LARGEST_EXPONENT: tl.constexpr = 2 if FORMAT.four_bits else 15 if FORMAT.e5m2 else 8
        exponent = tl.maximum((as_bits(largest) & 0x7F800000) - (LARGEST_EXPONENT << 23), 0)
    else:
        bits = as_bits(largest * (1 / 6 if FORMAT.four_bits else 1 / 57344 if FORMAT.e5m2 else 1 / 448))
        # Below 2^-126 the exponent field is 0, and byte 0 (2^-127) covers half of that range.
        exponent = tl.where(bits > 0x400000, (bits + 0x7FFFFF) & 0x7F800000, 0)
    # Inf and NaN times zero are NaN, and a NaN of either sign gives byte 255.
    inverse = largest * 0.0 + as_float((254 << 23) - exponent)
    return (254 - (as_bits(inverse) >> 23)).to(tl.uint8), inverse


@triton.jit
def choose_e4m3_scale(largest: tl.tensor, global_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For an amax: NVFP4's scale byte, and what the block's elements are multiplied by."""
    wanted = tl.minimum(largest * (global_scale * (1 / 6)), 448.0)
    # A sum with 2^20 times its power of two keeps three bits of its mantissa, or fewer below E4M3's normal range.
    anchor = as_float(tl.maximum(as_bits(wanted) & 0x7F800000, 121 << 23) + (20 << 23))
    scale = (wanted + anchor) - anchor
    inverse = tl.minimum(tl.div_rn(1.0, scale * tl.div_rn(1.0, global_scale)), 3.4028234663852886e38)
    is_number = (magnitude(largest) < 0x7F800000) & (tl.full(largest.shape, 0.0, tl.float32) < global_scale)
    byte = tl.where(is_number, as_bits(scale * 2.0**-120) >> 20, 0x7F)
    return byte.to(tl.uint8), as_float(tl.where(is_number, as_bits(inverse), 0x7FFFFFFF))


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127), or NaN for 255."""
    return as_float(tl.where(byte == 255, 0x7FFFFFFF, tl.maximum(byte << 23, 0x400000)))


@triton.jit
def scale_inverse(byte: tl.tensor) -> tl.tensor:
    """2^(127 - byte), or NaN for 255."""
    return as_float(tl.where(byte == 255, 0x7FFFFFFF, tl.maximum((254 - byte) << 23, 0x400000)))


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """FP32 to FP8 bytes: nearest-even, saturating, and 0x7F for every NaN."""
    if FORMAT.native:
        code = x.to(tl.float8e5 if FORMAT.e5m2 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 21 if FORMAT.e5m2 else 20
        SMALLEST_NORMAL: tl.constexpr = (127 - (14 if FORMAT.e5m2 else 6)) << 23
        # Adding this power of two leaves the count of FP8 subnormal steps, rounded, in the low bits.
        ANCHOR: tl.constexpr = SMALLEST_NORMAL + (DROPPED << 23)
        size = tl.minimum(magnitude(x), 0x47600000 if FORMAT.e5m2 else 0x43E00000)
        rebiased = size - (SMALLEST_NORMAL - (1 << 23))
        normal = (rebiased + ((1 << (DROPPED - 1)) - 1) + ((size >> DROPPED) & 1)) >> DROPPED
        subnormal = as_bits(as_float(size) + (128.0 if FORMAT.e5m2 else 16384.0)) - ANCHOR
        signed = tl.where(size < SMALLEST_NORMAL, subnormal, normal) | ((as_bits(x) >> 24) & 0x80)
        code = tl.where(magnitude(x) > 0x7F800000, 0x7F, signed).to(tl.uint8)
    return code


@triton.jit
def decode(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """FP8 bytes to FP32."""
    if FORMAT.e5m2:
        x = (code.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT.native:
        x = code.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        size = code.to(tl.int32) & 0x7F
        half = tl.where(size == 0x7F, 0x7E00, size << 7) | ((code.to(tl.int32) & 0x80) << 8)
        x = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return x


def _pairs_in_ptx() -> str:
    """From four even elements and their four odd ones to a word of codes, with little of the slower integer work.

    A code is the sum of three saturating ramps of the size. Subnormal sums round to integers, which are their bits.
    """
    lines = [".reg .f32 size, ramp, code;", ".reg .b32 word, bits;", "mov.b32 word, 0;"]
    for element in (f"${first + pair}" for pair in reversed(range(4)) for first in (5, 1)):
        lines += [f"mov.b32 size, {element}; abs.f32 size, size; mov.f32 code, 0f00000000;"]
        for start, steps in (("0f00000000", 4), ("0fBF800000", 2), ("0fC0000000", 1)):  # from 0, 2 and 4; each 2 long
            lines += [f"fma.rn.sat.f32 ramp, size, 0f3F000000, {start}; fma.rn.f32 code, ramp, 0f0000000{steps}, code;"]
        lines += [f"shf.l.wrap.b32 word, {element}, word, 1; mov.b32 bits, code; mad.lo.u32 word, word, 8, bits;"]
    return "\n".join(["{", *lines, "mov.b32 $0, word;", "}"])


_PAIRS_IN_PTX = tl.constexpr(_pairs_in_ptx())


@triton.jit
def encode_pairs(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A tile in FP32 to bytes of two E2M1 codes: nearest-even, saturating, and 0 for NaN."""
    if not FORMAT.native:
        size = as_float(tl.minimum(magnitude(x), 0x40C00000))
        # As a function of the size, the code is the least of three lines. Adding 2^23 rounds each to an integer, once.
        WHOLE: tl.constexpr = 8388608.0
        code = as_bits(tl.minimum(tl.minimum(size * 2.0 + WHOLE, size + (WHOLE + 2)), size * 0.5 + (WHOLE + 4)))
        x = tl.where(magnitude(x) > 0x7F800000, 0, code | ((as_bits(x) >> 28) & 8))
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
    if FORMAT.native:  # the NaN that a product gives there has no sign
        pairs = tl.inline_asm_elementwise(_PAIRS_IN_PTX, "=r,r,r,r,r,r,r,r,r", [even, odd], tl.uint8, True, pack=4)
    else:
        pairs = (even + odd * 16).to(tl.uint8)
    return pairs


@triton.jit
def decode_pairs(pairs: tl.tensor) -> tl.tensor:
    """Bytes of two E2M1 codes to FP32, with the pairs as a last dimension."""
    at_the_top = tl.join(pairs.to(tl.int32) << 28, pairs.to(tl.int32) << 24)
    # The sign stays, and the other bits become the lowest of the exponent and the highest of the mantissa.
    return as_float((at_the_top >> 6) & -0x7E400000) * 2.0**126


@triton.jit
def decode_blocks(
    code: tl.tensor, byte: tl.tensor, global_scales: tl.tensor, matrix: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """A tile of 32 rows as FP32 [32, blocks, side]. `byte` holds its scales, shaped to broadcast against that."""
    x = decode_pairs(code) if FORMAT.four_bits else decode(code, FORMAT)
    if FORMAT.global_scale:
        of_blocks = decode(byte, FORMAT)
        global_scale = tl.load(global_scales + matrix)
        scale = tl.where(global_scale < 0, of_blocks * tl.abs(global_scale), tl.div_rn(of_blocks, global_scale))
    elif byte.dtype == tl.float32:
        scale = byte
    else:
        scale = scale_value(byte.to(tl.int32))
    return tl.reshape(x, (32, byte.shape[1], FORMAT.side)) * scale
