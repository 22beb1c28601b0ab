"""AdamW's state in few bits, version 1. No element depends on another, so a cut has no seams.

    moments_high, moments_low   int8 and uint8, since collectives have no int16: the two bytes of a word. It has the
                                first moment's sign, 6 bits for its size, and 9 for the root of the second moment.
    remainder                   int8: what a BF16 parameter lacks of its master, in 256ths of the step to the next

A code counts steps in the bits of a float32, upward from an offset that decoding subtracts. So zero is code 0, and the
steps are even near it.

The root has 8 steps in an octave up to 32, and then 2 up to 2^64, where its square is infinite in any float32 state.
The first moment is never many times the root, so it needs no exponent of its own: its unit is the power of two at or
below the root plus its offset. It has 16 steps in an octave up to 1.75 units, where it mostly lies, and then 4 up to
27.75.

Rounding to nearest would stall a slow average. So each code is rounded up with the chance of its fraction, by 32 bits
of noise: a hash of the element's place in the uncut parameter, plus `GOLDEN` for each step. That sequence covers its
range more evenly than independent draws, and leaves less error.
"""

VERSION = 1

ROOT_OFFSET, ROOT_OFFSET_BITS = 2.0**-44, (127 - 44) << 23
ROOT_SHIFT = 20
ROOT_KNEE = 392 << ROOT_SHIFT  # from a knee on, a step is four times as long
NAN_CODE = 511

SIZE_OFFSET, SIZE_OFFSET_BITS = 0.25, (127 - 2) << 23
SIZE_SHIFT = 19
SIZE_KNEE = 48 << SIZE_SHIFT
LARGEST_SIZE = 63
MOST_ROOTS = 13.875  # the largest first moment that fits, whatever the root

GOLDEN = 0x9E3779B9
MIXERS = 0x2C1B3C6D, 0x297A2D39
# It turns `GOLDEN` into the fraction of the root of 2, so that the remainder's draw is unrelated to the moments'.
REMAINDER_MIXER = 0x7713F11F
