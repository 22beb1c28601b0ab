"""Recognises a gated MLP by what its `forward` computes.

It runs on placeholders, under a mode that writes down each call to torch in place of making it. Anything else that it
does, such as reading a shape, keeping a tensor or entering a custom autograd function, rules the module out.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = torch.mul, Tensor.mul, Tensor.__mul__
_CHUNKS = torch.chunk, Tensor.chunk


class GatedForm(NamedTuple):
    """The names of the module's linear layers. With no `up`, the gate's layer computes the gate and then up."""

    gate: str
    up: str | None
    down: str
    activation: str


class _Recorder(TorchFunctionMode):
    """Each placeholder has an expression: a tuple of an operation's name and its arguments' expressions."""

    def __init__(self, layers: dict[int, str]) -> None:
        super().__init__()
        self._layers, self._placeholders = layers, [torch.empty(0, device="meta") for _ in range(8)]
        self.expressions: dict[int, Any] = {}

    def new(self, *expression: Any) -> Tensor:
        placeholder = self._placeholders[len(self.expressions)]
        self.expressions[id(placeholder)] = expression
        return placeholder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, options = self.expressions[id(args[0])], (*args[1:], *(kwargs or {}).values())
        if not torch.is_grad_enabled():
            raise LookupError
        if func is F.linear:
            return self.new("linear", self._layers[id(args[1])], x)
        if func in _PRODUCTS:
            return self.new("mul", *sorted([x, self.expressions[id(args[1])]]))
        if func in _CHUNKS and options == (2, -1):
            return self.new("half", 0, x), self.new("half", 1, x)
        activations = {
            (F.silu, False): "silu",
            (F.gelu,): "gelu",
            (F.gelu, "none"): "gelu",
            (F.gelu, "tanh"): "gelu_tanh",
        }
        return self.new("activation", activations[(func, *options)], x)


def gated_form(module: nn.Module) -> GatedForm | None:
    """None unless the module is a gated MLP, in training and in evaluation. It must have no hooks inside."""
    forms = {_form_in_mode(module, training) for training in (True, False)}
    return forms.pop() if len(forms) == 1 else None


def _form_in_mode(module: nn.Module, training: bool) -> GatedForm | None:
    probed, copies = _shallow_copy(module, training), {}
    for name, child in module.named_children():
        probed._modules[name] = copies[name] = _shallow_copy(child, training)
    recorder = _Recorder({id(child.weight): name for name, child in copies.items() if isinstance(child, nn.Linear)})
    before = [state_of(each) for each in (probed, *copies.values())]
    try:
        with torch.enable_grad(), recorder:
            result = recorder.expressions[id(probed.forward(recorder.new("x")))]
    except Exception:  # whatever a forward raises on placeholders, it is not the one that is looked for
        return None
    if before != [state_of(each) for each in (probed, *copies.values())]:
        return None
    calls = len(recorder.expressions) - 1
    match result:
        case ("linear", down, ("mul", ("activation", kind, ("linear", gate, ("x",))), ("linear", up, ("x",)))):
            return GatedForm(gate, up, down, kind) if calls == 5 and len({gate, up, down}) == 3 else None
        case ("linear", down, ("mul", ("activation", kind, ("half", 0, ("linear", gate, ("x",)))), ("half", 1, both))):
            return GatedForm(gate, None, down, kind) if calls == 6 and both[1] == gate != down else None
    return None


def _shallow_copy(module: nn.Module, training: bool) -> nn.Module:
    duplicate = object.__new__(type(module))
    own = {key: copy.copy(each) if isinstance(each, (list, dict, set)) else each for key, each in vars(module).items()}
    vars(duplicate).update(own, training=training)
    vars(duplicate).pop("forward", None)
    return duplicate


def state_of(module: nn.Module) -> list[tuple[str, int]]:
    """Tells whether an attribute has been set, or a container of the module's has grown."""
    items = vars(module).items()
    return [(key, len(value) if isinstance(value, (list, dict, set)) else id(value)) for key, value in items]
