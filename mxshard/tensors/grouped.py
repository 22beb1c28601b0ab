"""FP8 GEMMs over groups of rows, each with its own matrix of a stack, as in `torch._grouped_mm`.

The groups lie end to end. Rows past the last are neither read nor written. Every side is a multiple of 16.

groups   int32 [groups, 4]: the first row and the end of each, and its first tile and their end
tiles    int32 [room, 4]: for each tile of up to 128 rows, its group, its first row, and its group's end
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import SQUARE
from mxshard.kernels.launcher import format_of, launch
from mxshard.kernels.products import grouped as kernels
from mxshard.kernels.products import routing, transposes
from mxshard.kernels.products.tiles import SHAPES
from mxshard.kernels.products.tokens import aligned
from mxshard.kernels.products.weights import weight_shifter
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import reference
from mxshard.tensors.operands import E4M3, FP32, check_not_freed, under_scale

TILE = routing.TILE.value


def _empty_tables(ends: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    count = ends.shape[0]
    return ends.new_empty((count, 4)), ends.new_empty((rows // TILE + count, 4))


@operator(_empty_tables)
def tile_groups(ends: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    groups, tiles = tables = _empty_tables(ends, rows)
    if uses_triton(ends.device):
        count = len(ends)
        arguments = ends.contiguous(), *tables, rows
        launch(routing.tile_groups_kernel, (count,), ends.device, *arguments, GROUPS=1 << (count - 1).bit_length())
        return tables
    start = used = 0
    for group, stop in enumerate(ends.clamp(0, rows).tolist()):
        own = [(group, top, stop, stop) for top in range(start, stop, TILE)]
        groups[group] = ends.new_tensor([start, stop, used, used + len(own)])
        tiles[used : used + len(own)] = ends.new_tensor(own).view(-1, 4)
        start, used = stop, used + len(own)
    return tables


def shift_stack(codes: Tensor, grid: Tensor, groups: Tensor, summed_dim: int) -> tuple[Tensor, Tensor]:
    """Each matrix of a square plane under its largest scale, with the summed dimension last; and those scales' bytes.

    The matrix of an empty group is not written. A stack of four dimensions is one of joined matrices.
    """
    check_not_freed(codes)
    if codes.dim() > 3:
        codes, grid = codes.flatten(1, -2), grid.flatten(1, -2)
    count, *sides = codes.shape
    largest = grid.amax((1, 2))
    out = codes.new_empty((count, sides[1 - summed_dim], sides[summed_dim]), dtype=E4M3)
    if uses_triton(codes.device):
        shift = weight_shifter(
            codes.device, codes.dtype, codes.shape, 1, summed_dim == 0, 0, (sides[0] + 15) // 16 * 16
        )
        shift(*(aligned(codes), grid, largest) * 2, out, None, groups)
        return out, largest
    for matrix in (groups[:, 0] < groups[:, 1]).nonzero().flatten().tolist():
        shifted = under_scale(codes[matrix], grid[matrix], largest[matrix])
        out[matrix].view(torch.uint8).copy_(reference.encode(shifted if summed_dim else shifted.T, E4M3))
    return out, largest


def _empty_product(a: Tensor, a_scales: Any, codes: Tensor, grid: Any, summed_dim: int, *others: Any) -> Tensor:
    cols = codes.shape[1:-1].numel() if summed_dim else codes.shape[-1]
    return a.new_empty((a.shape[0], cols), dtype=others[-1])


@operator(_empty_product)
def multiply_groups(
    a: Tensor,
    a_scales: Tensor,
    codes: Tensor,
    grid: Tensor,
    summed_dim: int,
    bias: Tensor | None,
    groups: Tensor,
    tiles: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Each group of cast rows times its matrix of a square plane, plus its row of `bias`."""
    out = _empty_product(a, a_scales, codes, grid, summed_dim, dtype)
    if not len(a):
        return out
    stack, largest = shift_stack(codes, grid, groups, summed_dim)
    if uses_triton(a.device):
        bias = None if bias is None else bias.contiguous()
        kernels.multiply_groups(a, stack, a_scales, largest, bias, groups, tiles, out=out)
        return out
    out.zero_()
    for group, (start, stop, _, _) in enumerate(groups.tolist()):
        product = torch.mm(a[start:stop].double(), stack[group].double().T).float()  # in FP64 the sums are exact
        product *= a_scales[start:stop] * reference.powers_of_two(largest[group])
        out[start:stop] = product if bias is None else product + bias[group]
    return out


def scale_groups(a_scales: Tensor, b_scales: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The largest magnitude of the product of a row's two scales in each group, and each row's product over that."""
    largest, factors = a_scales.new_empty(len(groups)), torch.empty_like(a_scales)
    if uses_triton(groups.device):
        arguments = a_scales, b_scales, groups, largest, factors
        launch(transposes.scale_groups_kernel, (len(groups),), groups.device, *arguments, warps=16, CHUNK=4096)
        return largest, factors
    for group, (start, stop, _, _) in enumerate(groups.tolist()):
        products = a_scales[start:stop] * b_scales[start:stop]
        largest[group] = products.abs().max() if start < stop else 0
        factors[start:stop] = products / (largest[group] or 1)
    return largest, factors


def transpose_groups(
    codes: Tensor, pair_of_row: Tensor | None, factors: Tensor | None, groups: Tensor, tiles: Tensor
) -> Tensor:
    """[tiles, cols, 128]: each tile of rows, times any factors, transposed and padded with zeros.

    With `pair_of_row`, `codes` are those of the tokens.
    """
    cols = codes.shape[1]
    device = codes.device
    top = 1 if pair_of_row is None else len(pair_of_row) // len(codes)
    out = codes.new_empty((len(tiles), cols, TILE), dtype=torch.uint8)
    if uses_triton(device):
        _, width, warps, vector = SHAPES["transpose"]
        tensors = codes.view(torch.uint8), pair_of_row, factors, groups, tiles, out
        constants = {"FORMAT": format_of(SQUARE, device), "HEIGHT": TILE, "WIDTH": width, "VECTOR": vector}
        grid = (len(tiles) * ceil_div(cols, width),)
        sizes = len(groups), top, cols
        launch(transposes.transpose_groups_kernel, grid, device, *tensors, *sizes, warps=warps, **constants)
        return out.view(E4M3)
    out.zero_()
    for tile, (_, start, stop, _) in enumerate(tiles[: int(groups[-1, 3])].tolist()):
        rows = slice(start, min(start + TILE, stop))
        own = codes.view(torch.uint8)[rows if pair_of_row is None else pair_of_row[rows] // top]
        if factors is not None:
            own = reference.encode(own.view(E4M3).float() * factors[rows], E4M3)
        out[tile, :, : len(own)] = own.T
    return out.view(E4M3)


def _empty_gradient(grad: Tensor, _: Any, __: Any, x: Tensor, *others: Any) -> Tensor:
    *_, groups, _, summed_dim, dtype = others
    sides = (grad.shape[1], x.shape[1]) if summed_dim else (x.shape[1], grad.shape[1])
    return grad.new_empty((groups.shape[0], *sides), dtype=dtype)


@operator(_empty_gradient)
def stack_gradient(
    grad: Tensor,
    grad_scales: Tensor,
    grad_pairs: Tensor | None,
    x: Tensor,
    x_scales: Tensor,
    x_pairs: Tensor | None,
    groups: Tensor,
    tiles: Tensor,
    summed_dim: int,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of a stack whose forward product summed over `summed_dim`. An empty group's is zero.

    A sum over rows needs one scale, so both of a row's scales go into `grad`, and the codes of `x` stay as they are.
    """
    out = _empty_gradient(grad, None, None, x, groups, tiles, summed_dim, dtype)
    if not len(grad):
        return out.zero_()
    largest, factors = scale_groups(grad_scales, x_scales, groups)
    of_grad = transpose_groups(grad, grad_pairs, factors, groups, tiles)
    of_x = transpose_groups(x, x_pairs, None, groups, tiles)
    left, right = (of_grad, of_x) if summed_dim else (of_x, of_grad)
    if uses_triton(grad.device):
        kernels.sum_over_groups(left, right, largest, groups, out)
        return out
    for group, (_, _, first, last) in enumerate(groups.tolist()):
        sums = torch.einsum("tar,tbr->ab", left[first:last].double(), right[first:last].double())
        out[group] = sums.to(FP32) * largest[group]
    return out
