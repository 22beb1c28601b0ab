"""Arithmetic on flat ranges, for Python integers or NumPy arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

Ints = Any  # an int, or an int64 array


def ceil_div(n: Ints, by: Ints) -> Ints:
    return (n + by - 1) // by


def round_up(n: Ints, to: Ints) -> Ints:
    return ceil_div(n, to) * to


def offsets_of(sizes: Ints) -> Ints:
    """Where each of `sizes` starts when they lie end to end along the last axis."""
    return np.cumsum(sizes, axis=-1) - sizes


def expand_ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Every integer of every range, and before it the index of the range it came from."""
    lengths = stops - starts
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) + (starts - offsets_of(lengths))[owner]


def clip_range(start: int, stop: int, origin: int, length: int) -> slice:
    """The part of [start, stop) inside the `length` elements from `origin` on, counted from `origin`."""
    first = min(max(start - origin, 0), length)
    last = min(max(stop - origin, 0), length)
    return slice(first, last)


class Runs(NamedTuple):
    """Byte ranges to copy from one buffer to another."""

    source: Ints
    target: Ints
    length: Ints

    @classmethod
    def of(cls, source: Ints, target: Ints, length: Ints) -> Runs:
        """The non-empty runs among arrays of any one shape."""
        source, target, length = np.broadcast_arrays(source, target, length)
        return cls(source[length > 0], target[length > 0], length[length > 0])
