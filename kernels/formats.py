"""Number formats inside kernels: widening, narrowing, FP8 codes and E8M0 scales.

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
        exponent = tl.maximum((as_bits(largest) & 0x7F800000) - ((15 if FORMAT.e5m2 else 8) << 23), 0)
    else:
        bits = as_bits(largest * (1 / 57344 if FORMAT.e5m2 else 1 / 448))
        # Below 2^-126 the exponent field is 0, and byte 0 (2^-127) covers half of that range.
        exponent = tl.where(bits > 0x400000, (bits + 0x7FFFFF) & 0x7F800000, 0)
    # Inf and NaN times zero are NaN, and a NaN of either sign gives byte 255.
    inverse = largest * 0.0 + as_float((254 << 23) - exponent)
    return (254 - (as_bits(inverse) >> 23)).to(tl.uint8), inverse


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
