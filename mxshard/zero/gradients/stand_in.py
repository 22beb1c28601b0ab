"""What `param.grad` holds while the gradient itself is spread over the ranks.

A stand-in has no memory. It passes on to its owner what torch's clipping and clearing do to a gradient, and refuses
the operations that need the elements.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

NO_GRAD_SCALER = "GradScaler cannot reach ZeroOptimizer's gradients; train in BF16, which needs no scaler"
_NO_WRAPPER = (
    "ZeroOptimizer averages the gradients itself, so use the plain model, without DistributedDataParallel (which "
    "Trainer, Accelerate and Lightning add) and without deepspeed.initialize."
)
_EDITS = {"mul_", "div_", "clamp_min_", "clamp_max_"}


class GradientStandIn(Tensor):
    """Has the shape, dtype and device of `like`. `owner` is the `Gradients` in which it has this `number`."""

    owner: weakref.ref[Any]
    number: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, owner: weakref.ref[Any], number: int, **changes: Any) -> GradientStandIn:
        dtype, device = changes.get("dtype") or like.dtype, changes.get("device") or like.device
        stand_in = Tensor._make_wrapper_subclass(cls, like.shape, strides=like.stride(), dtype=dtype, device=device)
        stand_in.owner, stand_in.number = owner, number
        return stand_in

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GradientStandIn({tuple(self.shape)}, {self.dtype})"

    def share_memory_(self) -> GradientStandIn:
        """`model.share_memory()` calls this, and torch's own would crash on a tensor with no memory."""
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], cls) and (result := _without_other_ranks(func, args, kwargs)) is not None:
            return result
        if func is aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        if func.overloadpacket is aten._amp_foreach_non_finite_check_and_unscale_:
            raise ValueError(NO_GRAD_SCALER)
        if torch._C._current_graph_task_id() != -1:
            raise ValueError(f"param.grad was used during the backward pass, by a wrapper or a hook. {_NO_WRAPPER}")
        return _with_other_ranks(func, args, kwargs)


# torch's clipping then makes one call for all gradients, and not one for each.
_foreach_utils._foreach_supported_types.append(GradientStandIn)


def _owner(stand_in: GradientStandIn) -> Any:
    if (owner := stand_in.owner()) is None:
        raise ValueError("this gradient belonged to a ZeroOptimizer that no longer exists; run a new backward pass")
    return owner


def _is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, GradientStandIn) and tensor.number < _owner(tensor).local.sharded


def _without_other_ranks(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an operation that this rank can do alone; None for any other."""
    stand_in = args[0]
    local, index = _owner(stand_in).local, stand_in.number
    if func in (aten.detach.default, aten.alias.default):
        return GradientStandIn(stand_in, stand_in.owner, index)
    if func is aten.zero_.default:
        local.zero(index)
        return stand_in
    if func is aten._to_copy.default and _is_sharded(stand_in) and local.is_used_up:  # `model.to` after training
        return GradientStandIn(stand_in, stand_in.owner, index, **kwargs)
    if func in (aten.add_.Tensor, aten.add.Tensor):
        node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        if node is not None and node.name().endswith("AccumulateGrad"):
            total = local.accumulate(index, args[1])
            return stand_in if func is aten.add_.Tensor else total
    return None


def _with_other_ranks(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    is_list = name.startswith("_foreach_")
    tensors = args[0] if is_list else [args[0]]
    operation = name.removeprefix("_foreach_")
    if any(map(_is_sharded, tensors)):
        if operation in ("norm", "linalg_vector_norm") and _reduces_all(tensors[0], args, is_list):
            norms = _norms(tensors, float(args[1]) if len(args) > 1 else 2.0, kwargs.get("dtype"))
            return norms if is_list else norms[0]
        if edits := _as_edits(operation, args[1:], kwargs):
            by_owner, others = _split_by_owner(tensors)
            for edit, value in edits:
                for owner, places in by_owner.items():
                    owner.edit(edit, [tensors[place].number for place in places], value)
                for place in others:
                    getattr(_plain(tensors[place]), edit)(value)
            return None if is_list else args[0]
    for tensor in filter(_is_sharded, tree_leaves((args, kwargs))):
        name = _owner(tensor).slots[tensor.number].name
        raise ValueError(
            f"{func} needs the elements of the gradient of {name}, which are spread "
            f"over the ranks. Use its norm, or scale, clamp or zero it in place. If a wrapper asked: {_NO_WRAPPER}"
        )
    args, kwargs = tree_map_only(GradientStandIn, _plain, (args, kwargs))
    return func(*args, **kwargs)


def _plain(tensor: Tensor) -> Tensor:
    return _owner(tensor).whole(tensor.number) if isinstance(tensor, GradientStandIn) else tensor


def _reduces_all(tensor: Tensor, args: Any, is_list: bool) -> bool:
    if is_list or len(args) < 3:
        return True
    return (args[2] is None or len(args[2]) == tensor.dim()) and not any(args[3:])


def _split_by_owner(tensors: Sequence[Any]) -> tuple[dict[Any, list[int]], list[int]]:
    """The places in `tensors` of each owner's sharded gradients, and of all others."""
    by_owner: dict[Any, list[int]] = collections.defaultdict(list)
    for place, tensor in enumerate(tensors):
        by_owner[tensor.owner() if _is_sharded(tensor) else None].append(place)
    return by_owner, by_owner.pop(None, [])


def _norms(tensors: Sequence[Any], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    if not order > 0:
        raise ValueError(f"norm_type must be positive, or inf, for ZeroOptimizer's gradients; got {order}")
    by_owner, others = _split_by_owner(tensors)
    norms: dict[int, Tensor] = {}
    for owner, places in by_owner.items():
        all_norms = owner.norms(order).to(dtype or torch.float32, copy=True)
        by_number = all_norms.unbind() if len(tensors) > 1 else all_norms
        norms |= {place: by_number[tensors[place].number] for place in places}
    norms |= {place: torch.linalg.vector_norm(_plain(tensors[place]), order, dtype=dtype) for place in others}
    return [norms[place] for place in range(len(tensors))]


def _as_edits(operation: str, operands: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """The operation as in-place edits by one number each; empty if it is something else."""
    if operation == "clamp_":
        bounds = zip(("clamp_min_", "clamp_max_"), operands, strict=False)
        edits = [(edit, bound) for edit, bound in bounds if bound is not None]
    else:
        edits = [(operation, operands[0])] if operation in _EDITS and not kwargs else []
    return edits if all(_is_one_number(value) for _, value in edits) else []


def _is_one_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is Tensor and value.numel() == 1)
