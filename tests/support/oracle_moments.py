"""Version 1 of AdamW's stored state, from tables of its values in float64."""

import numpy as np

_OCTAVES = [(2.0**octave, 8 if octave < 5 else 2) for octave in range(-44, 65)]
ROOTS = np.array([unit * (1 + step / steps) - 2.0**-44 for unit, steps in _OCTAVES for step in range(steps)])[:511]
UNITS = np.array([unit for unit, steps in _OCTAVES for _ in range(steps)])[:511]
SIZES = np.array(
    [2.0**octave * (1 + step / 16) - 0.25 for octave in (-2, -1, 0) for step in range(16)]
    + [2.0**octave * (1 + step / 4) - 0.25 for octave in (1, 2, 3, 4) for step in range(4)]
)


def decode(words):
    """The first moment and the root of the second, for words that are not NaN."""
    words = np.asarray(words).astype(np.int64)
    root, size = words % 512, words // 512 % 64
    return np.where(words < 0, -1, 1) * SIZES[size] * UNITS[root], ROOTS[root]


def noise(places, step):
    mixed = np.asarray(places, dtype=np.int64) * 0x2C1B3C6D % 2**32
    return ((mixed ^ mixed // 2**16) * 0x297A2D39 + step * 0x9E3779B9) % 2**32


def _rounded(values, table, draws):
    """Up, if the fraction and the draw make a whole step."""
    below = np.searchsorted(table, values, "right").clip(max=len(table) - 1) - 1
    return below + ((values - table[below]) / np.diff(table)[below] + draws >= 1)


def encode(first, root, places, step):
    bits = noise(places, step)
    code = _rounded(root, ROOTS, bits // 2**12 / 2**20)
    size = _rounded(np.abs(first) / UNITS[code], SIZES, bits % 2**12 / 2**12)
    return (np.signbit(first) * -(2**15) + size * 512 + code).astype(np.int16)
