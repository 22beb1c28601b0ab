"""The codes of `formats/moments.py` inside kernels."""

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


@triton.jit
def noise_at(place: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Both are uint32, as is the result. `key` stands for the step."""
    bits = place * _FIRST_MIXER
    return (bits ^ (bits >> 16)) * _SECOND_MIXER + key


@triton.jit
def _shortened(steps: tl.tensor, KNEE: tl.constexpr) -> tl.tensor:
    return tl.minimum(steps, (steps >> 2) + KNEE // 4 * 3)


@triton.jit
def _lengthened(steps: tl.tensor, KNEE: tl.constexpr) -> tl.tensor:
    return tl.maximum(steps, (steps - KNEE // 4 * 3) * 4)


@triton.jit
def decode(high: tl.tensor, low: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first moment, and the root of the second."""
    word = (high.to(tl.int32) << 8) | low.to(tl.int32)
    code = word & _NAN_CODE
    raised = _lengthened((code << _ROOT_SHIFT) + _ROOT_OFFSET_BITS, _ROOT_OFFSET_BITS + _ROOT_KNEE)
    root = tl.where(
        code == _NAN_CODE, as_float(tl.full(word.shape, 0x7FC00000, tl.int32)), as_float(raised) - _ROOT_OFFSET
    )
    steps = (word & (_LARGEST_SIZE << 9)) << (_SIZE_SHIFT - 9)
    size = as_float(_lengthened(steps, _SIZE_KNEE) + _SIZE_OFFSET_BITS) - _SIZE_OFFSET
    return size * as_float((raised & 0x7F800000) | (word & -0x80000000)), root


@triton.jit
def encode(first: tl.tensor, root: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The offsets are taken off last, since the kernel has few instructions to spare."""
    KNEE: tl.constexpr = _ROOT_OFFSET_BITS + _ROOT_KNEE
    raised = _shortened(as_bits(root + _ROOT_OFFSET), KNEE) + (noise >> 12).to(tl.int32)
    raised = tl.minimum(raised, _ROOT_OFFSET_BITS + ((_NAN_CODE - 1) << _ROOT_SHIFT))
    # The complement of the exponent is that of two over the unit, so this is twice the size and its offset.
    twice = as_bits(tl.fma(tl.abs(first), as_float(~_lengthened(raised, KNEE) & 0x7F800000), 2 * _SIZE_OFFSET))
    ZERO: tl.constexpr = _SIZE_OFFSET_BITS + (1 << 23)
    steps = _shortened(twice, ZERO + _SIZE_KNEE) + ((noise & 0xFFF) << 7).to(tl.int32)
    size = tl.minimum(steps, ZERO + (_LARGEST_SIZE << _SIZE_SHIFT)) >> _SIZE_SHIFT
    codes = size * 512 + (raised >> _ROOT_SHIFT) - ((ZERO >> _SIZE_SHIFT) * 512 + (_ROOT_OFFSET_BITS >> _ROOT_SHIFT))
    word = tl.where(root == root, ((as_bits(first) >> 16) & 0x8000) | codes, _NAN_CODE)
    return (word >> 8).to(tl.int8), word.to(tl.uint8)


@triton.jit
def join(param: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    """The master of a BF16 parameter. If that was overwritten with zero, a stale remainder may give the bits of NaN."""
    x = as_float(as_bits(widen(param)) + (remainder.to(tl.int32) << 8))
    return tl.where(x == x, x, widen(param))


@triton.jit
def split(x: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The nearest BF16 value, and the remainder."""
    bits = tl.where(x == x, as_bits(x), 0x7FC00000) + ((noise >> 12) & 0xFF).to(tl.int32)
    return ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), (bits >> 8).to(tl.int8)
