"""From tokens to the rows of their experts, and back. Counts stay on the device, so the host never waits for one.

A pair is a token with one of its router's choices, numbered as in the flattened index. A row is a pair's place once
they are sorted by expert. Skipped pairs come last: their rows are never written or read, and both tables give them -1.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mxshard.formats.gates import Gate, gate_named
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import SQUARE
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.products import few_tokens
from mxshard.kernels.products import routing as kernels
from mxshard.kernels.products.tokens import aligned, cast_launch, gate_of
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import ops
from mxshard.tensors.operands import E4M3, FP32, Operand, cast_tokens, check_not_freed, empty_cast, gated

INT32 = torch.int32
_COPIED_AT_ONCE, _SUMMED_AT_ONCE = 4096, 1024


def _empty_routes(index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    new = index.new_empty
    return new(experts, dtype=INT32), new(index.numel(), dtype=INT32), new(index.shape, dtype=INT32)


@operator(_empty_routes)
def route(index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each expert's rows end, each row's pair, and each pair's row. An index outside the experts is skipped."""
    ends, pair_of_row, row_of_pair = tables = _empty_routes(index, experts)
    if uses_triton(index.device):
        programs = (experts + 1) * kernels.PARTS.value
        arguments = index.contiguous(), ends.new_empty(programs), *tables, index.numel()
        constants: dict[str, Any] = {"COUNTS": 1 << (programs - 1).bit_length(), "CHUNK": 2048}
        for places in (0, 1):
            launch(kernels.route_kernel, (programs,), index.device, *arguments, places, **constants)
        return tables
    is_skipped = (index < 0) | (index >= experts)
    chosen, order = index.masked_fill(is_skipped, experts).flatten().sort(stable=True)
    ends.copy_(chosen.bincount(minlength=experts)[:experts].cumsum(0))
    pair_of_row.copy_(order.masked_fill(chosen == experts, -1))
    row_of_pair.copy_(order.argsort().view(index.shape).masked_fill(is_skipped, -1))
    return tables


def _empty_rows(x: Tensor, row_of_pair: Tensor) -> tuple[Tensor, Tensor]:
    rows = row_of_pair.numel()
    return x.new_empty((rows, x.shape[1]), dtype=E4M3), x.new_empty((rows, 1), dtype=FP32)


@operator(lambda x, row_of_pair: (x.new_empty(x.shape, dtype=E4M3), *_empty_rows(x, row_of_pair)))
def cast_to_rows(x: Tensor, row_of_pair: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of the tokens, which are the smaller to keep; and the codes and scales of the rows."""
    codes, scales = cast_tokens(x)
    out, out_scales = _empty_rows(x, row_of_pair)
    given, rows = codes.view(torch.uint8), out.view(torch.uint8)
    if uses_triton(x.device):
        tokens, cols = x.shape
        arguments = given, scales, row_of_pair, rows, out_scales, cols
        grid = (tokens * ceil_div(cols, _COPIED_AT_ONCE),)
        launch(kernels.copy_to_rows_kernel, grid, x.device, *arguments, TOP=row_of_pair.shape[1], WIDTH=_COPIED_AT_ONCE)
    else:
        token, places = (row_of_pair >= 0).nonzero()[:, 0], row_of_pair[row_of_pair >= 0]
        rows.zero_()[places], out_scales.zero_()[places] = given[token], scales[token]
    return codes, out, out_scales


def cast_weighted(
    hidden: Tensor, gate: Gate, pair_of_row: Tensor, weights: Tensor, casts_hidden: bool
) -> tuple[Operand, Operand]:
    """`cast_tokens` of the rows' gated product, with each scale times its pair's weight; and that of `hidden`."""
    results = _cast_weighted(hidden, None, None, gate.name, pair_of_row, weights, casts_hidden)
    return Operand(*results[:2]), Operand(*results[2:4])


def cast_weighted_derivative(
    hidden: Operand, grad: Tensor, gate: Gate, pair_of_row: Tensor, weights: Tensor, casts_product: bool
) -> tuple[Operand, Operand, Tensor]:
    """The weighted casts of the gradient of `hidden` and of its gated product; and the weights' gradient."""
    results = _cast_weighted(*hidden, grad, gate.name, pair_of_row, weights, casts_product)
    return Operand(*results[:2]), Operand(*results[2:4]), results[4]


def _empty_weighted(
    hidden: Tensor, scales: Any, grad: Tensor | None, gate_name: str, pairs: Tensor, weights: Tensor, has_side: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    side = empty_cast(hidden if has_side else hidden[:0], None, "" if grad is None else gate_name)
    of_weights = weights.new_empty(0) if grad is None else weights.new_zeros(weights.shape)
    return *empty_cast(hidden, grad, gate_name), *side, of_weights


@operator(_empty_weighted)
def _cast_weighted(
    hidden: Tensor,
    hidden_scales: Tensor | None,
    grad: Tensor | None,
    gate_name: str,
    pair_of_row: Tensor,
    weights: Tensor,
    has_side: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    gate: Any = gate_named(gate_name)
    results = _empty_weighted(hidden, hidden_scales, grad, gate_name, pair_of_row, weights, has_side)
    codes, scales, side, side_scales, of_weights = results
    if uses_triton(hidden.device):
        forms = hidden.dtype, None if grad is None else grad.dtype, weights.dtype, has_side, "rows"
        cast = cast_launch(hidden.device, hidden.shape[1] // 2, gate, has_side or grad is not None, *forms)
        inputs = aligned(hidden), grad if grad is None else aligned(grad)
        routed = pair_of_row, weights.contiguous(), None if grad is None else of_weights
        sides = (side, side_scales) if has_side else (None, None)
        buffers = *inputs, codes, scales, *routed, hidden_scales, None, *sides, None
        cast.over(cast.programs_for(len(hidden)), *buffers, tokens=len(hidden))
        return results
    rows = hidden.float() if hidden_scales is None else hidden.float() * hidden_scales
    of_rows = weights.reshape(-1, 1)[pair_of_row].float()
    codes, scales = cast_tokens(rows, grad, gate)
    if has_side:
        side, side_scales = cast_tokens(rows, None, None if grad is None else gate)
    if grad is not None:
        sums = (gated(rows, None, gate) * grad).sum(1)
        of_weights.view(-1)[pair_of_row[pair_of_row >= 0]] = sums[pair_of_row >= 0].to(weights.dtype)
        side_scales = side_scales * of_rows if has_side else side_scales
    return codes, scales * of_rows, side, side_scales, of_weights


def _empty_sums(rows: Tensor, row_of_pair: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((row_of_pair.shape[0], rows.shape[1]), dtype=dtype)


@operator(_empty_sums)
def sum_rows(rows: Tensor, row_of_pair: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's rows, added in FP32 in the order of its choices."""
    out, device = _empty_sums(rows, row_of_pair, dtype), rows.device
    if uses_triton(device):
        tokens, cols = out.shape
        grid = (tokens * ceil_div(cols, _SUMMED_AT_ONCE),)
        native = format_of(SQUARE, device).native
        constants: dict[str, Any] = {"TOP": row_of_pair.shape[1], "NATIVE": native, "WIDTH": _SUMMED_AT_ONCE}
        launch(kernels.sum_rows_kernel, grid, device, rows, row_of_pair, out, cols, **constants)
        return out
    total = torch.zeros_like(out, dtype=FP32)
    for choice in row_of_pair.T:
        total += rows[choice].masked_fill(choice[:, None] < 0, 0)
    return total.to(dtype)


def multiply_pairs(
    x: Tensor,
    plane: tuple[Tensor, Tensor],
    summed_dim: int,
    bias: Tensor | None,
    index: Tensor,
    dtype: torch.dtype,
    gate: Gate | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Each pair's token times its expert's decoded matrix, in FP32. A skipped pair gives zeros.

    With a gate, `x` holds such results, and their gated products are multiplied, weighted, and summed by token.
    """
    codes, grid = plane
    tokens, top = index.shape
    device = x.device
    experts, *sides = codes.shape
    count = tokens if gate else tokens * top
    check_not_freed(codes)
    if uses_triton(device):
        out = x.new_empty((count, sides[1 - summed_dim]), dtype=dtype)
        tile = few_tokens.TILES[summed_dim]
        tensors = [each if each is None else each.contiguous() for each in (x, codes, grid, bias, index, weights)]
        constants: dict[str, Any] = {"TOP": top, "GATE": gate_of(gate), "SUMMED_DIM": summed_dim}
        constants.update(FORMAT=format_of(SQUARE, device), HEIGHT=tile[0], WIDTH=tile[1])
        programs = ceil_div(sides[1 - summed_dim], tile[1 - summed_dim]), count
        launch(few_tokens.multiply_pairs_kernel, programs, device, *tensors, out, experts, *sides, warps=8, **constants)
        return out
    chosen = index.flatten().clamp(0, experts - 1)
    is_skipped = ((index < 0) | (index >= experts)).view(-1, 1)
    matrices = ops.dequantize(codes[chosen], grid[chosen], "square", E4M3, FP32)
    rows = gated(x.float(), None, gate) if gate else x.float().repeat_interleave(top, 0)
    results = (rows[:, None] @ (matrices.mT if summed_dim else matrices))[:, 0] + (0 if bias is None else bias[chosen])
    results = (results if weights is None else results * weights.reshape(-1, 1)).masked_fill(is_skipped, 0)
    return results.view(count, -1, results.shape[1]).sum(1).to(dtype)
