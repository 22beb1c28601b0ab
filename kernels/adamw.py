"""An AdamW step and the cast of its result, in one pass over FP32 masters.

It takes the tables of `batch`, and one more, written at every step:

    steps  int64 [weights, FIELDS]: the addresses that element 0 of the gradient and of the two moments would have,
           whether the weight has a gradient, and then eight float32 `Coefficients`
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mxshard.kernels import batch, formats, tiles

FIELDS = tl.constexpr(8)


class Coefficients(NamedTuple):
    """One weight's hyperparameters at one step, combined in double precision on the host."""

    decay: float  # 1 - lr * weight_decay
    gain1: float  # 1 - beta1
    beta2: float
    gain2: float  # 1 - beta2
    step_size: float  # lr / (1 - beta1^t)
    correction: float  # 1 / sqrt(1 - beta2^t)
    eps: float
    sign: float  # -1 to maximize


@triton.jit
def adamw_kernel(
    packet: tl.tensor,
    scales: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    masters: tl.tensor,
    steps: tl.tensor,
    DTYPE: tl.constexpr,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """DTYPE is that of the gradients."""
    weight, tile = batch.find_tile(jobs, work, T)
    master = tl.load(masters + weight).to(tl.pointer_type(tl.float32))
    step = steps + weight * FIELDS
    x = tiles.load(master, tile, T.loads, T)
    if tl.load(step + 3) != 0:
        first = tl.load(step + 1).to(tl.pointer_type(tl.float32))
        second = tl.load(step + 2).to(tl.pointer_type(tl.float32))
        grad = formats.widen(tiles.load(tl.load(step).to(tl.pointer_type(DTYPE)), tile, T.loads, T))
        m, v = tiles.load(first, tile, T.loads, T), tiles.load(second, tile, T.loads, T)
        c = (step + 4).to(tl.pointer_type(tl.float32))
        m += tl.load(c + 1) * (grad * tl.load(c + 7) - m)
        v = tl.load(c + 2) * v + tl.load(c + 3) * grad * grad
        x = x * tl.load(c) - tl.load(c + 4) * (m / (tl.sqrt_rn(v) * tl.load(c + 5) + tl.load(c + 6)))
        tiles.store(first, tile, m, T.loads, T)
        tiles.store(second, tile, v, T.loads, T)
        tiles.store(master, tile, x, T.loads, T)
        # With eps = 0, the zeros outside the shard have become NaN.
        x = tl.where(tiles.owned(tile, T), x, 0.0)
    batch.cast_planes(x, tile, jobs + weight * batch.FIELDS, packet, scales, MEASURE, WRITE, F, T)
