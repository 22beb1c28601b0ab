"""While a module runs, reading its weight gives the cast of that parameter. At any other time it gives the parameter.

So code of any kind computes with the cast, while optimizers, `state_dict()` and `parameters()` see the masters. There
are no hooks: a read looks up the stack for a call of the module, or of one that contains it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from mxshard.compute.fp8_weight import FP8Weight
from mxshard.formats.recipe import INPUTS, Recipe
from mxshard.kernels.cast import round_trip
from mxshard.plain.read_only import GuardedCast, Reader, Verdicts, kind_of_reader, read_only_when_compiled, version_of
from mxshard.runtime.dispatch import is_eager, never_traced, uses_triton
from mxshard.tensors.planes import Plane, plane_of, shared_amax

Place = tuple[nn.Module, str]

_CALLS = "forward", "_call_impl"
_GET_ATTRIBUTE = nn.Module.__getattr__.__code__
_PARAMETRIZE = register_parametrization.__code__


def master_at(place: Place) -> Tensor:
    return place[0]._parameters.get(place[1])  # type: ignore[return-value]


class Cast:
    """How one weight is cast. `sharing` has the places of the weights that share its global scale, if any others do."""

    def __init__(
        self, recipe: Recipe, sharing: Sequence[Place], *, as_bytes: bool, is_transposed: bool = False
    ) -> None:
        self.recipe, self.sharing, self.as_bytes = recipe, sharing, as_bytes
        self.is_transposed = is_transposed

    def plane(self, master: Tensor) -> Plane:
        amax = None
        if self.sharing:
            amax = shared_amax([master_at(place).detach().contiguous() for place in self.sharing], self.recipe)
        return plane_of(master.detach(), self.recipe, amax, self.is_transposed)

    def decoded(self, master: Tensor, dtype: torch.dtype) -> Tensor:
        """The cast in the dtype of `master`, converted to `dtype`. It has no gradient."""
        values = master.detach()
        if _takes_one_pass(values, self.recipe, dtype):
            return round_trip(values.shape, self.recipe, values.device, values.dtype, dtype)(values)
        values = self.plane(values).dequantize(values.dtype)
        # torch 2.11 compiles a zero gradient for an autograd function that returns the result of an idle `to`.
        return values if values.dtype == dtype else values.to(dtype)

    def __call__(self, master: Tensor) -> Tensor:
        """A tensor that was put in the parameter's place is for code that cannot multiply bytes."""
        is_bytes = self.as_bytes and isinstance(master, nn.Parameter)
        return _as_bytes(master, self) if is_bytes else _Decoded.apply(master, self)


def _takes_one_pass(values: Tensor, recipe: Recipe, dtype: torch.dtype) -> bool:
    if not (is_eager(values) and uses_triton(values.device)) or recipe.format.has_four_bits:
        return False
    address = values.data_ptr()  # which is 0 if it is empty or freed
    is_regular = address and address % 16 == 0 and values.dim() > 1 and values.shape[-1] % 16 == 0
    return bool(is_regular) and values.is_contiguous() and values.dtype in (torch.float32, dtype) and dtype in INPUTS


class _Decoded(torch.autograd.Function):
    """The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, cast: Cast) -> Tensor:
        return cast.decoded(master, master.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


class _Bytes(_Decoded):
    @staticmethod
    def forward(ctx: Any, master: Tensor, cast: Cast) -> Tensor:
        return FP8Weight.of(cast.plane(master), master.dtype)


@never_traced
def _as_bytes(master: Tensor, cast: Cast) -> Tensor:
    """The compiler takes such a weight as an input, but cannot make one."""
    return _Bytes.apply(master, cast)


class CastParameters(dict[str, Any]):
    """A module's `_parameters`. A copy or a pickle of it is a plain dict."""

    def __init__(self, module: nn.Module, casts: dict[str, Cast], verdicts: Verdicts) -> None:
        super().__init__(module._parameters)
        self.module = module
        self.casts = casts
        self._verdicts = verdicts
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
        return self._read(name, master, sys._getframe(1), may_be_compiled)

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
        is_recomputed = torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1  # by a checkpoint
        return self.casts[name](master) if is_recomputed else master

    def _cast_for(self, call: FrameType, reader: Reader, cast: Cast, master: Tensor) -> Tensor:
        """A call may read a weight many times, as in a loop over experts. Its casts last as long as its frame."""
        casts = call.f_locals.setdefault("mxshard casts", {})
        key = id(master), version_of(master), torch.is_grad_enabled(), reader
        if key not in casts:
            casts[key] = cast(master)
            if reader != "trusted":
                cast_again = functools.partial(cast.decoded, master, master.dtype)
                casts[key] = GuardedCast(casts[key], reader, master, cast_again, self._verdicts)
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


def _call_around(module: nn.Module, frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        if frame.f_code.co_name in _CALLS:
            caller = frame.f_locals.get("self")
            if caller is module or (isinstance(caller, nn.Module) and module in caller.modules()):
                return frame
        frame = frame.f_back
    return None
