"""The cast that a running module reads is a copy, so a write to it would be lost. It refuses one."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor

_IN_PLACE_METHODS = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "a forward pass writes to a weight that mxshard casts, and only its cast would change. Write to it outside "
        "the pass or through parameters(), or leave the layer out with exclude."
    )


@functools.lru_cache(1024)
def may_write(code: CodeType) -> bool:
    """Other code gets a plain tensor, since a compiled function fails if it is passed a subclass."""
    if any(name == "data" or (name.endswith("_") and not name.endswith("__")) for name in code.co_names):
        return True
    return any(instruction.opname in ("STORE_SUBSCR", "STORE_SLICE") for instruction in dis.get_instructions(code))


def read_only(tensor: Tensor) -> Tensor:
    tensor.__class__ = _ReadOnly
    return tensor


class _ReadOnly(Tensor):
    """As with a parameter, operators cost no more host time than on a plain tensor, and return plain tensors."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def detach(self) -> Tensor:  # type: ignore[override]
        return read_only(super().detach())

    data: Any = property(detach, _refuse)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().detach().__reduce_ex__(protocol)


for _name in (_IN_PLACE_METHODS - {"requires_grad_", "detach_"}) | _IN_PLACE_OPERATORS:
    setattr(_ReadOnly, _name, _refuse)
