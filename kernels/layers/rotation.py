"""From the joined q, k and v of a token to the heads that attention reads, and back: their norms, and the rotation.

Each of the first `rotated` columns is turned with its partner, half of that count away. The other columns are paired
too, and turned by no angle. A band of heads is two tiles of [heads, pairs], one for each partner. A thread holds the
same pairs in every band of a token, and so loads their angles and gains once.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.layers import Heads, Norm
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import turns
from mxshard.kernels.launcher import KernelConstant, Prepared, format_of
from mxshard.kernels.layers.norms import load_values
from mxshard.kernels.products.tokens import largest_of, store_scale, store_values

# Few warps with long columns spend least on the tables, and on waiting for each other.
_MOST_COLUMNS_OF_A_WARP = 3584
_MOST_WARPS = 16


class KernelHeads(KernelConstant):
    """The queries, or the keys, of `Heads` as kernels see them."""

    number: int
    size: int
    height: int  # of a band, which has all heads if one norm spans them
    width: int  # the pairs of a head, padded to a power of two
    rotated: int
    angles: int  # in a row of the cosines: `rotated`, or half of that
    vector: int  # columns whose partners are neighbours too
    weight_pitch: int  # 0 if every head is normalized alone, under the same weight
    eps: float
    offset: float


@triton.jit
def _locate(
    TOP: tl.constexpr, PITCH: tl.constexpr, HEADS: tl.constexpr, SECOND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of one partner in a band, and which of them exist.

    With a pitch of 0, it is still a whole tile. One row could get a layout of its own, and Triton would then move tiles
    through shared memory.
    """
    HALF: tl.constexpr = HEADS.rotated // 2
    VECTOR: tl.constexpr = HEADS.vector
    pair = tl.arange(0, HEADS.width)
    col = pair + tl.where(pair < HALF, HALF * SECOND, (HEADS.size + 1) // 2 if SECOND else HALF)
    col = tl.max_contiguous(tl.multiple_of(col, VECTOR), VECTOR)[None, :]
    head = TOP + tl.arange(0, HEADS.height)[:, None]
    return head * PITCH + col, (head < HEADS.number) & (pair < (HEADS.size + 1 - SECOND) // 2)[None, :]


@triton.jit
def _load_band(row: tl.tensor, TOP: tl.constexpr, PITCH: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    first, has_first = _locate(TOP, PITCH, HEADS, 0)
    second, has_second = _locate(TOP, PITCH, HEADS, 1)
    return load_values(row + first, has_first), load_values(row + second, has_second)


@triton.jit
def _load(row: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    bands: tl.tuple = ()
    COUNT: tl.constexpr = (HEADS.number + HEADS.height - 1) // HEADS.height
    for band in tl.static_range(COUNT):
        bands += (_load_band(row, band * HEADS.height, HEADS.size, HEADS),)
    return bands


@triton.jit
def _store(row: tl.tensor, bands: tl.tuple, factor: tl.tensor, HEADS: tl.constexpr, FORMAT: tl.constexpr) -> None:
    for band in tl.static_range(len(bands)):
        for second in tl.static_range(2):
            place, is_inside = _locate(band * HEADS.height, HEADS.size, HEADS, second)
            store_values(row + place, bands[band][second] * factor, is_inside, FORMAT)


@triton.jit
def _gains(weight: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    first, second = _load_band(weight, 0, HEADS.weight_pitch, HEADS)
    return first + HEADS.offset, second + HEADS.offset


@triton.jit
def _angles(table: tl.tensor, OTHER: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """A band of a token's cosines or sines; OTHER for a pair that is not rotated."""
    is_rotated = tl.arange(0, HEADS.width)[None, :] < HEADS.rotated // 2
    place, _ = _locate(0, 0, HEADS, 0)
    first = tl.where(is_rotated, load_values(table + place, is_rotated), OTHER)
    if HEADS.angles < HEADS.rotated:
        return first, first
    else:
        return first, tl.where(is_rotated, load_values(table + HEADS.rotated // 2 + place, is_rotated), OTHER)


@triton.jit
def _mean_product(a: tl.tuple, b: tl.tuple, HEADS: tl.constexpr) -> tl.tensor:
    """Over all that one norm spans."""
    products = a[0] * b[0] + a[1] * b[1]
    if HEADS.weight_pitch == 0:
        return tl.sum(products, 1, keep_dims=True) * (1 / HEADS.size)
    else:
        return tl.sum(products) * (1 / (HEADS.number * HEADS.size))


@triton.jit
def _rotated(
    bands: tl.tuple, weight: tl.tensor, cos_row: tl.tensor, sin_row: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    cos = _angles(cos_row, 1.0, HEADS)
    sin = _angles(sin_row, 0.0, HEADS)
    if weight is not None:
        gain = _gains(weight, HEADS)
        cos = cos[0] * gain[0], cos[1] * gain[1]
        sin = sin[0] * gain[1], sin[1] * gain[0]
    results: tl.tuple = ()
    for band in tl.static_range(len(bands)):
        x = bands[band]
        inverse = 1.0 if weight is None else tl.rsqrt(_mean_product(x, x, HEADS) + HEADS.eps)
        results += (((x[0] * cos[0] - x[1] * sin[0]) * inverse, (x[1] * cos[1] + x[0] * sin[1]) * inverse),)
    return results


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
    queries = _rotated(_load(row, Q), q_weight, cos + angles, sin + angles, Q)
    keys = _rotated(_load(row + OF_Q, K), k_weight, cos + angles, sin + angles, K)
    if v is not None:
        _store(v + token * OF_K, _load(row + OF_Q + OF_K, K), 1.0, K, FORMAT)
    _store(q + token * OF_Q, queries, 1.0, Q, FORMAT)
    _store(k + token * OF_K, keys, 1.0, K, FORMAT)


@triton.jit
def _derivative(
    grad_row: tl.tensor,
    joined: tl.tensor,
    start: tl.tensor,
    weight: tl.tensor,
    of_weight: tl.tuple,
    cos_row: tl.tensor,
    sin_row: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """The gradient of the heads that lie at `start` in `joined`; and `of_weight`, with their terms added."""
    grads = _load(grad_row, HEADS)
    cos = _angles(cos_row, 1.0, HEADS)
    sin = _angles(sin_row, 0.0, HEADS)
    if weight is not None:
        inputs = _load(joined + start, HEADS)
        gain = _gains(weight, HEADS)
    results: tl.tuple = ()
    for band in tl.static_range(len(grads)):
        grad = grads[band]
        y = grad[0] * cos[0] + grad[1] * sin[1], grad[1] * cos[1] - grad[0] * sin[0]
        if weight is not None:
            x = inputs[band]
            inverse = tl.rsqrt(_mean_product(x, x, HEADS) + HEADS.eps)
            y = y[0] * inverse, y[1] * inverse
            of_weight = of_weight[0] + y[0] * x[0], of_weight[1] + y[1] * x[1]
            y = y[0] * gain[0], y[1] * gain[1]
            along = _mean_product(y, x, HEADS) * inverse * inverse
            y = y[0] - x[0] * along, y[1] - x[1] * along
        results += (y,)
    return results, of_weight


@triton.jit
def _largest(bands: tl.tuple) -> tl.tensor:
    """As bits."""
    most = largest_of(bands[0][0], bands[0][1])
    for band in tl.static_range(1, len(bands)):
        most = tl.maximum(most, largest_of(bands[band][0], bands[band][1]))
    return tl.max(most)


@triton.jit
def _store_joined(
    row: tl.tensor, heads: tl.tuple, factor: tl.tensor, Q: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    _store(row, heads[0], factor, Q, FORMAT)
    _store(row + Q.number * Q.size, heads[1], factor, K, FORMAT)
    _store(row + (Q.number + K.number) * Q.size, heads[2], factor, K, FORMAT)


@triton.jit
def _no_terms(HEADS: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros(_locate(0, 0, HEADS, 0)[0].shape, tl.float32)
    return zeros, zeros


@triton.jit
def _store_weight_grad(row: tl.tensor, terms: tl.tuple, HEADS: tl.constexpr, FORMAT: tl.constexpr) -> None:
    if HEADS.weight_pitch == 0:
        for second in tl.static_range(2):
            place, is_inside = _locate(0, 0, HEADS, second)
            is_first_head = tl.arange(0, HEADS.height)[:, None] == 0
            tl.store(row + place, tl.sum(terms[second], 0, keep_dims=True), is_inside & is_first_head)
    else:
        _store(row, (terms,), 1.0, HEADS, FORMAT)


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
    of_q_weight = _no_terms(Q)
    of_k_weight = _no_terms(K)
    index = tl.program_id(0)
    while index < tokens:
        token = index.to(tl.int64)
        angles = (index % positions).to(tl.int64) * Q.angles
        start = token * (OF_Q + 2 * OF_K)
        if weight_grads is not None:  # a loop of several stages would copy each band of the tables whole
            following = token + tl.num_programs(0)
            turns.prefetch(q_grad + following * OF_Q, OF_Q, following < tokens, FORMAT)
            turns.prefetch(k_grad + following * OF_K, OF_K, following < tokens, FORMAT)
            turns.prefetch(v_grad + following * OF_K, OF_K, following < tokens, FORMAT)
            turns.prefetch(joined + following * (OF_Q + 2 * OF_K), OF_Q + OF_K, following < tokens, FORMAT)
        v = _load(v_grad + token * OF_K, K)
        k, of_k_weight = _derivative(
            k_grad + token * OF_K, joined, start + OF_Q, k_weight, of_k_weight, cos + angles, sin + angles, K
        )
        q, of_q_weight = _derivative(
            q_grad + token * OF_Q, joined, start, q_weight, of_q_weight, cos + angles, sin + angles, Q
        )
        if values is not None:
            _store_joined(values + start, (q, k, v), 1.0, Q, K, FORMAT)
        if codes is not None:
            factor = store_scale(scales + token, tl.maximum(_largest(q), _largest(k + v)), FORMAT)
            _store_joined(codes + start, (q, k, v), factor, Q, K, FORMAT)
        index += tl.num_programs(0)
    if weight_grads is not None:
        OF_Q_WEIGHT: tl.constexpr = OF_Q if Q.weight_pitch else Q.size
        own = weight_grads + tl.program_id(0) * (OF_Q_WEIGHT + (OF_K if K.weight_pitch else K.size))
        _store_weight_grad(own, of_q_weight, Q, FORMAT)
        _store_weight_grad(own + OF_Q_WEIGHT, of_k_weight, K, FORMAT)


@functools.cache
def rotation_launch(is_derivative: bool, device: torch.device, heads: Heads, *forms: Any) -> Prepared:
    """`forms` tell apart the calls whose buffers differ."""
    pairs = (heads.size + 1) // 2
    width = triton.next_power_of_2(pairs)
    vector = math.gcd(heads.rotated // 2, pairs, heads.size, 4 if torch.float32 in forms else 8)
    counts = heads.queries, heads.keys, heads.keys
    columns = 2 * width * sum(map(triton.next_power_of_2, counts) if heads.norms_span_all else counts)
    warps = min(triton.next_power_of_2(triton.cdiv(columns, _MOST_COLUMNS_OF_A_WARP)), _MOST_WARPS)

    def tiled(count: int, norm: Norm | None) -> KernelHeads:
        height = triton.next_power_of_2(count)
        if not heads.norms_span_all:
            height = min(max(32 * warps * vector // width, 1), height)  # a thread has one vector of each tile
        return KernelHeads(
            number=count,
            size=heads.size,
            height=height,
            width=width,
            rotated=heads.rotated,
            angles=heads.angles,
            vector=vector,
            weight_pitch=heads.size * heads.norms_span_all,
            eps=max(norm.eps if norm else 0, 1e-37),  # the heads that pad a tile are zeros, and must not become NaN
            offset=float(norm.offset if norm else 0),
        )

    constants: dict[str, Any] = {"Q": tiled(heads.queries, heads.q_norm), "K": tiled(heads.keys, heads.k_norm)}
    constants["FORMAT"] = format_of(SQUARE, device)
    kernel = rotation_derivative_kernel if is_derivative else rotation_kernel
    grid = (turns.one_wave(device, warps, 8 if vector == 8 else 16),)  # shorter vectors take fewer registers
    return Prepared(kernel, grid, device, **constants, warps=warps)
