"""Decoding a whole plane."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.blocks import Stack
from mxshard.formats.format import BLOCKS, Format
from mxshard.formats.recipe import recipe_for
from mxshard.kernels import formats, tiles
from mxshard.kernels.launcher import Prepared, format_of
from mxshard.kernels.tiles import Extent
from mxshard.kernels.tiling import Rows, tile_shape, tiling


@triton.jit(
    do_not_specialize=["pitch", "rows", "cols", "all_rows"], do_not_specialize_on_alignment=["grid", "global_scales"]
)
def dequantize_kernel(
    data: tl.tensor,
    grid: tl.tensor,
    global_scales: tl.tensor,
    out: tl.tensor,
    pitch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    all_rows: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    zero = rows * 0
    tile = tiles.locate_nth(tl.program_id(0), Extent(rows, cols, zero, zero, all_rows, zero), TILING)
    if FORMAT.four_bits:
        PAIRS: tl.constexpr = TILING.of_pairs
        code = tiles.load(data, tiles.of_pairs(tile, TILING), TILING.loads, PAIRS)
    else:
        code = tiles.load(data, tile, TILING.loads, TILING)
    byte = tiles.load_entries(grid, pitch, tile, PLANE, FORMAT, TILING)
    x = formats.decode_blocks(code, byte, global_scales, tile.matrix, FORMAT)
    tiles.store(out, tile, formats.narrow(x, out.dtype.element_ty, FORMAT.native), TILING.stores, TILING)


@functools.lru_cache(maxsize=4096)
def prepare(
    shape: tuple[int, ...],
    format: Format,
    device: torch.device,
    dtype: torch.dtype,
    skews: tuple[int, int],
) -> Prepared:
    """A launch on (data, grid, global scales, out).

    `dtype` is that of `out`, and `skews` are the addresses of `data` and `out` modulo 16: each needs its own launch.
    """
    stack = Stack.of(shape)
    programs = math.prod(stack.grid(tile_shape("decode", format.has_four_bits)))
    sizes = stack.grid(format.block)[1], stack.rows, stack.cols, stack.matrices * stack.rows
    tile_options = tiling("decode", format.has_four_bits, Rows.of_length(stack.cols), skews[0] == 0, skews[1] == 0)
    constants: dict[str, Any] = {
        "PLANE": list(BLOCKS).index(format.kind),
        "FORMAT": format_of(recipe_for(format), device),
        "TILING": tile_options,
    }
    return Prepared(dequantize_kernel, (programs,), device, *sizes, warps=tile_options.warps, **constants)
