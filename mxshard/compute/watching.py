"""What is done to the decoded weights of an FSDP2 gather: whether they are written to, and whether they are read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mxshard.compute.wrappers import is_idle_recorder
from mxshard.runtime.dispatch import runs_while_traced

GATHERED = "_mxshard_gathered"  # an attribute of such a weight
_GATHERS_IN_A_STEP = 2


class WatchedParameter(nn.Parameter):
    """A decoded weight whose version also counts the writes through `.data`, which autograd's must not."""

    _behind_data: Tensor | None = None

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.detach()
        if self._behind_data is None:
            self._behind_data = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return self._behind_data.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        vars(self).pop(GATHERED, None)
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


class _Unread(WatchedParameter):
    """It may have no memory. Any use gives it its values first; but that of a fused layer, which turns this off."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            give_up_deferrals()
            return func(*args, **(kwargs or {}))
        never_defer()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        give_up_deferrals()
        return nn.Parameter.__deepcopy__(self, memo)


WATCHED = WatchedParameter, _Unread


def version_of(weight: Any) -> int:
    behind_data = weight._behind_data if type(weight) in WATCHED else None
    return weight._version if behind_data is None else weight._version + behind_data._version


class Deferral:
    """Lets the gathers of some weights write no values, while only fused layers read them, and those take FP8.

    Once anything else has read one, a view of it may be anywhere. From then on every gather writes their values.
    """

    is_allowed: ClassVar[bool] = True
    watching: ClassVar[weakref.WeakSet[Deferral]] = weakref.WeakSet()

    def __init__(self, weights: Sequence[Tensor], layers: Collection[nn.Module]) -> None:
        """`layers` are the fused ones that multiply all of the weights. Without any, nothing is deferred."""
        self._weights = [weakref.ref(weight) for weight in weights]
        self._layers = layers
        self._are_unread = bool(layers) and all(type(weight) is WatchedParameter for weight in weights)
        self._gathers_with_values = 0  # the next ones
        self._write_values: Callable[[], None] | None = None
        self._is_due = False  # whether the latest gather's weights are to be watched

    def defers(self, write_values: Callable[[], None]) -> bool:
        """Called at each gather. If it returns True, it keeps `write_values` until that is needed, or until `end`."""
        self._is_due = self._are_unread and self.is_allowed
        if self._gathers_with_values:
            self._gathers_with_values -= 1
        elif self._is_due:
            self._write_values = write_values
        return self._write_values is not None

    def watch(self) -> None:
        """Before a pass, once FSDP2 has put the weights in their modules."""
        if self._is_due and any(map(_has_hooks_of_the_user, self._layers)):
            self.give_up()
        if self._is_due:
            self.watching.add(self)
            self._set_class(_Unread)

    def stop_watching(self) -> None:
        if self in self.watching:
            self.watching.remove(self)
            self._set_class(WatchedParameter)

    def end(self) -> None:
        self.stop_watching()
        self._is_due = False
        self._write_values = None

    def need_values(self) -> None:
        """For a fused layer, which keeps no view of them. The next step will likely need them too."""
        self._gathers_with_values = _GATHERS_IN_A_STEP
        write_values, self._write_values = self._write_values, None
        if write_values is not None:
            write_values()

    def give_up(self) -> None:
        self._are_unread = False
        self.need_values()
        self.end()

    def _set_class(self, kind: Any) -> None:
        for reference in self._weights:
            if (weight := reference()) is not None:
                weight.__class__ = kind


def _has_hooks_of_the_user(layer: nn.Module) -> bool:
    """One may read a weight in a way that no subclass is told of, as through `as_subclass` or a C++ extension."""
    for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
        if not (getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.") or is_idle_recorder(hook)):
            return True
    return bool(layer._backward_hooks or layer._backward_pre_hooks)


def with_values(weight: Tensor) -> Tensor:
    """For one product of a fused layer."""
    if type(weight) is not _Unread:
        return weight
    vars(weight)[GATHERED].group.deferral.need_values()
    with torch._C.DisableTorchFunctionSubclass():
        return weight.detach()


def give_up_deferrals() -> None:
    """Those of the weights that are gathered now."""
    for deferral in list(Deferral.watching):
        deferral.give_up()


@runs_while_traced
def never_defer() -> None:
    """Called from compiled code, it runs once, while that is traced. Any later layer may then share the graph."""
    Deferral.is_allowed = False
    give_up_deferrals()
