"""Whole parameters that hold their plane and no decoded copy, for FP8 products and frozen weights.

A parameter stays the same Python object throughout, since modules, groups and the caller refer to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.compute.fp8_weight import FP8Weight
from mxshard.core.plan import Plan
from mxshard.formats.recipe import Recipe
from mxshard.tensors.planes import Plane, plane_of, shared_amax
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.loaded import LoadedWeight, is_loaded


def cast_together(values: Mapping[str, Tensor], recipe: Recipe, transposed: Collection[str] = ()) -> dict[str, Plane]:
    """Whole weights that share NVFP4's global scale. Of those that are `transposed`, the transpose is cast."""
    amax = shared_amax(list(values.values()), recipe)
    return {name: plane_of(each, recipe, amax, name in transposed) for name, each in values.items()}


def hold_as_bytes(
    params: Mapping[str, nn.Parameter], names: Collection[str], plan: Plan, dtype: torch.dtype | None = None
) -> None:
    """Casts the named parameters, and frees their own memory. They then stand for values of `dtype`, or their own.

    Those that were loaded as bytes keep them.
    """
    for group in plan.grouped_by_scale(names):
        values = {name: params[name].detach() for name in group if name not in plan.loaded}
        planes = cast_together(values, plan.recipe_of(group[0]), plan.transposed) if values else {}
        for name in group:
            param: Any = params[name]
            param.grad = None
            kind = FP8Weight if name in plan.choice.as_bytes else LoadedWeight if name in plan.loaded else ByteBacked
            if name in plan.loaded:
                become(param, _in_class(kind, param, dtype or param.dtype))
            else:
                options = {"is_frozen": name in plan.frozen, "is_multiplied": name in plan.choice.fp8}
                become(param, kind.of(planes[name], dtype or param.dtype, **options))


def hand_back(params: Iterable[nn.Parameter]) -> None:
    """Decodes those that `hold_as_bytes` cast. Those that were loaded as bytes are as they were before."""
    for param in params:
        if isinstance(param, ByteBacked):
            become(param, _in_class(LoadedWeight, param, param.dtype) if is_loaded(param) else param.decoded())


def _in_class(kind: type[ByteBacked], weight: ByteBacked, dtype: torch.dtype) -> ByteBacked:
    return kind(weight.codes, weight.scales, weight.encoding, dtype, None, weight.largest, weight.global_scale)


def become(param: Tensor, value: Tensor) -> None:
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
