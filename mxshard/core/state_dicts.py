"""The state dict of a model whose parameters are not its masters. It never passes decoded values off as masters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mxshard.core.handle import HANDLE, Handle
from mxshard.weights.byte_backed import ByteBacked

_DESCRIBE_IT = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "element_size", "is_floating_point"}


class Withheld(Tensor):
    """An entry that has a shape, and raises if its values are read. So the entries beside it can still be saved."""

    reason: str

    def __new__(cls, like: Tensor, reason: str) -> Withheld:
        entry = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        entry.reason = reason
        return entry

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Withheld({self.reason!r})"

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", func), "__name__", None) not in _DESCRIBE_IT:
            cls.__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise RuntimeError(next(leaf.reason for leaf in leaves if isinstance(leaf, Withheld)))


class WholeWeightsHandle(Handle):
    """For a model that has whole parameters on every rank, which may be bytes, or the decoded cast of masters."""

    _parameters_are_masters = False

    def _attach(self) -> None:
        needs_hooks = self.plan.frozen or not self._parameters_are_masters  # a pickle of the model would hold them
        for module in self._holders if needs_hooks else ():  # each comes first, since other hooks may copy the entries
            hook = self._undo.enter_context(module.register_state_dict_post_hook(_replace_entries))
            module._state_dict_hooks.move_to_end(hook.id, last=False)  # type: ignore[attr-defined]
        super()._attach()

    def entry_of(self, param: nn.Parameter) -> Tensor | None:
        """What the state dict holds, if not the parameter. It communicates nothing, since one rank alone may ask.

        Frozen bytes are decoded on the CPU: PEFT takes the whole state dict to save an adapter, and the device may
        have no room for the decoded base. Nor may the host, for one that was loaded as bytes, which is left as it is.
        """
        return param.decoded().cpu() if isinstance(param, ByteBacked) and not param.encoding.is_loaded else None


def _replace_entries(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """With `keep_vars=True` the entries are the parameters themselves, and stay so."""
    if (handle := vars(module).get(HANDLE)) is None:
        return
    for leaf, param in module._parameters.items():
        is_detached = param is not None and state.get(prefix + leaf, param) is not param
        if is_detached and (entry := handle.entry_of(param)) is not None:
            state[prefix + leaf] = entry


def refuse_pickle(fix: str) -> NoReturn:
    raise TypeError(f"this model holds decoded weights, so a pickle of it would lose the masters; {fix}")
