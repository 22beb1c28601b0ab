"""Binds the `forward` of a decoder layer, and decides at each call whether it runs fused."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mxshard.compute.arguments import is_transformed
from mxshard.compute.decoders.attention import ANGLES
from mxshard.compute.decoders.forms import CheckProduct, LayerForm
from mxshard.compute.decoders.linears import LinearForm
from mxshard.compute.decoders.running import FusedLayer
from mxshard.compute.expressions import Expression
from mxshard.compute.layers import CHANGED, PATCHED, FusedBinding, bound_forward, has_own_forward
from mxshard.compute.reading import INPUT, Unreadable
from mxshard.compute.watching import give_up_deferrals, never_defer
from mxshard.compute.wrappers import inside_checkpointing
from mxshard.formats.recipe import INPUTS
from mxshard.runtime.dispatch import never_traced

_COMPILED = "it is traced, as by torch.compile"
_FORMS_FOR_A_CALL = 4  # as for training and evaluation, each with and without adapters
_MOST_READINGS = 64

# The width of the angles, and a pair for each other argument: its name or place, and its value if that is a setting.
Call = tuple[Any, ...]


def least_call(layer: nn.Module) -> Call:
    """One with only the arguments that the layer needs."""
    others = [*inspect.signature(layer.forward).parameters.values()][1:]
    named = [each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return None, *((each.name, ...) for each in named if each.default is each.empty or each.name == ANGLES)


def read_layer(layer: nn.Module, call: Call, check: CheckProduct) -> LayerForm:
    angles, *given = call
    symbols = {key: Expression(["argument", key]) if value is ... else value for key, value in given}
    args = INPUT, *(value for key, value in symbols.items() if type(key) is int)
    return LayerForm(layer, args, {key: value for key, value in symbols.items() if type(key) is str}, angles, check)


def _is_setting(value: Any) -> bool:
    return value is None or type(value) in (bool, str)


def _width_of_the_angles(angles: Any, x: Tensor) -> int:
    """0 unless they are cosines and sines that the kernels can take, for each position or each token."""
    if type(angles) is not tuple or len(angles) != 2:
        return 0
    cos, sin = angles
    if type(cos) is not Tensor or type(sin) is not Tensor or cos.requires_grad or sin.requires_grad:
        return 0
    shape = cos.shape
    fits = len(shape) == 3 and shape == sin.shape and shape[1] == x.shape[1] and shape[0] in (1, x.shape[0])
    return (
        shape[2] if fits and cos.device == sin.device == x.device and cos.dtype in INPUTS and sin.dtype in INPUTS else 0
    )


class _Read(NamedTuple):
    """`fused` is None if the form has a refusal."""

    form: LayerForm
    fused: FusedLayer | None


class LayerBinding(FusedBinding):
    """A layer is read anew for each kind of call, and whenever something that its reading rests on has changed.

    Args:
        products: From how many tokens some layers are one product in FP8.
        in_fp8: The layers whose weights the report shows in FP8. The nodes must not decode those.
    """

    def __init__(
        self,
        layer: nn.Module,
        products: Mapping[tuple[nn.Module, ...], float],
        in_fp8: set[nn.Module],
        gemms: str | None,
        is_auto: bool,
    ) -> None:
        super().__init__(layer, 0, is_auto)
        self._products = products
        self._in_fp8 = in_fp8
        self._gemms = gemms
        self._input_name = next(iter(inspect.signature(layer.forward).parameters))
        self._kept_out: set[nn.Module] = set()
        # Only the report reads these, since a call in another thread may change them at any time.
        self._last_kind = least_call(layer)
        self.last_obstacle: str | None = None
        self.last_forward: Any = None

    def forget(self) -> None:
        self._forms: dict[Call, list[_Read]] = {}
        self._readings = 0

    def keep_out(self, linears: set[nn.Module]) -> None:
        """An attention or an MLP that has one of these layers is from now on called as it is."""
        self._kept_out = linears
        self.forget()

    def attach(self) -> None:
        self._bind(_forward_of_a_decoder_layer)

    def fewest_tokens(self, layers: Sequence[LinearForm]) -> float:
        bases = tuple(layer.base for layer in layers)
        if not self._kept_out.isdisjoint(bases):
            raise Unreadable("layers that are not fused in its policy")
        if bases not in self._products and not self._in_fp8.isdisjoint(bases):
            raise Unreadable("layers that cannot be one FP8 product")
        return self._products.get(bases, math.inf)

    def obstacle(self, module: nn.Module) -> str | None:
        """For a call like the last one."""
        return self._look_up(self._last_kind)[0]

    def obstacle_now(self) -> str | None:
        """What has replaced the bound `forward` may still call it."""
        if not has_own_forward(self.module) and self.module.forward is not self.last_forward:
            return PATCHED
        return _COMPILED if self.module._compiled_call_impl is not None else self.obstacle(self.module)

    def fused_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | str:
        """The arguments of `FusedLayer.run`, or why this call takes the plain path."""
        if not args and self._input_name in kwargs:
            kwargs = kwargs.copy()
            args = (kwargs.pop(self._input_name),)
        x = args[0] if args else None
        if type(x) is not Tensor or x.is_nested or x.dim() != 3 or x.dtype not in INPUTS or x.is_meta or not x.numel():
            return "its input is not a plain tensor of [sequences, length, width]"
        if is_transformed():
            return _COMPILED
        arguments: dict[Any, Any] = dict(enumerate(args[1:]), **kwargs)  # type: ignore[call-overload]
        settings = [(key, value if _is_setting(value) else ...) for key, value in arguments.items()]
        self._last_kind = call = _width_of_the_angles(kwargs.get(ANGLES), x), *settings
        found, read = self._look_up(call)
        obstacle = self.obstacle_in_this_call(self.module, lambda _: found)
        if obstacle or read is None or (fused := read.fused) is None:
            return obstacle or CHANGED
        prepared = fused.prepare(x)
        return prepared if type(prepared) is str else (fused, *prepared, x, arguments, self.module)

    def _look_up(self, call: Call) -> tuple[str | None, _Read | None]:
        """The obstacle to such a call, and the layer as it is read for it."""
        obstacle, read = self._find_form(call)
        return self.reason_not_to_fuse or obstacle or (_COMPILED if is_in_torch_dispatch_mode() else None), read

    def _find_form(self, call: Call) -> tuple[str | None, _Read | None]:
        """No list is changed in place, since another thread may be going through it."""
        known = self._forms.get(call, [])
        for index, read in enumerate(known):
            if (obstacle := read.form.obstacle()) != CHANGED:
                if index:
                    self._forms[call] = [read, *known[:index], *known[index + 1 :]]
                return obstacle, read
        if self._readings >= _MOST_READINGS:
            return "its settings keep changing", None
        self._readings += 1
        form = read_layer(self.module, call, self.fewest_tokens)
        fused = None if form.refusal else FusedLayer(form, self.fewest_tokens, self._gemms, self.decodes_fp16)
        read = _Read(form, fused)
        self._forms[call] = [read, *known[: _FORMS_FOR_A_CALL - 1]]
        return form.obstacle(), read

    def _fused_form(self) -> LayerForm | str:
        """For a call like the last one; or why that is not fused."""
        obstacle = self.obstacle_now() or self.last_obstacle
        _, read = self._find_form(self._last_kind)
        return obstacle or (CHANGED if read is None else read.form)

    def path(self) -> str:
        """For the report."""
        if isinstance(form := self._fused_form(), str):
            return f"not fused: {form}"
        fused = "fused" if self.last_forward else "fused once it is called outside of torch.compile"
        return "; ".join([fused, *(f"not its {name}, which {why}" for name, why in form.left_out.items())])

    def fused_products(self) -> list[tuple[nn.Module, ...]]:
        """The layers of each product in its nodes, for a call like the last one."""
        if isinstance(form := self._fused_form(), str):
            return []
        return [tuple(layer.base for layer in layers) for layers in form.products()]


@bound_forward
def _forward_of_a_decoder_layer(module: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(module, "_mxshard_binding", None) is None:
        return type(module).forward(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        never_defer()
        return type(module).forward(module, *args, **kwargs)
    return inside_checkpointing(type(module).forward, _fused_or_plain)(module, *args, **kwargs)


def _fused_or_plain(plain: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if (binding := module._mxshard_binding) is not None and (result := _fused(binding, args, kwargs)) is not None:
        return result
    return plain(module, *args, **kwargs)


@never_traced
def _fused(binding: LayerBinding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The compiler may have given up on the caller's frame alone."""
    call = binding.fused_call(args, kwargs)
    binding.last_forward = binding.module.forward
    if isinstance(call, str):
        binding.last_obstacle = call
        give_up_deferrals()
        return None
    binding.last_obstacle = None
    return FusedLayer.run(*call)
