"""The cast of a master that is whole, as a tensor through which its gradient passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mxshard.compute.arguments import result_dtype
from mxshard.compute.fp8_weight import FP8Weight
from mxshard.compute.nodes import untracked_view
from mxshard.formats.recipe import INPUTS, Recipe
from mxshard.kernels.cast import round_trip
from mxshard.runtime.dispatch import never_traced, uses_triton
from mxshard.tensors.planes import Plane, plane_of, shared_amax

Place = tuple[nn.Module, str]


def master_at(place: Place) -> Tensor:
    return place[0]._parameters.get(place[1])  # type: ignore[return-value]


class Cast:
    """How one weight is cast. `sharing` has the places of the weights that share its global scale, if any others do."""

    def __init__(
        self, recipe: Recipe, sharing: Sequence[Place], *, as_bytes: bool, is_transposed: bool = False
    ) -> None:
        self.recipe, self.sharing, self.as_bytes = recipe, sharing, as_bytes
        self.is_transposed = is_transposed
        self._prepared: tuple[Any, Any] = None, None  # all that a launch depends on, and that launch

    def plane(self, master: Tensor) -> Plane:
        amax = None
        if self.sharing:
            amax = shared_amax([master_at(place).detach().contiguous() for place in self.sharing], self.recipe)
        return plane_of(master.detach(), self.recipe, amax, self.is_transposed)

    def decoded(self, master: Tensor, dtype: torch.dtype) -> Tensor:
        """The cast in the dtype of `master`, converted to `dtype`. It has no gradient."""
        is_plain = not torch.compiler.is_compiling() and type(master) in (Tensor, nn.Parameter)
        if is_plain and not is_in_torch_dispatch_mode():
            facts = master.data_ptr(), master.shape, master.dtype, master.is_contiguous(), dtype
            prepared_for, launch = self._prepared
            if facts != prepared_for:
                launch = _one_pass(master, self.recipe, dtype)
                self._prepared = facts, launch
            if launch is not None:
                return launch(master)
        values = self.plane(master).dequantize(master.dtype)
        # torch 2.11 compiles a zero gradient for an autograd function that returns the result of an idle `to`.
        return values if values.dtype == dtype else values.to(dtype)

    def __call__(self, master: Tensor) -> Tensor:
        """A tensor that was put in the parameter's place is for code that cannot multiply bytes."""
        is_bytes = self.as_bytes and isinstance(master, nn.Parameter)
        return _as_bytes(master, self) if is_bytes else _Decoded.apply(master, self)

    def for_a_product(self, master: Tensor) -> Tensor:
        """Already in autocast's dtype, and with no node in Python: the host bounds a small model's step."""
        is_watched = is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active()
        if self.as_bytes or type(master) is not nn.Parameter or is_watched or torch._C._is_tracing():
            return self(master)
        decoded = self.decoded(master, result_dtype(master, master.dtype))
        if not (master.requires_grad and torch.is_grad_enabled()):
            return decoded
        weight = untracked_view(master, master.shape)
        weight.data = decoded  # its node stays, and autograd converts a gradient to the dtype that a node expects
        return weight


def _one_pass(master: Tensor, recipe: Recipe, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    """The launch that casts and decodes this master, if one can."""
    if not uses_triton(master.device) or recipe.format.has_four_bits:
        return None
    address = master.data_ptr()  # which is 0 if it is empty or freed
    is_regular = address and address % 16 == 0 and master.dim() > 1 and master.shape[-1] % 16 == 0
    if is_regular and master.is_contiguous() and master.dtype in (torch.float32, dtype) and dtype in INPUTS:
        return round_trip(master.shape, recipe, master.device, master.dtype, dtype)
    return None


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
