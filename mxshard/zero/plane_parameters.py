"""Parameters that hold their plane and no decoded copy, for `compute="fp8"` and `frozen="mxfp8"`.

A parameter stays the same Python object throughout, since modules, groups and the caller refer to it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.compute.fp8_weight import PlaneWeight
from mxshard.formats.blocks import scale_shape
from mxshard.formats.recipe import BLOCKS
from mxshard.policy.selection import Use, Weight
from mxshard.tensors.operands import largest_scale
from mxshard.tensors.ops import decode_into
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.frozen_weight import Encoding, FrozenWeight


def back_by_planes(weights: Iterable[Weight]) -> None:
    """The planes are empty until `fill`."""
    for _, param, uses in weights:
        shapes = param.shape, scale_shape(param.shape, BLOCKS["square"])
        codes, scales = (param.new_empty(shape, dtype=torch.uint8) for shape in shapes)
        _become(param, PlaneWeight(codes, scales, param.new_empty((), dtype=torch.float32), param.dtype))
        _add_state_dict_hook(uses)


def freeze(weight: Weight, plane: Plane, dtype: torch.dtype, *, multiplies_bytes: bool) -> None:
    """The parameter shares the plane's memory, and its own is freed."""
    codes, scales = plane.data.view(torch.uint8), plane.scales.view(torch.uint8)
    weight.param.grad = None
    if multiplies_bytes:
        _become(weight.param, PlaneWeight(codes, scales, largest_scale(scales), dtype))
    else:
        _become(weight.param, FrozenWeight(codes, scales, Encoding(plane.kind, plane.data.dtype), dtype))
    _add_state_dict_hook(weight.uses)


def make_plain(params: Iterable[nn.Parameter]) -> None:
    """Decodes those that are backed by planes."""
    for param in params:
        if isinstance(param, ByteBacked):
            _become(param, param.decoded())


def fill(param: Tensor, plane: Plane) -> None:
    """Gives any kind of parameter the plane's values."""
    if isinstance(param, ByteBacked):
        copy_plane(param.codes, param.scales, plane)
        if isinstance(param, PlaneWeight):
            param.largest.copy_(largest_scale(param.scales))
    elif param.is_contiguous():
        decode_into(
            plane.data.view(torch.uint8), plane.scales.view(torch.uint8), param.data, plane.kind, plane.data.dtype
        )
    else:  # it was given another layout after construction
        param.data.copy_(plane.dequantize(param.dtype))


def copy_plane(codes: Tensor, scales: Tensor, source: Plane) -> None:
    codes.view(torch.uint8).copy_(source.data.view(torch.uint8))
    scales.view(torch.uint8).copy_(source.scales.view(torch.uint8))


def _become(param: nn.Parameter, value: Tensor) -> None:
    """`torch.utils.swap_tensors`, but keeping the parameter's hooks and attributes, and allowing weak references."""
    other = nn.Parameter(value, param.requires_grad)
    for name in (*ByteBacked.__annotations__, *PlaneWeight.__annotations__, *FrozenWeight.__annotations__):
        vars(param).pop(name, None)
    vars(param).update(vars(other))
    param.__class__, other.__class__ = other.__class__, param.__class__
    torch._C._swap_tensor_impl(param, other)  # type: ignore[attr-defined]
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)  # this attaches them to the new tensor


def _add_state_dict_hook(uses: Iterable[Use]) -> None:
    for use in uses:
        if _decode_entries not in use.module._state_dict_hooks.values():
            use.module.register_state_dict_post_hook(_decode_entries)


def _decode_entries(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The model's own state dict holds plain decoded tensors.

    Those of frozen weights are on the CPU: PEFT takes the whole state dict to save an adapter, and the device may
    have no room for the decoded base.
    """
    for leaf, param in module._parameters.items():
        entry = state.get(prefix + leaf)
        if isinstance(entry, ByteBacked) and not isinstance(entry, nn.Parameter):
            state[prefix + leaf] = (
                entry.decoded() if param is not None and param.requires_grad else entry.decoded().cpu()
            )
