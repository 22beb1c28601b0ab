"""Padded and swizzled grids from their definitions."""

import math

import numpy as np


def padded(grid, multiples):
    return np.pad(grid, [(0, -side % multiple) for side, multiple in zip(grid.shape, multiples, strict=True)])


def swizzled_places(height, width):
    """Where cuBLAS looks for each 1×32 scale of a matrix."""
    r, c = np.indices((height, width))
    return (r // 128 * math.ceil(width / 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzled(grid):
    flat = np.zeros(padded(grid, (128, 4)).size, np.uint8)
    flat[swizzled_places(*grid.shape)] = grid
    return flat
