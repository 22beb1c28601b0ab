"""Parameters that hold their plane and no decoded copy, for FP8 products and frozen weights.

A parameter stays the same Python object throughout, since modules, groups and the caller refer to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.compute.choice import Plan
from mxshard.compute.fp8_weight import FP8Weight
from mxshard.policy.selection import Weight
from mxshard.tensors.planes import MXTensor, quantize, shared_amax
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.publisher import fill


def back_by_plane(weight: Weight, tensor: MXTensor, plan: Plan, dtype: torch.dtype) -> None:
    """The parameter then shares the memory of `tensor`, its cast, and its own is freed."""
    weight.param.grad = None
    (plane,), is_multiplied = tensor.planes.values(), weight.name in plan.fp8
    kind = FP8Weight if weight.name in plan.as_bytes else ByteBacked
    _become(weight.param, kind.of(plane, dtype, is_frozen=weight.name in plan.frozen, is_multiplied=is_multiplied))
    for use in weight.uses:
        if _decode_entries not in use.module._state_dict_hooks.values():
            use.module.register_state_dict_post_hook(_decode_entries)


class FrozenPlanes:
    """The frozen weights that have no masters. Every rank has them whole, so it casts them itself."""

    def __init__(self, weights: Sequence[Weight], plan: Plan, dtype: torch.dtype | None) -> None:
        self._recipe, self._params = plan.policy.frozen_recipe, {name: param for name, param, _ in weights}
        groups: dict[str, list[Weight]] = {}
        for weight in weights:
            groups.setdefault(plan.scale_groups.get(weight.name, weight.name), []).append(weight)
        # For each weight, those that share its global scale, itself included.
        self.groups = {weight.name: [each.name for each in group] for group in groups.values() for weight in group}
        self.tensors: dict[str, MXTensor] = {}
        for group in groups.values():
            self.tensors |= self._cast({name: param.detach() for name, param, _ in group})
            for weight in group:
                back_by_plane(weight, self.tensors[weight.name], plan, dtype or weight.param.dtype)

    def values(self, name: str) -> Tensor:
        """What a checkpoint holds in place of the master."""
        return self.tensors[name].dequantize(torch.float32)

    def load(self, group: Mapping[str, Tensor]) -> None:
        """One of `groups`. Its own values leave the bytes alone, since casting them again may give other bytes."""
        if not all(torch.equal(values, self.values(name)) for name, values in group.items()):
            for name, tensor in self._cast(group).items():
                (held,), (new,) = self.tensors[name].planes.values(), tensor.planes.values()
                for ours, theirs in zip(held.tensors(), new.tensors(), strict=True):
                    ours.copy_(theirs)
                fill(self._params[name], held)

    def _cast(self, group: Mapping[str, Tensor]) -> dict[str, MXTensor]:
        amax = shared_amax(list(group.values()), self._recipe)
        return {name: quantize(values, self._recipe, amax=amax) for name, values in group.items()}


def make_plain(params: Iterable[nn.Parameter]) -> None:
    """Decodes those that are backed by planes."""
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


def _decode_entries(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The model's own state dict holds plain decoded tensors.

    Those of frozen weights are on the CPU: PEFT takes the whole state dict to save an adapter, and the device may
    have no room for the decoded base.
    """
    for leaf, param in module._parameters.items():
        entry = state.get(prefix + leaf)
        if isinstance(entry, ByteBacked) and not isinstance(entry, nn.Parameter):
            is_trained = param is not None and param.requires_grad
            state[prefix + leaf] = entry.decoded() if is_trained else entry.decoded().cpu()
