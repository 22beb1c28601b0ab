"""The arithmetic of AdamW, and a step with the cast of its result in one pass over FP32 masters.

The kernel takes the tables of `cast_many`, and one more, written at every step:

    steps  int64 [weights, FIELDS]: the addresses that element 0 of the gradient and of the two moments would have,
           whether the weight has a gradient, and then eight float32 `Coefficients`
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mxshard.kernels import cast_many, formats, tiles

GRADIENT, FIRST_MOMENT, SECOND_MOMENT, HAS_GRADIENT, COEFFICIENTS = map(tl.constexpr, range(5))
FIELDS = tl.constexpr(8)


class Coefficients(NamedTuple):
    """One weight's hyperparameters at one step, combined in double precision."""

    decay: float  # 1 - lr * weight_decay
    gain1: float  # 1 - beta1
    beta2: float
    gain2: float  # 1 - beta2
    step_size: float  # lr / (1 - beta1^t)
    correction: float  # 1 / sqrt(1 - beta2^t)
    eps: float
    sign: float  # -1 to maximize


@triton.jit
def load_coefficients(fields: tl.tensor) -> Coefficients:
    values = fields.to(tl.pointer_type(tl.float32))
    return Coefficients(
        tl.load(values),
        tl.load(values + 1),
        tl.load(values + 2),
        tl.load(values + 3),
        tl.load(values + 4),
        tl.load(values + 5),
        tl.load(values + 6),
        tl.load(values + 7),
    )


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    return tl.fma(a, b, c) if FUSED else a * b + c


@triton.jit
def update(
    x: tl.tensor, grad: tl.tensor, m: tl.tensor, v: tl.tensor, given: Coefficients, QUICK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The new master, the new moments, and the root of the second.

    QUICK is for NVIDIA's GPUs and state in 8 bits, where the arithmetic would otherwise bound the step. It takes a
    subnormal `v` for zero, which the least `eps` of that state hides.
    """
    m = _multiply_add(given.gain1, tl.fma(grad, given.sign, m * -1.0), m, QUICK)
    v = _multiply_add(given.gain2 * grad, grad, given.beta2 * v, QUICK)
    root = tl.sqrt(v) if QUICK else tl.sqrt_rn(v)
    denominator = _multiply_add(root, given.correction, given.eps, QUICK)
    if QUICK:
        ratio = tl.inline_asm_elementwise(
            "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [m, denominator], tl.float32, True, 1
        )
    else:
        ratio = m / denominator
    return _multiply_add(given.step_size * -1.0, ratio, x * given.decay, QUICK), m, v, root


@triton.jit
def adamw_kernel(
    packet: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    masters: tl.tensor,
    steps: tl.tensor,
    DTYPE: tl.constexpr,
    MEASURE: tl.constexpr,
    WRITE: tl.constexpr,
    SEAMS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """DTYPE is that of the gradients."""
    weight, tile = cast_many.find_tile(jobs, work, TILING)
    master = tl.load(masters + weight).to(tl.pointer_type(tl.float32))
    step = steps + weight * FIELDS
    x = tiles.load(master, tile, TILING.loads, TILING)
    if tl.load(step + HAS_GRADIENT) != 0:
        gradient = tl.load(step + GRADIENT).to(tl.pointer_type(DTYPE))
        first = tl.load(step + FIRST_MOMENT).to(tl.pointer_type(tl.float32))
        second = tl.load(step + SECOND_MOMENT).to(tl.pointer_type(tl.float32))
        grad = formats.widen(tiles.load(gradient, tile, TILING.loads, TILING))
        m, v = tiles.load(first, tile, TILING.loads, TILING), tiles.load(second, tile, TILING.loads, TILING)
        x, m, v, _ = update(x, grad, m, v, load_coefficients(step + COEFFICIENTS), False)
        tiles.store(first, tile, m, TILING.loads, TILING)
        tiles.store(second, tile, v, TILING.loads, TILING)
        tiles.store(master, tile, x, TILING.loads, TILING)
        # With eps = 0, the zeros outside the shard have become NaN.
        x = tl.where(tiles.owned(tile, TILING), x, 0.0)
    job = jobs + weight * cast_many.FIELDS
    cast_many.cast_planes(x, tile, job, packet, scales, amax, MEASURE, WRITE, SEAMS, FORMAT, TILING)
