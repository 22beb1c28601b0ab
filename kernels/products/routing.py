"""From tokens to the rows of their experts and back. `tensors/grouped.py` describes the tables."""

from __future__ import annotations

import triton
import triton.language as tl

from mxshard.kernels import formats

TILE = tl.constexpr(128)  # the rows of a group that one program multiplies
PARTS = tl.constexpr(16)  # in which each expert's programs read the router's choices


@triton.jit(do_not_specialize=["pairs", "places"], do_not_specialize_on_alignment=["index"])
def route_kernel(
    index: tl.tensor,
    counts: tl.tensor,
    ends: tl.tensor,
    pair_of_row: tl.tensor,
    row_of_pair: tl.tensor,
    pairs: tl.tensor,
    places: tl.tensor,
    COUNTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A stable counting sort, in two launches: the first counts, and the second `places`.

    A program finds one expert's pairs in one part of them. An extra, last expert has those that are skipped.
    """
    expert, part, skipped = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.num_programs(0) // PARTS - 1
    length = tl.cdiv(pairs, PARTS)
    start, stop, row = part * length, tl.minimum((part + 1) * length, pairs), length * 0
    if places:
        earlier = tl.arange(0, COUNTS)
        row = tl.sum(tl.load(counts + earlier, earlier < tl.program_id(0), other=0))
    while start < stop:
        pair = start + tl.arange(0, CHUNK)
        chosen = tl.load(index + pair, pair < stop, other=0)
        is_own = (pair < stop) & (tl.where((chosen < 0) | (chosen > skipped), skipped, chosen) == expert)
        if places:
            own_row = row + tl.cumsum(is_own.to(tl.int32), 0) - 1
            tl.store(pair_of_row + own_row, tl.where(expert == skipped, -1, pair), is_own)
            tl.store(row_of_pair + pair, tl.where(expert == skipped, -1, own_row), is_own)
        row += tl.sum(is_own.to(tl.int32))
        start += CHUNK
    if places == 0:
        tl.store(counts + tl.program_id(0), row)
    elif part == PARTS - 1 and expert < skipped:
        tl.store(ends + expert, row)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["ends"])
def tile_groups_kernel(
    ends: tl.tensor, groups: tl.tensor, tiles: tl.tensor, rows: tl.tensor, GROUPS: tl.constexpr
) -> None:
    """A program fills in one group and its tiles. Whatever `ends` holds, no row or tile lies outside its tensor."""
    group, other = tl.program_id(0), tl.arange(0, GROUPS)
    stops = tl.minimum(tl.maximum(tl.load(ends + other, other <= group, other=0), 0), rows)
    starts = tl.minimum(tl.maximum(tl.load(ends + other - 1, (other > 0) & (other <= group), other=0), 0), stops)
    counts, room = tl.cdiv(stops - starts, TILE), rows // TILE + tl.num_programs(0)
    start, stop = tl.sum(tl.where(other == group, starts, 0)), tl.sum(tl.where(other == group, stops, 0))
    first, last = tl.minimum(tl.sum(tl.where(other < group, counts, 0)), room), tl.minimum(tl.sum(counts), room)
    field = tl.arange(0, 4)
    tl.store(
        groups + 4 * group + field,
        tl.where(field < 2, tl.where(field == 0, start, stop), tl.where(field == 2, first, last)),
    )
    while first < last:
        step = tl.arange(0, 128)[:, None]
        entry = tl.where(field[None, :] == 0, group, tl.where(field[None, :] == 1, start + step * TILE, stop))
        tl.store(tiles + 4 * (first + step) + field[None, :], entry, first + step < last)
        first, start = first + 128, start + 128 * TILE


@triton.jit
def copy_to_rows_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    row_of_pair: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    cols: tl.tensor,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across = tl.cdiv(cols, WIDTH)
    token, col = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    code, scale, rows = tl.load(codes + token * cols + col, col < cols), tl.load(scales + token), ()
    for choice in tl.static_range(TOP):  # all loads come before the stores, which they would otherwise wait for
        rows += (tl.load(row_of_pair + token * TOP + choice).to(tl.int64),)  # type: ignore[assignment]
    for choice in tl.static_range(TOP):
        tl.store(out + rows[choice] * cols + col, code, col < tl.where(rows[choice] < 0, 0, cols))
        tl.store(out_scales + rows[choice], scale, rows[choice] >= 0 and tl.program_id(0) % across == 0)


@triton.jit
def sum_rows_kernel(
    values: tl.tensor,
    row_of_pair: tl.tensor,
    out: tl.tensor,
    cols: tl.tensor,
    TOP: tl.constexpr,
    NATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A token's rows are added in FP32, in the router's order."""
    across = tl.cdiv(cols, WIDTH)
    token, col = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP):
        row = tl.load(row_of_pair + token * TOP + choice).to(tl.int64)
        total += formats.widen(tl.load(values + row * cols + col, col < tl.where(row < 0, 0, cols), other=0.0))
    tl.store(out + token * cols + col, formats.narrow(total, out.dtype.element_ty, NATIVE), col < cols)
