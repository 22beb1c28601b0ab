"""An AdamW step of many flat parameters in two launches, which need nothing from the host but a table.

    rows      int64 [parameters, FIELDS]. The host writes the fields before `KEY`.
    groups    float64 [groups, OPTIONS]: lr, beta1, beta2, eps, weight_decay, and -1 to maximize or else 1
    work      int32 [programs]: the row of each program, which updates one chunk of it

The compiler must not fuse multiplies and adds: every path must round alike, since the cut decides the path.
"""

from __future__ import annotations

import triton
import triton.language as tl

from mxshard.formats.moments import GOLDEN
from mxshard.kernels import adamw, formats, moments

PARAMETER, GRADIENT, STEP, FIRST_MOMENT, SECOND_MOMENT, REMAINDER, LENGTH = map(tl.constexpr, range(7))
START, GAPS = tl.constexpr(7), tl.constexpr(8)  # as in `optim/places.py`; two pairs of a run and a gap
GROUP, FIRST_PROGRAM, KEY, IS_ALIGNED, COEFFICIENTS = map(tl.constexpr, range(12, 17))
FIELDS, OPTIONS = tl.constexpr(20), tl.constexpr(6)

CHUNK = tl.constexpr(2048)
_PART = tl.constexpr(512)  # of a chunk that cannot use vectors, so that its addresses take few registers
_GOLDEN = tl.constexpr(GOLDEN)


@triton.jit
def _power(base: tl.tensor, count: tl.tensor) -> tl.tensor:
    result = tl.full((), 1, tl.float64)
    while count > 0:
        result = tl.where(count & 1 != 0, result * base, result)
        base *= base
        count >>= 1
    return result


@triton.jit
def begin_step_kernel(rows: tl.tensor, groups: tl.tensor, work: tl.tensor) -> None:
    """Counts a parameter's step, and fills in the rest of its row and its part of `work`. It needs a single warp."""
    row = rows + tl.program_id(0) * FIELDS
    counter = tl.load(row + STEP).to(tl.pointer_type(tl.float64))
    step = tl.load(counter).to(tl.int64) + 1
    tl.store(counter, step.to(tl.float64))
    tl.store(row + KEY, step * _GOLDEN)
    addresses = tl.load(row + PARAMETER) | tl.load(row + GRADIENT) | tl.load(row + REMAINDER)
    addresses |= tl.load(row + FIRST_MOMENT) | tl.load(row + SECOND_MOMENT)
    tl.store(row + IS_ALIGNED, (addresses & 15 == 0).to(tl.int64))

    given = groups + tl.load(row + GROUP) * OPTIONS
    lr, beta1, beta2 = tl.load(given), tl.load(given + 1), tl.load(given + 2)
    values = (
        1 - lr * tl.load(given + 4),
        1 - beta1,
        beta2,
        1 - beta2,
        lr / (1 - _power(beta1, step)),
        1 / tl.sqrt(1 - _power(beta2, step)),
        tl.load(given + 3),
        tl.load(given + 5),
    )
    coefficients = (row + COEFFICIENTS).to(tl.pointer_type(tl.float32))
    for field in tl.static_range(8):
        tl.store(coefficients + field, values[field].to(tl.float32))

    program = tl.load(row + FIRST_PROGRAM)
    end = program + (tl.load(row + LENGTH) + (CHUNK - 1)) // CHUNK
    while program < end:
        index = program + tl.arange(0, 512)
        tl.store(work + index, tl.program_id(0), index < end)
        program += 512


@triton.jit
def _pointers(
    field: tl.tensor, first: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    start = tl.load(field).to(tl.pointer_type(DTYPE)) + first
    if WHOLE:
        start = tl.multiple_of(start, 16)
    return start + index


@triton.jit
def _noise(row: tl.tensor, first: tl.tensor, index: tl.tensor) -> tl.tensor:
    place = (tl.load(row + START) + first).to(tl.uint32) + index.to(tl.uint32)
    for pair in tl.static_range(2):
        gap = tl.load(row + GAPS + 2 * pair + 1)
        if gap != 0:
            run = tl.load(row + GAPS + 2 * pair)
            runs = ((first % run).to(tl.uint32) + index.to(tl.uint32)) // run.to(tl.uint32)
            place += (runs + (first // run).to(tl.uint32)) * gap.to(tl.uint32)
    return moments.noise_at(place, tl.load(row + KEY).to(tl.uint32))


@triton.jit
def _step(
    row: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor | None,
    DTYPE: tl.constexpr,
    GRADIENT_DTYPE: tl.constexpr,
    PACKED: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Updates the elements `first + index`. Without `inside`, all exist and the first is aligned."""
    WHOLE: tl.constexpr = inside is None
    params = _pointers(row + PARAMETER, first, index, DTYPE, WHOLE)
    firsts = _pointers(row + FIRST_MOMENT, first, index, tl.int8 if PACKED else tl.float32, WHOLE)
    seconds = _pointers(row + SECOND_MOMENT, first, index, tl.uint8 if PACKED else tl.float32, WHOLE)
    x = tl.load(params, inside)
    grad = tl.load(_pointers(row + GRADIENT, first, index, GRADIENT_DTYPE, WHOLE), inside)
    m = tl.load(firsts, inside)
    v = tl.load(seconds, inside)
    if tl.bfloat16 == DTYPE:
        remainders = _pointers(row + REMAINDER, first, index, tl.int8, WHOLE)
        remainder = tl.load(remainders, inside)
    given = adamw.load_coefficients(row + COEFFICIENTS)
    noise = _noise(row, first, index)  # its branches keep the compiler from putting the loads off

    if tl.bfloat16 == DTYPE:
        x = moments.join(x, remainder, FORMAT.native)
    if PACKED:
        m, root = moments.decode(moments.word_of(m, v, FORMAT.native))
        v = root * root
    x, m, v, root = adamw.update(x, formats.widen(grad), m, v, given, PACKED and FORMAT.native)
    if PACKED:
        m, v = moments.bytes_of(moments.encode(m, root, noise), FORMAT.native)
    tl.store(firsts, m, inside)
    tl.store(seconds, v, inside)
    if tl.bfloat16 == DTYPE:
        x, remainder = moments.split(x, noise, FORMAT.native)
        tl.store(remainders, remainder, inside)
    tl.store(params, x, inside)


@triton.jit
def adamw_many_kernel(
    rows: tl.tensor,
    work: tl.tensor,
    DTYPE: tl.constexpr,
    GRADIENT_DTYPE: tl.constexpr,
    PACKED: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """If PACKED, the two moments are the high and the low bytes. Of FORMAT, it reads only `native`."""
    row = rows + tl.load(work + tl.program_id(0)) * FIELDS
    first = (tl.program_id(0) - tl.load(row + FIRST_PROGRAM)) * CHUNK
    end = tl.minimum(first + CHUNK, tl.load(row + LENGTH))
    if (end - first == CHUNK) & (tl.load(row + IS_ALIGNED) != 0):
        # A thread has the same elements of every tensor, so nothing passes through shared memory.
        NARROW: tl.constexpr = PACKED and tl.float32 != DTYPE and tl.float32 != GRADIENT_DTYPE
        index = tl.max_contiguous(tl.arange(0, CHUNK), 8 if NARROW else 4)
        _step(row, first, index, None, DTYPE, GRADIENT_DTYPE, PACKED, FORMAT)
    else:
        while first < end:
            part = tl.arange(0, _PART)
            _step(row, first, part, part < end - first, DTYPE, GRADIENT_DTYPE, PACKED, FORMAT)
            first += _PART
