"""The state of one parameter under `AdamW`. Each tensor but `step` has the parameter's shape, and is cut as it is.

step                        float64, on the parameter's device
moments_high, moments_low   with state="8bit"; see `formats/moments.py`
exp_avg, exp_avg_sq         with state="fp32", as in torch's AdamW
remainder                   for a BF16 parameter
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from mxshard.optim import reference
from mxshard.runtime.checks import check_same_shape, check_tensor
from mxshard.weights.masters import local_part

KINDS = {
    "8bit": {"moments_high": torch.int8, "moments_low": torch.uint8},
    "fp32": {"exp_avg": torch.float32, "exp_avg_sq": torch.float32},
}
_CODES = KINDS["8bit"] | {"remainder": torch.int8}


def kind_of(state: Mapping[str, Any]) -> str:
    return "fp32" if "exp_avg" in state else "8bit"


def _dtypes_of(param: Tensor, kind: str) -> dict[str, torch.dtype]:
    return KINDS[kind] | ({"remainder": torch.int8} if param.dtype == torch.bfloat16 else {})


def new_state(param: Tensor, kind: str) -> dict[str, Tensor]:
    state = {"step": torch.zeros((), dtype=torch.float64, device=local_part(param).device)}
    for key, dtype in _dtypes_of(param, kind).items():
        state[key] = torch.zeros_like(param, dtype=dtype, memory_format=torch.contiguous_format)
    return state


def check_state(name: str, local: Tensor, state: Mapping[str, Tensor]) -> None:
    """Raises unless a step can use it. `local` is this rank's part of the parameter."""
    dtypes = {"step": torch.float64} | _dtypes_of(local, kind_of(state))
    if state.keys() != dtypes.keys():
        raise ValueError(
            f"the state of {name} has {list(state)}, and not {list(dtypes)}. After changing a parameter's dtype, call "
            "optimizer.load_state_dict(optimizer.state_dict())."
        )
    for key, dtype in dtypes.items():
        value = local_part(state[key])
        check_tensor(f"{key} of {name}", value, [dtype], local.device)
        if key != "step":
            check_same_shape(f"{key} of {name}", value, local)


def check_stored(name: str, param: Tensor, stored: Mapping[str, Any], kind: str) -> None:
    """`kind` is the one that its stored group names.

    Given a checkpoint of another kind, `set_state_dict` leaves the optimizer's own moments in place, and with
    `broadcast_from_rank0` only rank 0 also sees the stored ones. All ranks get the stored kind and step, so those tell.
    """
    is_counted_by_torch = getattr(stored.get("step"), "dtype", None) == torch.float32
    if stored.keys() - {"remainder"} != {"step", *KINDS["fp32" if is_counted_by_torch else kind]}:
        raise ValueError(
            f"the state of {name} is neither that of mxshard.AdamW nor of torch's, or is a mix of two kinds. Load a "
            "checkpoint into the kind of optimizer that saved it, and pass that one's state_dict()."
        )
    for key in stored.keys() - {"step"}:
        value = stored[key]
        check_same_shape(f"{key} of {name}", value, param)
        if value.dtype != _CODES.get(key, value.dtype):
            raise TypeError(f"{key} of {name} was converted to {value.dtype}; load it as saved, into an mxshard.AdamW")
        if isinstance(value, DTensor) and _cut_of(value) != _cut_of(param):
            raise ValueError(f"{key} of {name} is cut otherwise than it is; use torch.distributed.checkpoint")


def _cut_of(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor.placements, local_part(tensor).shape) if isinstance(tensor, DTensor) else ()


def converted(param: Tensor, stored: Mapping[str, Any], kind: str) -> dict[str, Tensor]:
    """A copy of a stored state of either kind, or of torch's, as one of this kind."""
    state = new_state(param, kind)
    state["step"].fill_(float(stored["step"]))
    new = {key: local_part(value) for key, value in state.items() if key != "step"}
    old = {key: _own_part(param, value) for key, value in stored.items() if key != "step"}
    for key in new.keys() & old.keys():
        new[key].copy_(old[key])
    if kind_of(old) != kind:
        convert = _packed if kind == "8bit" else _unpacked
        moments = *(new[key] for key in KINDS[kind]), *(old[key] for key in KINDS[kind_of(old)])
        for _, first, second, *given in reference.parts_of(*moments):
            results = convert(*(each.to(first.device) for each in given))
            first.copy_(results[0])
            second.copy_(results[1])
    return state


def _packed(m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return reference.encode(m.float(), reference.root_of(v), reference.NEAREST)


def _unpacked(high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    m, root = reference.decode(high, low)
    return m, root * root


def _own_part(param: Tensor, value: Tensor) -> Tensor:
    if isinstance(param, DTensor) and not isinstance(value, DTensor):
        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    return local_part(value).contiguous()
