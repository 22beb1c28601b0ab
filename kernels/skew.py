"""Wide loads and stores at addresses that are not aligned: move aligned units, and shift in registers."""

from __future__ import annotations

import triton
import triton.language as tl

OVERREAD = 8  # a run's last vector holds fewer than this many elements that follow the run


@triton.jit
def _words(vectors: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    pointers = tl.multiple_of(vectors[:, None] + tl.arange(0, 4)[None, :], (4, 16))
    even, odd = tl.split(tl.reshape(tl.load(pointers, mask[:, None], other=0), (vectors.shape[0], 2, 2)))
    w0, w2 = tl.split(even)
    w1, w3 = tl.split(odd)
    return w0, w1, w2, w3


@triton.jit
def _shifted(
    vectors: tl.tensor, mask: tl.tensor, further: tl.tensor, skew: tl.tensor, HALVES: tl.constexpr
) -> tl.tensor:
    """The 16 bytes that start `skew` bytes into each vector, as [n, 4] words. `further` masks the vector after it."""
    w0, w1, w2, w3 = _words(vectors, mask)
    w4, w5, w6, w7 = _words(vectors + 4, further)
    two, one = (skew & 8) != 0, (skew & 4) != 0
    w0, w1, w2 = tl.where(two, w2, w0), tl.where(two, w3, w1), tl.where(two, w4, w2)
    w3, w4, w5 = tl.where(two, w5, w3), tl.where(two, w6, w4), tl.where(two, w7, w5)
    w0, w1, w2 = tl.where(one, w1, w0), tl.where(one, w2, w1), tl.where(one, w3, w2)
    w3, w4 = tl.where(one, w4, w3), tl.where(one, w5, w4)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    if HALVES:
        pairs = (tl.join(tl.join(w1, w3), tl.join(w2, w4)).to(tl.uint64) << 32) | words.to(tl.uint64)
        words = (pairs >> ((skew & 2) * 8).to(tl.uint64)).to(tl.uint32)
    return tl.reshape(words, (vectors.shape[0], 4))


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def load_skewed(base: tl.tensor, starts: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The runs of 16 elements at `starts`, which are multiples of 16, end to end; zeros where masked."""
    DTYPE: tl.constexpr = base.dtype.element_ty
    HALVES: tl.constexpr = DTYPE.primitive_bitwidth == 16
    skew = base.to(tl.int64).to(tl.int32) & 15
    vectors = ((base + starts).to(tl.int64) - skew).to(tl.pointer_type(tl.uint32))
    last = mask & (tl.full(mask.shape, skew, tl.int32) != 0)  # Triton's interpreter cannot broadcast a scalar mask
    if HALVES:
        words = _side_by_side(_shifted(vectors, mask, mask, skew, True), _shifted(vectors + 4, mask, last, skew, True))
        x = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    else:
        x = _side_by_side(
            _side_by_side(_shifted(vectors, mask, mask, skew, False), _shifted(vectors + 4, mask, mask, skew, False)),
            _side_by_side(
                _shifted(vectors + 8, mask, mask, skew, False), _shifted(vectors + 12, mask, last, skew, False)
            ),
        )
    return tl.ravel(x).to(DTYPE, bitcast=True)


@triton.jit
def load_runs(base: tl.tensor, starts: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As `load_skewed`, from an aligned `base`. A plain load would give a thread only a part of a run."""
    LENGTH: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    first = tl.multiple_of((base + starts)[:, None] + tl.arange(0, LENGTH)[None, :], (1, 16))
    mask = mask[:, None]
    x = _side_by_side(tl.load(first, mask, other=0.0), tl.load(first + LENGTH, mask, other=0.0))
    if LENGTH == 4:
        x = _side_by_side(x, _side_by_side(tl.load(first + 8, mask, other=0.0), tl.load(first + 12, mask, other=0.0)))
    return tl.ravel(x)


@triton.jit
def _from_lane(words: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """For each word, another of the same 32."""
    RUNS: tl.constexpr = words.shape[0] // 32
    return tl.ravel(tl.gather(tl.reshape(words, (RUNS, 32)), tl.reshape(lane, (RUNS, 32)), 1))


@triton.jit
def store_as_words(runs: tl.tensor, lead: tl.tensor, length: tl.tensor, wanted: tl.tensor, data: tl.tensor) -> None:
    """Stores the first `length` bytes of each `wanted` run of 128, in aligned 32-bit words but for its two ends.

    `runs` points at a run's first byte, and `lead` counts its bytes before the first aligned word. Like `length` and
    `wanted`, they have an entry for every four bytes of `data`.
    """
    even, odd = tl.split(tl.reshape(data.to(tl.uint32), (runs.shape[0], 2, 2)))
    b0, b2 = tl.split(even)
    b1, b3 = tl.split(odd)
    words = b0 | b1 << 8 | b2 << 16 | b3 << 24
    lane = tl.arange(0, runs.shape[0]) % 32
    head = tl.minimum(lead, length)
    tail = length - ((length - head) & 3)

    place = lead + 4 * lane
    pairs = _from_lane(words, (lane + 1) % 32).to(tl.uint64) << 32 | words.to(tl.uint64)
    shifted = (pairs >> (8 * lead).to(tl.uint64)).to(tl.uint32)
    tl.store((runs + place).to(tl.pointer_type(tl.uint32)), shifted, wanted & (place < tail))

    # The first lanes take the bytes before the words, and the next ones the bytes after them.
    place = tl.where(lane < head, lane, tail + lane - head)
    byte = _from_lane(words, (place >> 2) & 31) >> ((place & 3) * 8).to(tl.uint32)
    tl.store(runs + place, byte.to(tl.uint8), wanted & (place < length))
