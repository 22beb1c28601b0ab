"""A sharded cast of one matrix, step by step, in Transformer Engine's argument order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.formats.blocks import GRID_PADDING, Stack, padded_shape
from mxshard.formats.format import FORMATS, Format, PlanePart
from mxshard.formats.recipe import DEFAULT, Recipe
from mxshard.kernels import amax as amax_kernel
from mxshard.runtime.agreement import agree_through_store
from mxshard.runtime.checks import check_dtype, check_fp8_recipe, check_int, check_offset, check_sides, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import never_traced, uses_triton
from mxshard.tensors import ops, reference

_E5M2 = Recipe(element=torch.float8_e5m2)


def _matrix(rows: Any, cols: Any) -> Stack:
    shape = check_int("rows", rows, 1), check_int("cols", cols, 1)
    check_sides("(rows, cols)", shape)
    return Stack(1, *shape)


@functools.lru_cache(maxsize=4096)
def _grid_shape(stack: Stack, plane: str) -> tuple[int, int]:
    return padded_shape(*stack.grid(Format(plane).block), plane)


def _check_shard(shard: Any, stack: Stack, start_offset: Any) -> int:
    check_tensor("shard", shard)
    if shard.dim() != 1:
        raise ValueError(f"shard has shape {tuple(shard.shape)}; flatten it with .view(-1)")
    return check_offset("start_offset", start_offset, shard.numel(), stack[1:])


def _check_grid(name: str, grid: Any, dtypes: Sequence[torch.dtype], shard: Tensor, stack: Stack, plane: str) -> None:
    check_tensor(name, grid, dtypes, shard.device)
    least, shape = _grid_shape(stack, plane), grid.shape
    if shape != least and (
        len(shape) != 2
        or shape[0] < least[0]
        or shape[1] < least[1]
        or shape != padded_shape(shape[0], shape[1], plane)
    ):
        raise ValueError(
            f"{name} has shape {tuple(grid.shape)}; a {stack.rows}×{stack.cols} weight needs at least {least}, "
            f"padded to multiples of {GRID_PADDING[plane]}. mxshard.amax_grids makes one."
        )


def amax_grids(
    rows: int, cols: int, dtype: torch.dtype = torch.float32, device: torch.device | str | int | None = None
) -> tuple[Tensor, Tensor]:
    """Zeroed, padded rowwise and colwise grids for a rows × cols weight whose shards have `dtype`."""
    check_dtype("the grid", dtype)
    stack = _matrix(rows, cols)
    rowwise, colwise = (
        torch.zeros(_grid_shape(stack, plane), dtype=dtype, device=device) for plane in ("rowwise", "colwise")
    )
    return rowwise, colwise


@never_traced
def partial_amax(
    shard: Tensor, amax_rowwise: Tensor | None, amax_colwise: Tensor | None, rows: int, cols: int, start_offset: int
) -> None:
    """Overwrites each grid with the largest magnitude that `shard` holds in each block: zero where it holds none."""
    stack = _matrix(rows, cols)
    start = _check_shard(shard, stack, start_offset)
    grids = {plane: g for plane, g in (("rowwise", amax_rowwise), ("colwise", amax_colwise)) if g is not None}
    if not grids:
        raise ValueError("amax_rowwise and amax_colwise are both None; pass at least one grid")
    for plane, grid in grids.items():
        _check_grid(f"amax_{plane}", grid, (shard.dtype,), shard, stack, plane)
    for plane, grid in grids.items():
        if shard.numel() < stack.numel or grid.shape != stack.grid(FORMATS[plane, DEFAULT.element, False].block):
            grid.zero_()
    (amax_kernel if uses_triton(shard.device) else reference).partial_amax(shard.detach(), stack, start, grids)


@never_traced
def all_reduce_amax(
    grids: Sequence[Tensor | None], group: dist.ProcessGroup | None = None, *, check: bool = True
) -> None:
    """Replaces each entry of each grid by its maximum over the group, in one collective. NaN survives.

    With `check`, ranks first compare their arguments through the group's key-value store, so that a mistake on one
    raises on all. That takes three round trips on the host; a loop may turn it off after its first step.
    """
    comm = Comm(group)

    def describe() -> str:
        if not isinstance(grids, Sequence):
            raise TypeError(f"grids must be a list of tensors; got {type(grids).__name__}")
        device = None
        for index, grid in enumerate(grids):
            if grid is not None:
                check_tensor(f"grids[{index}]", grid, device=device)
                comm.check_device(f"grids[{index}]", device := grid.device)
        return f"grids {[None if g is None else (tuple(g.shape), g.dtype, g.device.type) for g in grids]}"

    agree_through_store(comm, describe, check)
    flat = [grid.detach().view(-1) for grid in grids if grid is not None]
    if comm.size == 1 or not flat:
        return
    packed = flat[0].new_empty(sum(map(len, flat)), dtype=torch.float32)
    parts = packed.split([len(grid) for grid in flat])
    torch._foreach_copy_(parts, flat)
    comm.max(packed.view(torch.int32).bitwise_and_(0x7FFFFFFF))
    torch._foreach_copy_(flat, parts)


@never_traced
def compute_scales(amax: Tensor, recipe: Recipe = DEFAULT) -> Tensor:
    """The E8M0 scale of each amax, as uint8 in the same shape."""
    check_tensor("amax", amax)
    check_fp8_recipe(recipe)
    return (amax_kernel if uses_triton(amax.device) else reference).scale_bytes(amax.detach(), recipe)


@never_traced
def partial_cast(
    shard: Tensor,
    out_rowwise: Tensor | None,
    out_colwise: Tensor | None,
    scale_rowwise: Tensor | None,
    scale_colwise: Tensor | None,
    rows: int,
    cols: int,
    start_offset: int,
    recipe: Recipe | None = None,
) -> None:
    """Encodes `shard` under the given scales. Each output has one uint8 or FP8 element for each of the shard's.

    `recipe` gives `element` and `round_through`; pass the one that `compute_scales` had. Without it, FP8 outputs
    choose the element by their dtype, and uint8 outputs get E4M3.
    """
    stack = _matrix(rows, cols)
    start = _check_shard(shard, stack, start_offset)
    given = [("rowwise", out_rowwise, scale_rowwise), ("colwise", out_colwise, scale_colwise)]
    if recipe is None:
        e5m2 = any(getattr(out, "dtype", None) == _E5M2.element for _, out, _ in given)
        recipe = _E5M2 if e5m2 else DEFAULT
    check_fp8_recipe(recipe)
    targets = []
    for plane, out, scale in given:
        if out is None:
            continue
        check_tensor(f"out_{plane}", out, (torch.uint8, recipe.element), shard.device)
        if out.shape != shard.shape:
            raise ValueError(f"out_{plane} has shape {tuple(out.shape)}; give it the shard's, {tuple(shard.shape)}")
        format = FORMATS[plane, recipe.element, False]
        _check_grid(f"scale_{plane}", scale, (torch.uint8, format.scale), shard, stack, plane)
        assert scale is not None
        targets.append(PlanePart(format, out.view(torch.uint8), scale.view(torch.uint8)))
    if not targets:
        raise ValueError("out_rowwise and out_colwise are both None; pass at least one output")
    planes = tuple(target.format.kind for target in targets)
    recipe = ops.recipe_of(planes, recipe.element, recipe.rounding, recipe.round_through)
    ops.cast_shard(shard.detach(), stack, start, targets, recipe, measure=False)
