"""Whole parameters that hold their plane and no decoded copy, for FP8 products and frozen weights.

A parameter stays the same Python object throughout, since modules, groups and the caller refer to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from mxshard.compute.fp8_weight import FP8Weight
from mxshard.core.plan import Plan
from mxshard.formats.recipe import Recipe
from mxshard.tensors.planes import Plane, quantize, shared_amax
from mxshard.weights.byte_backed import ByteBacked


def cast_together(values: Mapping[str, Tensor], recipe: Recipe) -> dict[str, Plane]:
    """Whole weights that share NVFP4's global scale."""
    amax = shared_amax(list(values.values()), recipe)
    return {name: quantize(each, recipe, amax=amax).planes[recipe.planes[0]] for name, each in values.items()}


def hold_as_bytes(
    params: Mapping[str, nn.Parameter], names: Collection[str], plan: Plan, dtype: torch.dtype | None = None
) -> None:
    """Casts the named parameters, and frees their own memory. They then stand for values of `dtype`, or their own."""
    for group in plan.grouped_by_scale(names):
        recipe = plan.recipe_of(group[0])
        for name, plane in cast_together({name: params[name].detach() for name in group}, recipe).items():
            param, kind = params[name], FP8Weight if name in plan.choice.as_bytes else ByteBacked
            param.grad = None
            options = {"is_frozen": name in plan.frozen, "is_multiplied": name in plan.choice.fp8}
            _become(param, kind.of(plane, dtype or param.dtype, **options))


def make_plain(params: Iterable[nn.Parameter]) -> None:
    """Decodes those that are held as bytes."""
    for param in params:
        if isinstance(param, ByteBacked):
            _become(param, param.decoded())


def _become(param: nn.Parameter, value: Tensor) -> None:
    """`torch.utils.swap_tensors`, but keeping the parameter's hooks and attributes, and allowing weak references."""
    other = nn.Parameter(value, param.requires_grad)
    for name in (*ByteBacked.__annotations__, *FP8Weight.__annotations__):
        vars(param).pop(name, None)
    vars(param).update(vars(other))
    param.__class__, other.__class__ = other.__class__, param.__class__
    torch._C._swap_tensor_impl(param, other)  # type: ignore[attr-defined]
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)  # this attaches them to the new tensor
