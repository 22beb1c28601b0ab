"""What the kernels that move tiles of codes share."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.recipe import SQUARE
from mxshard.kernels.launcher import Prepared, format_of

# (height, width, warps, columns that a thread loads at once) of a tile, tuned on Hopper
SHAPES = {
    "transpose": (128, 128, 4, 16),
    "shift": (32, 256, 4, 16),
    "shift and transpose": (128, 128, 4, 16),
    "cast": (32, 256, 4, 16),
    "cast and transpose": (64, 128, 4, 8),
}
E4M3, FP32 = SQUARE.element, torch.float32


RUN = tl.constexpr(4)


@triton.jit
def rows_to_transpose(HEIGHT: tl.constexpr) -> tl.tensor:
    """The order in which to load a tile's rows for `transposed`.

    A thread holds rows that lie a quarter of the tile apart. In this order they are neighbours, so that its bytes pass
    through shared memory as words.
    """
    place = tl.arange(0, HEIGHT)[:, None]
    return place % (HEIGHT // RUN) * RUN + place // (HEIGHT // RUN)


@triton.jit
def transposed(code: tl.tensor) -> tl.tensor:
    HEIGHT: tl.constexpr = code.shape[0]
    WIDTH: tl.constexpr = code.shape[1]
    return tl.reshape(tl.permute(tl.reshape(code, (RUN, HEIGHT // RUN, WIDTH)), (2, 1, 0)), (WIDTH, HEIGHT))


@triton.jit
def store_tile(
    out: tl.tensor, code: tl.tensor, top: tl.tensor, left: tl.tensor, rows: tl.tensor, cols: tl.tensor, pitch: tl.tensor
) -> None:
    row, col = top + tl.arange(0, code.shape[0])[:, None], left + tl.arange(0, code.shape[1])[None, :]
    tl.store(out + row.to(tl.int64) * pitch + col, code, (row < rows) & (col < cols))


def tiled_launch(
    kernel: Any, job: str, grid: tuple[int, ...], device: torch.device, *sides: int, **constants: Any
) -> Prepared:
    height, width, warps, vector = SHAPES[job]
    constants.update(FORMAT=format_of(SQUARE, device), HEIGHT=height, WIDTH=width, VECTOR=vector)
    return Prepared(kernel, grid, device, *sides, **constants, warps=warps)
