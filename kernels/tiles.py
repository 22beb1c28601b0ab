"""Tiles: one band high and `TILING.width` wide, the part of a shard that one program works on."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mxshard.kernels.formats import amax
from mxshard.kernels.skew import load_runs, load_skewed, store_as_words

ROWWISE, COLWISE, SQUARE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Extent(NamedTuple):
    """A shard of a stack of rows × cols matrices: from (top, left) up to, and not including, (bottom, right)."""

    rows: tl.tensor
    cols: tl.tensor
    top: tl.tensor
    left: tl.tensor
    bottom: tl.tensor
    right: tl.tensor


class Tile(NamedTuple):
    matrix: tl.tensor
    band: tl.tensor
    band_of_16: tl.tensor  # the same for bands that are half as high
    row: tl.tensor  # of the first element, counted through the stack
    col: tl.tensor
    cols: tl.tensor  # of the matrix
    origin: tl.tensor  # index of the first element in the flattened weight
    start: tl.tensor  # the shard holds elements [start, stop) of the tile, counted along its rows
    stop: tl.tensor
    top: tl.tensor  # it has elements in rows [top, bottom) of the tile, inside the tile or beside it
    bottom: tl.tensor


@triton.jit
def _elements_before(row: tl.tensor, col: tl.tensor, height: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """How many of a tile's elements come before (row, col), which is relative to the tile and may lie outside it."""
    inside = tl.minimum(tl.maximum(row, -1), 32) * TILING.width + tl.minimum(tl.maximum(col, 0), TILING.width)
    return tl.minimum(tl.maximum(inside, 0), height * TILING.width)


@triton.jit
def locate(band: tl.tensor, across: tl.tensor, shard: Extent, TILING: tl.constexpr) -> Tile:
    """The `across`-th tile of a band."""
    bands = tl.cdiv(shard.rows, 32)
    inner = band % bands * 32
    row = band // bands * shard.rows + inner
    col = across * TILING.width
    cols = shard.cols
    height = tl.minimum(shard.rows - inner, 32)
    top, bottom = shard.top - row, shard.bottom - row
    start = _elements_before(top, shard.left - col, height, TILING)
    stop = _elements_before(bottom, shard.right - col, height, TILING)
    if TILING.regular:
        # These are multiples of 16 already. Rounding tells the compiler so, and it then uses vectors.
        start, stop, cols = start // 16 * 16, stop // 16 * 16, cols // 16 * 16
    bottom = tl.minimum(bottom + (shard.right > 0).to(tl.int32), height)
    matrix = band // bands
    origin = row.to(tl.int64) * cols + col
    band_of_16 = matrix * tl.cdiv(shard.rows, 16) + inner // 16
    return Tile(matrix, band, band_of_16, row, col, cols, origin, start, stop, top, bottom)


@triton.jit
def of_pairs(tile: Tile, TILING: tl.constexpr) -> Tile:
    """The bytes that hold a tile's codes of four bits, as a tile of `TILING.of_pairs`."""
    if TILING.regular:
        start, stop, cols = tile.start // 16 * 8, tile.stop // 16 * 8, tile.cols // 16 * 8
    else:
        start, stop, cols = tile.start // 2, (tile.stop + 1) // 2, (tile.cols + 1) // 2
    col = tile.col // TILING.width * (TILING.width // 2)
    origin = tile.row.to(tl.int64) * cols + col
    return Tile(
        tile.matrix, tile.band, tile.band_of_16, tile.row, col, cols, origin, start, stop, tile.top, tile.bottom
    )


@triton.jit
def locate_nth(index: tl.tensor, shard: Extent, TILING: tl.constexpr) -> Tile:
    """The tile at `index`, counting along each band in turn."""
    across = tl.cdiv(shard.cols, TILING.width)
    return locate(index // across, index % across, shard, TILING)


@triton.jit
def _element_position(n: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Row and column of the n-th element of a tile, in an order that gives each warp a strip of whole blocks.

    Triton assigns consecutive vectors of a flat tensor to the lanes of a warp, then to the next warp, and so on. In row
    order, warps would share columns, and every colwise reduction would go through shared memory and barriers.
    """
    DOWN: tl.constexpr = 32 * TILING.vector // TILING.warp_width  # rows that a warp covers in one round
    r = n // (DOWN * TILING.width) * DOWN + n // TILING.warp_width % DOWN
    strip = n // (DOWN * TILING.warp_width) % (TILING.width // TILING.warp_width)
    return r, strip * TILING.warp_width + n % TILING.warp_width


@triton.jit
def _to_blocks(flat: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    DOWN: tl.constexpr = 32 * TILING.vector // TILING.warp_width
    strips = tl.reshape(flat, (32 // DOWN, TILING.width // TILING.warp_width, DOWN, TILING.warp_width))
    return tl.reshape(tl.permute(strips, (0, 2, 1, 3)), (32, TILING.width // 32, 32))


@triton.jit
def _from_blocks(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    DOWN: tl.constexpr = 32 * TILING.vector // TILING.warp_width
    strips = tl.reshape(x, (32 // DOWN, DOWN, TILING.width // TILING.warp_width, TILING.warp_width))
    return tl.reshape(tl.permute(strips, (0, 2, 1, 3)), (32 * TILING.width,))


@triton.jit
def _mask(tile: Tile, r: tl.tensor, c: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    index = r * TILING.width + c
    return (index >= tile.start) & (index < tile.stop) & (c < tile.cols - tile.col)


@triton.jit
def owned(tile: Tile, TILING: tl.constexpr) -> tl.tensor:
    """Which elements of the tile are in the shard."""
    r, c = _element_position(tl.arange(0, 32 * TILING.width), TILING)
    return _to_blocks(_mask(tile, r, c, TILING), TILING)


@triton.jit
def _address(weight: tl.tensor, tile: Tile, ALIGNED: tl.constexpr, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the tile's elements, and the mask of those in the shard. `weight` points at element 0."""
    VECTOR: tl.constexpr = TILING.vector
    ALIGNMENT: tl.constexpr = TILING.alignment
    r, c = _element_position(tl.arange(0, 32 * TILING.width), TILING)
    first = weight + tile.origin
    if ALIGNED:
        first = tl.multiple_of(first, ALIGNMENT)
    return tl.max_contiguous(first + c + r.to(tl.int64) * tile.cols, VECTOR), _mask(tile, r, c, TILING)


class _Runs(NamedTuple):
    """A tile of whole rows as runs of 128 elements, with an entry for every fourth element."""

    pointers: tl.tensor  # to the run's first element
    lead: tl.tensor  # if elements are bytes: those before the first 32-bit boundary
    length: tl.tensor
    owned: tl.tensor


@triton.jit
def _runs(weight: tl.tensor, tile: Tile, TILING: tl.constexpr) -> _Runs:
    index = tl.arange(0, 8 * TILING.width) // 32 * 128
    r, c = index // TILING.width, index % TILING.width
    first = weight + tile.origin
    # A thread's rows are a multiple of four apart. Written this way, the compiler sees that they share their lead.
    lead = -(first.to(tl.int64).to(tl.int32) + (r & 3) * tile.cols) & 3
    length = tl.minimum(tl.maximum(tile.cols - tile.col - c, 0), 128)
    row_start = r * TILING.width
    owned = (row_start >= tile.start) & (row_start < tile.stop)
    return _Runs(first + c + r.to(tl.int64) * tile.cols, lead, length, owned)


@triton.jit
def _load_every_fourth(runs: _Runs, FIRST: tl.constexpr) -> tl.tensor:
    place = tl.arange(0, runs.pointers.shape[0]) % 32 * 4 + FIRST
    return tl.load(runs.pointers + place, runs.owned & (place < runs.length), other=0.0)


@triton.jit
def load(weight: tl.tensor, tile: Tile, ALIGNED: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """The tile as [32, blocks, 32], with zeros outside the shard."""
    if TILING.skewed or TILING.in_runs:
        r, c = _element_position(tl.arange(0, 2 * TILING.width) * 16, TILING)
        if TILING.skewed:
            x = load_skewed(weight + tile.origin, r.to(tl.int64) * tile.cols + c, _mask(tile, r, c, TILING))
        else:
            x = load_runs(weight + tile.origin, r.to(tl.int64) * tile.cols + c, _mask(tile, r, c, TILING))
    elif TILING.words:
        runs = _runs(weight, tile, TILING)
        even = tl.join(_load_every_fourth(runs, 0), _load_every_fourth(runs, 2))
        odd = tl.join(_load_every_fourth(runs, 1), _load_every_fourth(runs, 3))
        x = tl.ravel(tl.join(even, odd))
    else:
        pointers, mask = _address(weight, tile, ALIGNED, TILING)
        x = tl.load(pointers, mask, other=0.0)
    return _to_blocks(x, TILING)


@triton.jit
def store(weight: tl.tensor, tile: Tile, x: tl.tensor, ALIGNED: tl.constexpr, TILING: tl.constexpr) -> None:
    if TILING.words:
        runs = _runs(weight, tile, TILING)
        store_as_words(runs.pointers, runs.lead, runs.length, runs.owned, _from_blocks(x, TILING))
    else:
        pointers, mask = _address(weight, tile, ALIGNED, TILING)
        tl.store(pointers, _from_blocks(x, TILING), mask)


@triton.jit
def block_amax(x: tl.tensor, PLANE: tl.constexpr, FORMAT: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """The largest magnitude in each block of a tile [32, blocks, side], shaped to broadcast against it.

    A tile has two rows of 16×16 blocks. Each of their 16 rows gets an entry, as if the blocks were rowwise.
    """
    if PLANE == SQUARE and FORMAT.side == 16:
        x = amax(tl.reshape(amax(x, 2, FORMAT.native), (2, 16, x.shape[1])), 1, FORMAT.native)
        x = tl.reshape(tl.broadcast_to(x, (2, 16, x.shape[2])), (32, x.shape[2], 1))
    else:
        if PLANE != ROWWISE:
            x = amax(x, 0, FORMAT.native)
        if PLANE != COLWISE:
            # A warp that holds one element a thread finds its integer maximum in one instruction.
            x = amax(x, 2, FORMAT.native and TILING.vector > 1)
    return x


@triton.jit
def locate_entries(
    grid: tl.tensor, pitch: tl.tensor, tile: Tile, PLANE: tl.constexpr, FORMAT: tl.constexpr, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the tile's entries of a grid are, given where its row 0 is, and their mask."""
    if PLANE == COLWISE:
        c = tile.col + tl.arange(0, TILING.width)[None, :]
        mask = c < tile.cols
    else:
        c = tile.col // FORMAT.side + tl.arange(0, TILING.width // FORMAT.side)[None, :]
        mask = c * FORMAT.side < tile.cols
    if PLANE == ROWWISE or FORMAT.side == 16:
        inner = tl.arange(0, 32)[:, None]
        r = (tile.row + inner if PLANE == ROWWISE else tile.band_of_16 + inner // 16).to(tl.int64)
        mask = mask & (inner >= tile.top) & (inner < tile.bottom)
    else:
        r = tile.band.to(tl.int64)
    return grid + r * pitch + c, mask


@triton.jit
def load_entries(
    grid: tl.tensor, pitch: tl.tensor, tile: Tile, PLANE: tl.constexpr, FORMAT: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """The tile's entries of a grid, shaped like `block_amax`. `grid` points at row 0."""
    pointers, mask = locate_entries(grid, pitch, tile, PLANE, FORMAT, TILING)
    entries = tl.load(pointers, mask, other=0)
    return tl.reshape(entries, (entries.shape[0], TILING.width // FORMAT.side, 32 if PLANE == COLWISE else 1))


@triton.jit
def store_entries(
    grid: tl.tensor,
    pitch: tl.tensor,
    tile: Tile,
    entries: tl.tensor,
    PLANE: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    pointers, mask = locate_entries(grid, pitch, tile, PLANE, FORMAT, TILING)
    tl.store(pointers, tl.reshape(entries, pointers.shape), mask)
