"""The expressions of `reading.py` that mxshard has a fused node for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from mxshard.formats.gates import Gate

_INPUT = ("input",)
_EVEN = (..., slice(None, None, 2)), (..., slice(0, None, 2))
_ODD = (..., slice(1, None, 2))


class GatedForm(NamedTuple):
    """`inner` has the layers of the gate and of up, or the one that computes both. `down` is the last layer.

    A layer is the name of a child whose code was read, or else the child itself.
    """

    gate: Gate
    inner: tuple[Any, ...]
    down: Any


def gated_form(expression: Any) -> GatedForm | None:
    """Of `down(activation(gate(x)) * up(x))`."""
    match _layer_call(expression):
        case (down, ("mul", first, second)):
            for activated, up in ((first, second), (second, first)):
                function, gate = _activation_in(activated)
                inner = (_layer_of(_whole_of(gate, up)),) if _whole_of(gate, up) else (_layer_of(gate), _layer_of(up))
                if function and function.sharpness == 1 and None not in inner and len({*inner, down}) > len(inner):
                    return GatedForm(function, inner, down)
    return None


def module_call(expression: Any) -> tuple[Any, Any]:
    """The module that is called with one argument, and that argument; or two Nones."""
    match expression:
        case ("call", ("object", nn.Module() as module), (x,), {**keywords}) if not keywords:
            return module, x
    return None, None


def _layer_call(expression: Any) -> tuple[Any, Any]:
    match expression:
        case ("linear", x, ("tensor", name, "weight"), None):
            return name, x
    return module_call(expression)


def experts_gate(expression: Any) -> Gate | None:
    """Of what transformers' experts do between their two products."""
    match expression:
        case ("mul", first, second):
            return _gate_of(first, second) or _gate_of(second, first)
    return None


def _gate_of(activated: Any, up: Any) -> Gate | None:
    form, gate = _activation_in(activated)
    if form is None:
        return None
    match up:
        case ("add", term, int(offset) | float(offset)):
            form, up = replace(form, offset=offset), term
    match gate, up:
        case ("clamp", whole_gate, None, int(limit) | float(limit)), ("clamp", whole_up, low, high):
            if 0 < limit < torch.inf and (low, high) == (-limit, limit):
                form, gate, up = replace(form, limit=limit), whole_gate, whole_up
    if up == ("getitem", _INPUT, _ODD) and any(gate == ("getitem", _INPUT, even) for even in _EVEN):
        return replace(form, is_interleaved=True)
    return form if _whole_of(gate, up) == _INPUT else None


def _activation_in(expression: Any) -> tuple[Gate | None, Any]:
    """The activation, and its argument."""
    match expression:
        case ("silu", x, False):
            return Gate("silu"), x
        case ("gelu", x, "none" | "tanh" as approximation):
            return Gate("gelu" if approximation == "none" else "gelu_tanh"), x
        case ("mul", x, ("sigmoid", ("mul", same, int(sharpness) | float(sharpness)))) if same == x and sharpness:
            return Gate("silu", sharpness), x
    return None, None


def _whole_of(gate: Any, up: Any) -> Any:
    """The expression of which they are the first and the second half, if there is one."""
    match gate:
        case ("part", 0, ("chunk", whole, 2, -1) as chunks) if up == ("part", 1, chunks):
            return whole
    return None


def _layer_of(expression: Any) -> Any:
    """The layer that is called on the input, if there is one."""
    layer, x = _layer_call(expression)
    return layer if x == _INPUT else None
