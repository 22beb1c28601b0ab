"""Parameters that hold their plane and no decoded copy, for `compute="fp8"`.

A parameter stays the same Python object throughout, since modules, groups and the caller refer to it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.formats.blocks import scale_shape
from mxshard.formats.recipe import BLOCKS
from mxshard.tensors.planes import Plane
from mxshard.training.plane_weight import PlaneWeight
from mxshard.training.selection import Weight


def back_by_planes(weights: Iterable[Weight]) -> None:
    """The planes are empty until `fill`."""
    for _, param, uses in weights:
        shapes = param.shape, scale_shape(param.shape, BLOCKS["square"])
        codes, scales = (param.new_empty(shape, dtype=torch.uint8) for shape in shapes)
        _become(param, PlaneWeight(codes, scales, param.new_empty((), dtype=torch.int32), param.dtype))
        for use in uses:
            if _decode_entries not in use.module._state_dict_hooks.values():
                use.module.register_state_dict_post_hook(_decode_entries)


def make_plain(params: Iterable[nn.Parameter]) -> None:
    """Decodes those that are backed by planes."""
    for param in params:
        if isinstance(param, PlaneWeight):
            _become(param, param.decoded())


def fill(weight: PlaneWeight, plane: Plane) -> None:
    weight.codes.copy_(plane.data.view(torch.uint8))
    weight.scales.copy_(plane.scales.view(torch.uint8))
    weight.largest.copy_(weight.scales.max())


def _become(param: nn.Parameter, value: Tensor) -> None:
    """`torch.utils.swap_tensors`, but keeping the parameter's hooks and attributes, and allowing weak references."""
    other = nn.Parameter(value, param.requires_grad)
    for name in PlaneWeight.__annotations__:
        vars(param).pop(name, None)
    vars(param).update(vars(other))
    param.__class__, other.__class__ = other.__class__, param.__class__
    torch._C._swap_tensor_impl(param, other)  # type: ignore[attr-defined]
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)  # this attaches them to the new tensor


def _decode_entries(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The model's own state dict holds plain decoded tensors, as it does without `compute="fp8"`."""
    for key in (prefix + leaf for leaf in module._parameters):
        if isinstance(state.get(key), PlaneWeight) and not isinstance(state[key], nn.Parameter):
            state[key] = state[key].decoded()
