"""From the joined q, k and v of a token to the heads that attention reads, and back: their norms, and the rotation.

A tile is [heads, columns]. Each of the first `rotated` columns is turned with its partner, half of that count away.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.layers import Heads
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats, turns
from mxshard.kernels.launcher import KernelConstant, Prepared, format_of
from mxshard.kernels.layers.norms import load_values, warps_for
from mxshard.kernels.products.tokens import store_scale, store_values

_PREFETCH_BY_ONE_THREAD = tl.constexpr(
    "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


class KernelHeads(KernelConstant):
    """The queries, or the keys, of `Heads` as kernels see them."""

    number: int
    size: int
    height: int  # of a tile: their number, padded to a power of two
    width: int
    rotated: int
    angles: int  # in a row of the cosines: `rotated`, or half of that
    vector: int  # columns whose partners are neighbours too
    weight_pitch: int  # 0 if every head is normalized alone, under the same weight
    eps: float
    offset: float


@triton.jit
def _columns(HEADS: tl.constexpr, OF_PARTNERS: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = HEADS.rotated // 2
    VECTOR: tl.constexpr = HEADS.vector
    col = tl.arange(0, HEADS.width)
    if OF_PARTNERS:
        col = tl.multiple_of(col + tl.where(col < HALF, HALF, tl.where(col < HEADS.rotated, -HALF, 0)), VECTOR)
    return tl.max_contiguous(col, VECTOR)[None, :]


@triton.jit
def _locate(PITCH: tl.constexpr, HEADS: tl.constexpr, OF_PARTNERS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    head = tl.arange(0, HEADS.height)[:, None]
    is_inside = (head < HEADS.number) & (tl.arange(0, HEADS.width)[None, :] < HEADS.size)
    return head * PITCH + _columns(HEADS, OF_PARTNERS), is_inside


@triton.jit
def _load(row: tl.tensor, HEADS: tl.constexpr, OF_PARTNERS: tl.constexpr) -> tl.tensor:
    place, is_inside = _locate(HEADS.size, HEADS, OF_PARTNERS)
    return load_values(row + place, is_inside)


@triton.jit
def _store(row: tl.tensor, x: tl.tensor, HEADS: tl.constexpr, FORMAT: tl.constexpr) -> None:
    place, is_inside = _locate(HEADS.size, HEADS, False)
    store_values(row + place, x, is_inside, FORMAT)


@triton.jit
def _load_for_every_head(pointers: tl.tensor, mask: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Loaded as one row, it could get a layout of its own, and Triton would move whole tiles through shared memory."""
    return load_values(tl.broadcast_to(pointers, (HEIGHT, pointers.shape[1])), mask)


@triton.jit
def _gain(weight: tl.tensor, HEADS: tl.constexpr, OF_PARTNERS: tl.constexpr) -> tl.tensor:
    if HEADS.weight_pitch == 0:
        is_inside = tl.arange(0, HEADS.width)[None, :] < HEADS.size
        return _load_for_every_head(weight + _columns(HEADS, OF_PARTNERS), is_inside, HEADS.height) + HEADS.offset
    else:
        return _load(weight, HEADS, OF_PARTNERS) + HEADS.offset


@triton.jit
def _mean(x: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Over all that one norm spans."""
    if HEADS.weight_pitch == 0:
        return tl.sum(x, 1, keep_dims=True) / HEADS.size
    else:
        return tl.sum(x) / (HEADS.number * HEADS.size)


@triton.jit
def _angles(table: tl.tensor, OTHER: tl.constexpr, HEADS: tl.constexpr, OF_PARTNERS: tl.constexpr) -> tl.tensor:
    """Each column's entry of a token's cosines or sines; OTHER for a column that is not rotated."""
    VECTOR: tl.constexpr = HEADS.vector
    col = _columns(HEADS, OF_PARTNERS)
    if HEADS.angles < HEADS.rotated:
        col = tl.max_contiguous(tl.multiple_of(tl.arange(0, HEADS.width) % HEADS.angles, VECTOR), VECTOR)[None, :]
    is_rotated = tl.arange(0, HEADS.width)[None, :] < HEADS.rotated
    return tl.where(is_rotated, _load_for_every_head(table + col, is_rotated, HEADS.height), OTHER)


@triton.jit
def _signs(HEADS: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, HEADS.width)[None, :] < HEADS.rotated // 2, -1.0, 1.0)


@triton.jit
def _rotated(row: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    x, partner = _load(row, HEADS, False), _load(row, HEADS, True)
    if weight is not None:
        inverse = tl.rsqrt(_mean(x * x, HEADS) + HEADS.eps)
        x *= inverse * _gain(weight, HEADS, False)
        partner *= inverse * _gain(weight, HEADS, True)
    return x * _angles(cos, 1.0, HEADS, False) + partner * (_signs(HEADS) * _angles(sin, 0.0, HEADS, False))


@triton.jit(do_not_specialize=["positions"])
def rotation_kernel(
    joined: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    positions: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """`positions` counts the rows of the tables, which may serve every sequence. Without `v`, it stays in `joined`."""
    OF_Q: tl.constexpr = Q.number * Q.size
    OF_K: tl.constexpr = K.number * K.size
    token = tl.program_id(0).to(tl.int64)
    angles = (tl.program_id(0) % positions).to(tl.int64) * Q.angles
    row = joined + token * (OF_Q + 2 * OF_K)
    _store(q + token * OF_Q, _rotated(row, q_weight, cos + angles, sin + angles, Q), Q, FORMAT)
    _store(k + token * OF_K, _rotated(row + OF_Q, k_weight, cos + angles, sin + angles, K), K, FORMAT)
    if v is not None:
        _store(v + token * OF_K, _load(row + OF_Q + OF_K, K, False), K, FORMAT)


@triton.jit
def _derivative(
    grad: tl.tensor,
    joined: tl.tensor,
    start: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of the heads that lie at `start` in `joined`, and their term of the weight's."""
    y = _load(grad, HEADS, False) * _angles(cos, 1.0, HEADS, False)
    y -= _load(grad, HEADS, True) * (_signs(HEADS) * _angles(sin, 0.0, HEADS, True))
    of_weight = y
    if weight is not None:
        unit = _load(joined + start, HEADS, False)
        inverse = tl.rsqrt(_mean(unit * unit, HEADS) + HEADS.eps)
        unit *= inverse
        of_weight = y * unit
        y *= _gain(weight, HEADS, False)
        y = (y - unit * _mean(y * unit, HEADS)) * inverse
    return y, of_weight


@triton.jit
def _store_joined(
    row: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, Q: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    _store(row, q, Q, FORMAT)
    _store(row + Q.number * Q.size, k, K, FORMAT)
    _store(row + (Q.number + K.number) * Q.size, v, K, FORMAT)


@triton.jit
def _prefetch(row: tl.tensor, count: tl.tensor, is_wanted: tl.tensor, FORMAT: tl.constexpr) -> None:
    """Asks the L2 cache for a row. A loop of several stages would copy each broadcast table whole."""
    if FORMAT.native:
        address = row.to(tl.int64)
        size = count * (row.dtype.element_ty.primitive_bitwidth // 8)
        if is_wanted & ((address | size) % 16 == 0):
            tl.inline_asm_elementwise(_PREFETCH_BY_ONE_THREAD, "=&r,l,r", [address, size], tl.int32, False, pack=1)


@triton.jit
def _zeros(HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Triton 3.6 cannot make a shape of a constant's fields."""
    return tl.zeros((HEIGHT, WIDTH), tl.float32)


@triton.jit
def _store_weight_grad(row: tl.tensor, terms: tl.tensor, HEADS: tl.constexpr, FORMAT: tl.constexpr) -> None:
    if HEADS.weight_pitch == 0:
        col = tl.arange(0, HEADS.width)
        tl.store(row + col, tl.sum(terms, 0), col < HEADS.size)
    else:
        _store(row, terms, HEADS, FORMAT)


@triton.jit(do_not_specialize=["tokens", "positions"])
def rotation_derivative_kernel(
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    joined: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    weight_grads: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """As `norm_derivative_kernel`. A row of `weight_grads` has the entries of q's weight, and then those of k's."""
    OF_Q: tl.constexpr = Q.number * Q.size
    OF_K: tl.constexpr = K.number * K.size
    of_q_weight = _zeros(Q.height, Q.width)
    of_k_weight = _zeros(K.height, K.width)
    index = tl.program_id(0)
    while index < tokens:
        token = index.to(tl.int64)
        angles = (index % positions).to(tl.int64) * Q.angles
        start = token * (OF_Q + 2 * OF_K)
        if weight_grads is not None:
            following = token + tl.num_programs(0)
            _prefetch(q_grad + following * OF_Q, OF_Q, following < tokens, FORMAT)
            _prefetch(k_grad + following * OF_K, OF_K, following < tokens, FORMAT)
            _prefetch(v_grad + following * OF_K, OF_K, following < tokens, FORMAT)
            _prefetch(joined + following * (OF_Q + 2 * OF_K), OF_Q + OF_K, following < tokens, FORMAT)
        v = _load(v_grad + token * OF_K, K, False)
        k, k_term = _derivative(k_grad + token * OF_K, joined, start + OF_Q, k_weight, cos + angles, sin + angles, K)
        q, q_term = _derivative(q_grad + token * OF_Q, joined, start, q_weight, cos + angles, sin + angles, Q)
        of_q_weight += q_term
        of_k_weight += k_term
        if values is not None:
            _store_joined(values + start, q, k, v, Q, K, FORMAT)
        if codes is not None:
            of_k_and_v = tl.max(tl.maximum(formats.magnitude(k), formats.magnitude(v)))
            factor = store_scale(scales + token, tl.maximum(tl.max(formats.magnitude(q)), of_k_and_v), FORMAT)
            _store_joined(codes + start, q * factor, k * factor, v * factor, Q, K, FORMAT)
        index += tl.num_programs(0)
    if weight_grads is not None:
        OF_Q_WEIGHT: tl.constexpr = OF_Q if Q.weight_pitch else Q.size
        own = weight_grads + tl.program_id(0) * (OF_Q_WEIGHT + (OF_K if K.weight_pitch else K.size))
        _store_weight_grad(own, of_q_weight, Q, FORMAT)
        _store_weight_grad(own + OF_Q_WEIGHT, of_k_weight, K, FORMAT)


@functools.cache
def rotation_launch(is_derivative: bool, device: torch.device, heads: Heads, *forms: Any) -> Prepared:
    """`forms` tell apart the calls whose buffers differ."""
    q, k = (
        KernelHeads(
            number=count,
            size=heads.size,
            height=triton.next_power_of_2(count),
            width=triton.next_power_of_2(heads.size),
            rotated=heads.rotated,
            angles=heads.angles,
            vector=math.gcd(heads.rotated // 2, heads.size, 8),
            weight_pitch=heads.size * heads.norms_span_all,
            eps=max(norm.eps if norm else 0, 1e-37),  # the heads that pad a tile are zeros, and must not become NaN
            offset=float(norm.offset if norm else 0),
        )
        for count, norm in ((heads.queries, heads.q_norm), (heads.keys, heads.k_norm))
    )
    kernel = rotation_derivative_kernel if is_derivative else rotation_kernel
    warps = warps_for(max(q.height, 2 * k.height) * q.width)
    grid = (turns.one_wave(device, warps, 16),)
    return Prepared(kernel, grid, device, Q=q, K=k, FORMAT=format_of(SQUARE, device), warps=warps)
