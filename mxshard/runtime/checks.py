"""Argument checks. Each error names the argument and the fix."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mxshard.formats.blocks import MAX_SIDE
from mxshard.formats.recipe import INPUTS, Recipe


def check_dtype(name: str, dtype: Any, allowed: Sequence[torch.dtype] = INPUTS) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} has dtype {dtype}; use {' or '.join(map(str, allowed))}")


def check_tensor(
    name: str,
    x: Any,
    dtypes: Sequence[torch.dtype] = INPUTS,
    device: torch.device | None = None,
    *,
    contiguous: bool = True,
    meta: bool = False,
) -> None:
    """`meta` is for inputs of torch operators, which also take meta tensors and tensor subclasses."""
    if type(x) is not torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(x).__name__}")
        if isinstance(x, DTensor):
            raise TypeError(f"{name} is a DTensor; pass its .to_local() or .full_tensor()")
        if not meta and is_traceable_wrapper_subclass(x):
            raise TypeError(
                f"{name} is a {type(x).__name__}, with no memory of its own; pass the tensor inside (.wait())"
            )
    if x.dtype not in dtypes:
        check_dtype(name, x.dtype, dtypes)
    if x.layout is not torch.strided:
        raise TypeError(f"{name} has layout {x.layout}; pass a dense tensor")
    if not (x.is_cuda or x.is_cpu or (meta and x.is_meta)):
        raise ValueError(f"{name} is on device {x.device}; put it on the CPU or a CUDA device")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on device {x.device} and the other tensors are on {device}; use one device")
    if x.is_contiguous():
        reach = x.numel()
    elif contiguous:
        raise ValueError(f"{name} is not contiguous (shape {tuple(x.shape)}, strides {x.stride()}); call .contiguous()")
    else:
        reach = 1 + sum((side - 1) * stride for side, stride in zip(x.shape, x.stride(), strict=True))
    if not is_compiling() and reach and (x.storage_offset() + reach) * x.itemsize > x.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} was freed or shrunk; restore it first")


def check_same_shape(name: str, x: torch.Tensor, like: torch.Tensor) -> None:
    if x.shape != like.shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, not {tuple(like.shape)}")


def check_recipe(recipe: Any) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be an mxshard.Recipe; got {recipe!r}")


def check_fp8_recipe(recipe: Any) -> None:
    check_recipe(recipe)
    if recipe.format.has_four_bits:
        raise ValueError(f"recipe is {recipe.format.name}, and this call is for FP8; use quantize or a ShardCaster")


def check_int(name: str, value: Any, least: int) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return int(value)


def check_sides(name: str, shape: Sequence[int]) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name} needs two or more dimensions; got {tuple(shape)}. View a vector as one row.")
    if math.prod(shape[:-1]) > MAX_SIDE or shape[-1] > MAX_SIDE:
        raise ValueError(
            f"{name} is {tuple(shape)}; the limit is {MAX_SIDE} columns, and as many rows in all. Split it."
        )


def check_shape(name: str, shape: Any) -> tuple[int, ...]:
    """The shape of a whole weight."""
    if not isinstance(shape, (Sequence, np.ndarray)):
        raise TypeError(f"{name} must be a tuple of integers; got {shape!r}")
    sides = tuple(check_int(f"each dimension of {name}", side, 1) for side in shape)
    check_sides(name, sides)
    return sides


def check_offset(name: str, offset: Any, length: int, shape: Sequence[int]) -> int:
    start = check_int(name, offset, 0)
    if start + length > math.prod(shape):
        raise ValueError(
            f"{name} is out of range: elements [{start}, {start + length}) do not fit in a weight of shape "
            f"{tuple(shape)}. Count the offset in elements from the start of that weight."
        )
    return start
