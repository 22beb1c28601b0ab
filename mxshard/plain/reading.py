"""While a module runs, reading its weight gives the cast of that parameter. At any other time it gives the parameter.

So code of any kind computes with the cast, while optimizers, `state_dict()` and `parameters()` see the masters. There
are no hooks: a read looks up the stack for a call of the module, or of one that contains it.
"""

from __future__ import annotations

import functools
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from mxshard.compute.generating import NewTokens
from mxshard.plain.casts import Cast
from mxshard.plain.guarded import GuardedCast, Verdicts
from mxshard.plain.read_only import Reader, kind_of_reader, read_only_when_compiled
from mxshard.runtime.dispatch import never_traced
from mxshard.runtime.guard import versions_of

_CALLS = "forward", "_call_impl"
# The methods that only multiply by their weight, and the dimension of it over which each sums.
_PRODUCTS = {("torch.nn.modules.linear", "Linear.forward"): 1, ("transformers.pytorch_utils", "Conv1D.forward"): 0}
_GET_ATTRIBUTE = nn.Module.__getattr__.__code__
_PARAMETRIZE = register_parametrization.__code__


class CastParameters(dict[str, Any]):
    """A module's `_parameters`. A copy or a pickle of it is a plain dict."""

    def __init__(self, module: nn.Module, casts: dict[str, Cast], verdicts: Verdicts, is_auto: bool) -> None:
        super().__init__(module._parameters)
        self.module = module
        self.casts = casts
        self._verdicts = verdicts
        self._product, summed_dim = _code_that_only_multiplies(module)
        self._new_tokens = NewTokens(module, summed_dim) if is_auto else None
        self._lent: dict[str, tuple[nn.Parameter, Tensor]] = {}  # a parametrization's copy, and its master

    def __getitem__(self, name: str) -> Any:
        master: Any = self.get(name)
        if name not in self.casts or master is None:
            return super().__getitem__(name)
        if torch.compiler.is_compiling():
            cast = self.casts[name](master)
            return cast if self.casts[name].as_bytes else read_only_when_compiled(cast)
        # The compiler may have skipped this frame and the reader's, and still be waiting for what they call.
        may_be_compiled = callable(torch._C._dynamo.eval_frame.get_eval_frame_callback())
        reader = sys._getframe(1)
        is_a_product = reader.f_code is _GET_ATTRIBUTE and sys._getframe(2).f_code is self._product
        if is_a_product and not may_be_compiled:
            self._verdicts.check()
            finished = None if torch.is_grad_enabled() else self._finished_product(sys._getframe(2))
            return finished or self.casts[name].for_a_product(master)
        return self._read(name, master, reader, may_be_compiled)

    def _finished_product(self, forward: FrameType) -> _FinishedProduct | None:
        """In a step of `generate()`, one launch casts and multiplies."""
        if self._new_tokens is None or not _FinishedProduct.reaches_only_torch():
            return None
        y = self._new_tokens.product(forward.f_locals[forward.f_code.co_varnames[1]])
        return None if y is None else _FinishedProduct(y)

    @never_traced
    def _read(self, name: str, master: Tensor, reader: FrameType, may_be_compiled: bool) -> Tensor:
        if reader.f_code is not _GET_ATTRIBUTE:  # whoever goes to the table itself may put the result back
            return master
        if (call := _call_around(self.module, reader)) is not None:
            code = (reader.f_back or reader).f_code
            if code is _PARAMETRIZE:
                return self._lend(name, master)
            self._verdicts.check()
            # Bytes refuse writes themselves.
            kind = "trusted" if self.casts[name].as_bytes else kind_of_reader(code, may_be_compiled)
            return self._cast_for(call, kind, self.casts[name], master)
        if (reader.f_back or reader).f_globals.get("__name__") == "torch.jit._recursive":
            raise RuntimeError("torch.jit.script would use weights that are not cast; first call the handle's remove()")
        is_recomputed = torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1  # by a checkpoint
        return self.casts[name](master) if is_recomputed else master

    def _cast_for(self, call: FrameType, reader: Reader, cast: Cast, master: Tensor) -> Tensor:
        """A call may read a weight many times, as in a loop over experts. Its casts last as long as its frame."""
        casts = call.f_locals.setdefault("mxshard casts", {})
        key = id(master), *versions_of([master]), torch.is_grad_enabled(), reader
        if key not in casts:
            casts[key] = cast(master)
            if reader != "trusted":
                cast_again = functools.partial(cast.decoded, master, master.dtype)
                casts[key] = GuardedCast(casts[key], reader, master, cast_again, self._verdicts, call.f_back)
        return casts[key] if reader == "trusted" else casts[key].tensor

    def _lend(self, name: str, master: Tensor) -> nn.Parameter:
        """PEFT's LoRA on experts parametrizes a weight for one call, and then registers what it read as the weight."""
        if master.requires_grad:
            raise RuntimeError(
                f"a forward pass parametrizes {name} of a {type(self.module).__name__}, which mxshard casts and which "
                "is trained; freeze it, or leave it out with exclude"
            )
        copy = nn.Parameter(self.casts[name].decoded(master, master.dtype), requires_grad=False)
        self._lent[name] = copy, master
        return copy

    def __setitem__(self, name: str, value: Any) -> None:
        copy, master = self._lent.pop(name, (None, None))
        super().__setitem__(name, master if value is copy else value)

    def __delitem__(self, name: str) -> None:
        if name in self.casts and name not in self._lent:
            raise RuntimeError(
                f"{name} of a {type(self.module).__name__} is cast by mxshard, and would no longer be once it is "
                "pruned, parametrized or deleted; do that before mxshard.enable, or call remove() on the handle first"
            )
        super().__delitem__(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _FinishedProduct:
    """Stands for the weight in the one call that its layer makes, and gives that call's result.

    A `forward` of mxshard's on every layer would do the same, but copies and compilers would meet it.
    """

    def __init__(self, result: Tensor) -> None:
        self._result = result

    @staticmethod
    def reaches_only_torch() -> bool:
        is_patched = F.linear is not torch._C._nn.linear or torch.addmm is not torch._C._VariableFunctions.addmm
        return not is_patched and torch._C._is_torch_function_enabled() and not torch._C._len_torch_function_stack()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        return args[2 if func is torch.addmm else 1]._result


def _code_that_only_multiplies(module: nn.Module) -> tuple[CodeType | None, int]:
    """That of torch's linear layer, or of transformers' Conv1D, if it is the module's; and its summed dimension."""
    forward = type(module).forward
    name = (forward.__globals__.get("__name__"), forward.__qualname__) if type(forward) is FunctionType else None
    return (forward.__code__, _PRODUCTS[name]) if name in _PRODUCTS else (None, 1)


def _call_around(module: nn.Module, frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        if frame.f_code.co_name in _CALLS:
            caller = frame.f_locals.get("self")
            if caller is module or (isinstance(caller, nn.Module) and module in caller.modules()):
                return frame
        frame = frame.f_back
    return None
