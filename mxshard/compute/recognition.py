"""Recognizes a gated MLP by what its `forward` computes, and the gate of transformers' experts likewise.

It runs on a stand-in for the module, which notes every attribute that is read, and on placeholders, under a mode that
notes each call to torch in place of making it. Anything else that it does, such as reading a shape, keeping a tensor or
entering a custom autograd function, raises, and so rules the module out.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mxshard.formats.gates import Gate

Path = tuple[str, ...]  # of attributes, from the module

_ELEMENTWISE_PRODUCTS = torch.mul, Tensor.mul, Tensor.__mul__
_SUMS, _CLAMPS = (torch.add, Tensor.add, Tensor.__add__), (torch.clamp, Tensor.clamp)
_SIGMOIDS = torch.sigmoid, Tensor.sigmoid
_ALTERNATING = (..., slice(None, None, 2)), (..., slice(1, None, 2)), (..., slice(0, None, 2))
_CHUNKS = torch.chunk, Tensor.chunk
_ACTIVATIONS = {(F.silu, False): "silu", (F.gelu,): "gelu", (F.gelu, "none"): "gelu", (F.gelu, "tanh"): "gelu_tanh"}
_SETTINGS = bool, int, float, str, type(None), types.FunctionType, types.BuiltinFunctionType, functools.partial


class GatedForm(NamedTuple):
    """What was recognized. By default that is nothing; experts have no layers.

    Attributes:
        called: The names of all the children that it calls.
        settings: The numbers, flags and functions that it reads. With other values, it may compute something else.
        gate, up, down: The names of its linear layers. With no `up`, the gate's layer computes the gate and then up.
    """

    called: tuple[str, ...] = ()
    settings: tuple[tuple[Path, Any], ...] = ()
    activation: str = ""
    gate: str = ""
    up: str | None = None
    down: str = ""

    @property
    def layers(self) -> list[str]:
        return [name for name in (self.gate, self.up, self.down) if name is not None]


class _Recorder(TorchFunctionMode):
    """Each placeholder has an expression: a tuple of an operation's name and its arguments' expressions."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        children = module.named_children()
        self._layers = {id(child.weight): name for name, child in children if isinstance(child, nn.Linear)}
        self._placeholders, self._autocasts = [torch.empty(0, device="meta") for _ in range(16)], _open_autocasts()
        self.expressions: dict[int, Any] = {}
        self.training, self.called = True, list[str]()
        self.settings: dict[Path, Any] = {}

    def new(self, *expression: Any) -> Tensor:
        placeholder = self._placeholders[len(self.expressions)]
        self.expressions[id(placeholder)] = expression
        return placeholder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, options = self.expressions[id(args[0])], (*args[1:], *(kwargs or {}).values())
        if not torch.is_grad_enabled() or _open_autocasts() != self._autocasts:
            raise LookupError
        if func is F.linear and all(bias is None for bias in options[1:]):
            return self.new("linear", self._layers[id(args[1])], x)
        if func in (*_ELEMENTWISE_PRODUCTS, *_SUMS) and len(options) == 1 and isinstance(options[0], (int, float)):
            return self.new("plus" if func in _SUMS else "times", options[0], x)
        if func in _ELEMENTWISE_PRODUCTS and len(options) == 1:
            return self.new("mul", *sorted([x, self.expressions[id(args[1])]], key=repr))
        if func in _CLAMPS:
            limits = dict(zip(("min", "max"), args[1:], strict=False)) | (kwargs or {})
            low, high = (None if limits.get(side) is None else float(limits[side]) for side in ("min", "max"))
            return self.new("clamp", low, high, x)
        if func in _SIGMOIDS and not options:
            return self.new("sigmoid", x)
        if func is Tensor.__getitem__:
            return self.new("alternate", _ALTERNATING.index(options[0]) % 2, x)
        if func in _CHUNKS and options == (2, -1):
            return self.new("half", 0, x), self.new("half", 1, x)
        return self.new("activation", _ACTIVATIONS[(func, *options)], x)


def _open_autocasts() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _StandIn:
    """For the module, or for an object that is reached from it. It can only be read, and called if it is a child."""

    __slots__ = ("_target",)

    def __init__(self, real: Any, path: Path, recorder: _Recorder) -> None:
        object.__setattr__(self, "_target", (real, path, recorder))

    def __getattribute__(self, name: str) -> Any:
        real, path, recorder = object.__getattribute__(self, "_target")
        if name == "training":
            return recorder.training
        value = getattr(type(real), name).__get__(real) if name == "forward" else getattr(real, name)
        if callable(value) and getattr(value, "__self__", None) is real:  # a method; a built-in one has no `__func__`
            recorder.settings[(*path, "__class__", name)] = value.__func__
            return types.MethodType(value.__func__, self)
        if isinstance(value, _SETTINGS):
            recorder.settings[(*path, name)] = value
        elif not isinstance(value, (Tensor, type)):
            return _StandIn(value, (*path, name), recorder)
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, (name,), recorder = object.__getattribute__(self, "_target")
        recorder.called.append(name)
        return self.forward(*args, **kwargs)

    def __bool__(self, *_: Any) -> bool:
        raise LookupError

    __eq__ = __bool__


def gated_form(module: nn.Module) -> GatedForm | None:
    """None unless the module is a gated MLP, in training and in evaluation."""
    return _recognized(module, "forward", _formula)


def experts_form(module: nn.Module) -> GatedForm | None:
    """None unless the gate of these experts is a `Gate`."""
    return _recognized(module, "_apply_gate", _formula_of_experts)


def _recognized(module: nn.Module, method: str, formula_of: Callable[[Any], Any]) -> GatedForm | None:
    recorder, formulas = _Recorder(module), set()
    for recorder.training in (True, False):
        recorder.expressions.clear()
        try:
            with torch.enable_grad(), recorder:
                result = recorder.expressions[id(getattr(_StandIn(module, (), recorder), method)(recorder.new("x")))]
        except Exception:  # whatever a forward raises on stand-ins, it is not the one that is looked for
            return None
        formulas.add(formula_of(result) if len(_parts(result)) == len(recorder.expressions) else None)
    if len(formulas) > 1 or (formula := formulas.pop()) is None or not module._modules.keys() >= set(recorder.called):
        return None
    return GatedForm(tuple(dict.fromkeys(recorder.called)), tuple(recorder.settings.items()), *formula)


def _parts(expression: Any) -> set[Any]:
    """A call that is not among those of the result was made for some other purpose."""
    return {expression}.union(*(_parts(each) for each in expression if isinstance(each, tuple)))


def _formula(result: Any) -> tuple[str, str, str | None, str] | None:
    match result:
        case ("linear", down, ("mul", ("activation", kind, ("linear", gate, ("x",))), ("linear", up, ("x",)))):
            return (kind, gate, up, down) if len({gate, up, down}) == 3 else None
        case ("linear", down, ("mul", ("activation", kind, ("half", 0, ("linear", gate, ("x",)))), ("half", 1, both))):
            return (kind, gate, None, down) if both == ("linear", gate, ("x",)) and gate != down else None
    return None


def _formula_of_experts(result: Any) -> tuple[str] | None:
    gates = [_gate_of(*factors) for factors in (result[1:], result[:0:-1])] if result[0] == "mul" else []
    return next(((gate.name,) for gate in gates if gate), None)


def _gate_of(activated: Any, up: Any) -> Gate | None:
    match activated:
        case ("activation", function, gate):
            form = Gate(function)
        case ("mul", gate, ("sigmoid", ("times", sharpness, inner))) if inner == gate and sharpness:
            form = Gate("silu", sharpness)
        case _:
            return None
    if up[0] == "plus":
        form, up = form._replace(offset=up[1]), up[2]
    if gate[:2] == ("clamp", None) and 0 < (limit := gate[2]) < torch.inf and up[:3] == ("clamp", -limit, limit):
        form, gate, up = form._replace(limit=limit), gate[3], up[3]
    is_split = gate[0] == up[0] in ("half", "alternate") and (gate[1:], up[1:]) == ((0, ("x",)), (1, ("x",)))
    return form._replace(is_interleaved=gate[0] == "alternate") if is_split else None
