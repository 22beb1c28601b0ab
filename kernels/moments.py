"""The codes of `formats/moments.py` inside kernels.

Integer logic, shifts and comparisons run at half the rate of multiplies on NVIDIA's GPUs, and would bound a step.
"""

from __future__ import annotations

import triton
import triton.language as tl

from mxshard.formats import moments
from mxshard.kernels.formats import as_bits, as_float, widen

_ROOT_OFFSET, _ROOT_OFFSET_BITS = tl.constexpr(moments.ROOT_OFFSET), tl.constexpr(moments.ROOT_OFFSET_BITS)
_SIZE_OFFSET, _SIZE_OFFSET_BITS = tl.constexpr(moments.SIZE_OFFSET), tl.constexpr(moments.SIZE_OFFSET_BITS)
_ROOT_SHIFT, _NAN_CODE = tl.constexpr(moments.ROOT_SHIFT), tl.constexpr(moments.NAN_CODE)
_SIZE_SHIFT, _LARGEST_SIZE = tl.constexpr(moments.SIZE_SHIFT), tl.constexpr(moments.LARGEST_SIZE)
_ROOT_KNEE, _SIZE_KNEE = tl.constexpr(moments.ROOT_KNEE), tl.constexpr(moments.SIZE_KNEE)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, moments.MIXERS)
_REMAINDER_MIXER = tl.constexpr(moments.REMAINDER_MIXER)
_OVERFLOWS_NAN_CODE = tl.constexpr(0.75 * 2.0**64)  # its root is 1.5 * 2^64, and that of the code before it 2^64

# Both take four elements. A digit of `prmt` picks one of the eight bytes of its operands, or plus 8, that byte's sign.
_JOIN_BYTES = tl.constexpr("""{
    .reg .b32 high, low;
    mov.b32 high, $4;
    mov.b32 low, $5;
    prmt.b32 $0, low, high, 0xCC40;
    prmt.b32 $1, low, high, 0xDD51;
    prmt.b32 $2, low, high, 0xEE62;
    prmt.b32 $3, low, high, 0xFF73;
}""")
_SPLIT_WORDS = tl.constexpr("""{
    .reg .b32 first, last;
    prmt.b32 first, $2, $3, 0x5140;
    prmt.b32 last, $4, $5, 0x5140;
    prmt.b32 $0, first, last, 0x7632;
    prmt.b32 $1, first, last, 0x5410;
}""")


@triton.jit
def noise_at(place: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Both are uint32, as is the result. `key` stands for the step."""
    bits = place * _FIRST_MIXER
    return (bits ^ (bits >> 16)) * _SECOND_MIXER + key


@triton.jit
def word_of(high: tl.tensor, low: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The int32 of an int8 above a uint8. The compiler would take three times the instructions."""
    if NATIVE:
        word = tl.inline_asm_elementwise(_JOIN_BYTES, "=r,=r,=r,=r,r,r", [high, low], tl.int32, True, 4)
    else:
        word = (high.to(tl.int32) << 8) | low.to(tl.int32)
    return word


@triton.jit
def bytes_of(word: tl.tensor, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `word_of`."""
    if NATIVE:
        high, low = tl.inline_asm_elementwise(_SPLIT_WORDS, "=r,=r,r,r,r,r", [word], (tl.int8, tl.uint8), True, 4)
    else:
        high, low = (word >> 8).to(tl.int8), word.to(tl.uint8)
    return high, low


@triton.jit
def _shortened(steps: tl.tensor, KNEE: tl.constexpr) -> tl.tensor:
    return tl.minimum(steps, (steps >> 2) + KNEE // 4 * 3)


@triton.jit
def _lengthened(steps: tl.tensor, KNEE: tl.constexpr) -> tl.tensor:
    return tl.maximum(steps, (steps - KNEE // 4 * 3) * 4)


@triton.jit
def decode(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first moment, and the root of the second."""
    code = word & _NAN_CODE
    raised = _lengthened((code << _ROOT_SHIFT) + _ROOT_OFFSET_BITS, _ROOT_OFFSET_BITS + _ROOT_KNEE)
    root = tl.fma(as_float(raised) * _OVERFLOWS_NAN_CODE, 0.0, as_float(raised) - _ROOT_OFFSET)
    steps = (word & (_LARGEST_SIZE << 9)) << (_SIZE_SHIFT - 9)
    size = as_float(_lengthened(steps, _SIZE_KNEE) + _SIZE_OFFSET_BITS) - _SIZE_OFFSET
    return size * as_float((raised & 0x7F800000) | (word & -0x80000000)), root


@triton.jit
def encode(first: tl.tensor, root: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The word. The offsets are taken off last, since the kernel has few instructions to spare."""
    KNEE: tl.constexpr = _ROOT_OFFSET_BITS + _ROOT_KNEE
    raised = _shortened(as_bits(root + _ROOT_OFFSET), KNEE) + (noise >> 12).to(tl.int32)
    raised = tl.minimum(raised, _ROOT_OFFSET_BITS + ((_NAN_CODE - 1) << _ROOT_SHIFT))
    # The complement of the exponent is that of two over the unit, so this is twice the size and its offset.
    twice = as_bits(tl.fma(tl.abs(first), as_float(~_lengthened(raised, KNEE) & 0x7F800000), 2 * _SIZE_OFFSET))
    ZERO: tl.constexpr = _SIZE_OFFSET_BITS + (1 << 23)
    steps = _shortened(twice, ZERO + _SIZE_KNEE) + ((noise & 0xFFF) << 7).to(tl.int32)
    size = tl.minimum(steps, ZERO + (_LARGEST_SIZE << _SIZE_SHIFT)) >> _SIZE_SHIFT
    codes = size * 512 + (raised >> _ROOT_SHIFT) - ((ZERO >> _SIZE_SHIFT) * 512 + (_ROOT_OFFSET_BITS >> _ROOT_SHIFT))
    return tl.where(root == root, ((as_bits(first) >> 16) & 0x8000) | codes, _NAN_CODE)


@triton.jit
def join(param: tl.tensor, remainder: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The master of a BF16 parameter. If that was overwritten with zero, a stale remainder may give the bits of NaN."""
    x = as_float(as_bits(widen(param)) + word_of(remainder, tl.zeros(remainder.shape, tl.uint8), NATIVE))
    return tl.where(x == x, x, widen(param))


@triton.jit
def split(x: tl.tensor, noise: tl.tensor, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The nearest BF16 value, and the remainder."""
    # NVIDIA's arithmetic gives only the NaN 0x7FFFFFFF.
    bits = tl.minimum(as_bits(x), 0x7FC00000) if NATIVE else tl.where(x == x, as_bits(x), 0x7FC00000)
    bits += ((noise * _REMAINDER_MIXER) >> 24).to(tl.int32)
    return ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), bytes_of(bits, NATIVE)[0]
