"""The operands of a weight's gradient, which sums over the tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mxshard.formats.ranges import ceil_div, round_up
from mxshard.kernels import formats
from mxshard.kernels.launcher import Prepared, allocator_on
from mxshard.kernels.products.tiles import E4M3, FP32, SHAPES, rows_to_transpose, store_tile, tiled_launch, transposed

TOKEN_MULTIPLE = tl.constexpr(128)  # zeros pad a transposed row to whole cache lines
_FEW_TOKENS = 4096  # whose scales every program can read; more are worth a launch that measures them first


@triton.jit
def _largest_scale(scales: tl.tensor, tokens: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The loop takes whole groups of 16, so that it loads vectors whatever the count."""
    start, whole = tokens * 0, tokens // 16 * 16
    place = tl.arange(0, CHUNK // 4)[:, None] * 4 + tl.arange(0, 4)[None, :]
    largest = tl.zeros((CHUNK // 4,), tl.int32)
    while start < whole:
        token = (start >> 4) * 16 + place
        largest = tl.maximum(largest, tl.max(formats.magnitude(tl.load(scales + token, token < whole, other=0.0)), 1))
        start += CHUNK
    rest = whole + tl.arange(0, CHUNK // 4)
    return formats.as_float(
        tl.max(tl.maximum(largest, formats.magnitude(tl.load(scales + rest, rest < tokens, other=0.0))))
    )


@triton.jit(do_not_specialize=["tokens", "are_known"])
def transpose_tokens_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    a_largest: tl.tensor,
    a_out: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    b_largest: tl.tensor,
    b_out: tl.tensor,
    tokens: tl.tensor,
    are_known: tl.tensor,
    a_cols: tl.tensor,
    b_cols: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Both operands of a weight gradient. The last tokens come first, since their cast has left them in the cache.

    Unless the largest scales `are_known`, each program finds its own, and the first of each operand stores it.
    """
    number, a_across = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(a_cols, WIDTH)
    across = a_across + tl.cdiv(b_cols, WIDTH)
    top, place = number // across * HEIGHT, number % across
    if place < a_across:
        codes, scales, largest, out, cols = a, a_scales, a_largest, a_out, a_cols
    else:
        codes, scales, largest, out, cols, place = b, b_scales, b_largest, b_out, b_cols, place - a_across
    cols, pitch = cols // 16 * 16, tl.cdiv(tokens, TOKEN_MULTIPLE) * TOKEN_MULTIPLE
    token, col = (
        top + rows_to_transpose(HEIGHT),
        tl.max_contiguous(place * WIDTH + tl.arange(0, WIDTH), VECTOR)[None, :],
    )
    is_inside = (token < tokens) & (col < cols)
    code = tl.load(codes + token.to(tl.int64) * cols + col, is_inside, other=0, cache_modifier=".cg")
    scale = tl.load(scales + token, token < tokens, other=0.0)
    if are_known:
        most = tl.load(largest)
    else:
        most = _largest_scale(scales, tokens, 2048)
        if top + place == 0:
            tl.store(largest, most)
    factor = scale * tl.div_rn(1.0, tl.where(most == 0, 1.0, most))
    store_tile(
        out,
        transposed(formats.encode(formats.decode(code, FORMAT) * factor, FORMAT)),
        place * WIDTH,
        top,
        cols,
        pitch,
        pitch,
    )


def empty_transposes(new: Any, tokens: int, a_cols: int, b_cols: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    pitch = round_up(tokens, TOKEN_MULTIPLE.value)
    return (
        new((a_cols, pitch), (pitch, 1), E4M3),
        new((), (), FP32),
        new((pitch, b_cols), (1, pitch), E4M3),
        new((), (), FP32),
    )


def token_transposer(device: torch.device, a_cols: int, b_cols: int) -> Callable[..., Any]:
    """Does what `transpose_tokens` does, while the current device stays."""
    (height, width, *_), new = SHAPES["transpose"], allocator_on(device)
    run, across = _transposing_launch(device, a_cols, b_cols).over, ceil_div(a_cols, width) + ceil_div(b_cols, width)

    def transpose(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tokens = a.shape[0]
        left, a_largest, right, b_largest = results = empty_transposes(new, tokens, a_cols, b_cols)
        buffers, has_many = (a, a_scales, a_largest, left, b, b_scales, b_largest, right), int(tokens > _FEW_TOKENS)
        if has_many:
            run(across, *buffers, tokens=tokens, are_known=0)
        run((tokens + height - 1) // height * across, *buffers, tokens=tokens, are_known=has_many)
        return results

    return transpose


@functools.cache
def _transposing_launch(device: torch.device, a_cols: int, b_cols: int) -> Prepared:
    return tiled_launch(transpose_tokens_kernel, "transpose", (), device, a_cols, b_cols)


@triton.jit
def _products(a_scales: tl.tensor, b_scales: tl.tensor, row: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.load(a_scales + row, row < stop, other=0.0) * tl.load(b_scales + row, row < stop, other=0.0)


@triton.jit
def scale_groups_kernel(
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    groups: tl.tensor,
    largest: tl.tensor,
    factors: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    first, stop = tl.load(groups + 4 * tl.program_id(0)), tl.load(groups + 4 * tl.program_id(0) + 1)
    start, magnitudes = first, tl.zeros((CHUNK,), tl.int32)
    while start < stop:
        row = start + tl.arange(0, CHUNK)
        magnitudes = tl.maximum(magnitudes, formats.magnitude(_products(a_scales, b_scales, row, stop)))
        start += CHUNK
    most = formats.as_float(tl.max(magnitudes))
    tl.store(largest + tl.program_id(0), most)
    while first < stop:
        row = first + tl.arange(0, CHUNK)
        factor = tl.div_rn(_products(a_scales, b_scales, row, stop), tl.where(most == 0, 1.0, most))
        tl.store(factors + row, factor, row < stop)
        first += CHUNK


@triton.jit(do_not_specialize=["count", "top"])
def transpose_groups_kernel(
    codes: tl.tensor,
    pair_of_row: tl.tensor,
    factors: tl.tensor,
    groups: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    cols: tl.tensor,
    FORMAT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Each tile of rows becomes a matrix [cols, HEIGHT] of `out`, padded with zeros.

    With `pair_of_row`, the codes are those of the tokens. With `factors`, they are multiplied and rounded again.
    """
    across = tl.cdiv(cols, WIDTH)
    tile, left = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    if tile < tl.load(groups + 4 * count - 1):
        row = tl.load(tiles + 4 * tile + 1) + rows_to_transpose(HEIGHT)
        col, exists = (
            tl.max_contiguous(left + tl.arange(0, WIDTH), VECTOR)[None, :],
            row < tl.load(tiles + 4 * tile + 2),
        )
        source = row if pair_of_row is None else tl.load(pair_of_row + row, exists, other=0) // top
        code = tl.load(codes + source.to(tl.int64) * cols + col, exists & (col < cols), other=0, cache_modifier=".cg")
        if factors is not None:
            code = formats.encode(formats.decode(code, FORMAT) * tl.load(factors + row, exists, other=0.0), FORMAT)
        store_tile(out + tile.to(tl.int64) * cols * HEIGHT, transposed(code), left, 0, cols, HEIGHT, HEIGHT)
