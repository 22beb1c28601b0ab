"""Recognizes a decoder layer: two halves that each add `factor * post(body(pre(x)))` to their input `x`.

The first body is the mixer, and the second the MLP. One that is not recognized in turn is called as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from mxshard.compute.decoders.attention import AttentionForm, is_idle, read_attention
from mxshard.compute.decoders.linears import LinearForm, looks_linear, read_linear
from mxshard.compute.decoders.norms import NormForm, read_norm
from mxshard.compute.expressions import Expression, parts_of
from mxshard.compute.layers import CHANGED, obstacle_inside
from mxshard.compute.reading import INPUT, Reading, Unreadable
from mxshard.compute.recognition import gated_form, module_call
from mxshard.formats.gates import Gate

# Given the layers of one product, it raises `Unreadable` if they cannot be multiplied together.
CheckProduct = Callable[[Sequence[LinearForm]], object]


class Half(NamedTuple):
    """`normed` is the input of `body`, which is a call. `delta` is what it gives, and `result` what the half does."""

    x: Expression
    pre: NormForm | None
    normed: Expression
    body: Expression
    delta: Expression
    post: NormForm | None
    factor: float
    result: Expression


class MLPForm(NamedTuple):
    gate: Gate
    inner: tuple[LinearForm, ...]
    outer: LinearForm


class LayerForm:
    """Of a call with these arguments, until its `obstacle` is `CHANGED`.

    Attributes:
        refusal: Why the layer cannot be fused, if it cannot. It then has no halves.
        attention, mlp: None for a body that is called; `left_out` says why, by its name.
    """

    def __init__(
        self,
        layer: nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        angles: int | None,
        check: CheckProduct,
    ) -> None:
        self._layer, self._check = layer, check
        reading = Reading(layer, "forward", (), args, kwargs, is_idle)
        self._readings = [reading]
        self._given_up: list[Reading] = []  # their facts are checked too, since a change may remove the cause
        self.attention: AttentionForm | None = None
        self.mlp: MLPForm | None = None
        self.left_out: dict[str, str] = {}
        self.refusal = reading.refusal and f"its forward {reading.refusal}"
        if self.refusal:
            return
        try:
            self.second = self._half(reading.expression)
            self.first = self._half(self.second.x)
            if self.first.x is not INPUT or not any(each.pre or each.post for each in (self.first, self.second)):
                raise Unreadable
        except Unreadable:
            self.refusal = "it is not a mixer and an MLP, with RMS norms and residuals"
            return
        self.attention = self._body(self.first, lambda readings: self._attention(angles, readings))
        self.mlp = self._body(self.second, self._mlp)

    def obstacle(self) -> str | None:
        """`CHANGED` if the layer must be read again."""
        if any(each.modules_called(self._layer) is None for each in self._given_up):
            return CHANGED
        skipped = []
        for reading in self._readings:
            if (modules := reading.modules_called(self._layer)) is None:
                return CHANGED
            skipped += modules
        return self.refusal or obstacle_inside(skipped)

    def products(self) -> list[tuple[LinearForm, ...]]:
        return [each for body in (self.attention, self.mlp) if body for each in (body.inner, (body.outer,))]

    def _half(self, result: Any) -> Half:
        match result:
            case ("add", Expression() as first, Expression() as second):
                is_first_the_input = any(each is first for each in parts_of(second))
                x, delta = (first, second) if is_first_the_input else (second, first)
            case _:
                raise Unreadable
        match delta:  # Llama 4's experts give rows. A body that is called keeps this view, and no other needs it.
            case ("view", Expression() as rows, ("shape", like)) if like is x:
                delta = rows
        factor = 1.0
        match delta:
            case ("mul", Expression() as unscaled, int(factor) | float(factor)):
                delta = unscaled
        post = self._norm(delta)
        if post is not None:
            _, delta = module_call(delta)
        match delta:
            case ("part", 0, ("pair", ("call", *_) as body)) | ("getitem", ("call", *_) as body, 0):
                pass
            case _:
                body = delta
        match body:
            case ("call", ("object", nn.Module()), args, kwargs) if factor == 1 or post is None:
                normed = args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))
            case _:
                raise Unreadable
        pre = None if normed is x else self._norm(normed)
        if normed is not x and (pre is None or module_call(normed)[1] is not x):
            raise Unreadable
        if any(each[0] == "call" for each in parts_of(body[2:], [id(normed), id(x)])):  # it might be called twice
            raise Unreadable
        return Half(x, pre, normed, body, delta, post, float(factor), result)

    def _norm(self, expression: Any) -> NormForm | None:
        module, _ = module_call(expression)
        if module is None or module._modules:
            return None
        norm, reading = read_norm(module)
        if norm is None:
            self._given_up.append(reading)
        else:
            self._readings.append(reading)
            reading.skip(module)
        return norm

    def _body(self, half: Half, read: Callable[[list[Reading]], Any]) -> Any:
        readings: list[Reading] = []
        try:
            form = read(readings)
            self._check(form.inner)
            self._check([form.outer])
        except Unreadable as error:
            self._given_up += readings
            name = next((name for name, child in self._layer.named_modules() if child is half.body[1][1]), "")
            self.left_out[name] = f"uses {error}"
            return None
        self._readings += readings
        return form

    def _attention(self, angles: int | None, readings: list[Reading]) -> AttentionForm:
        if self.first.delta is self.first.body:
            raise Unreadable("one result, where transformers' attention has two")
        return read_attention(self.first.body, self.first.normed, angles, readings)

    def _mlp(self, readings: list[Reading]) -> MLPForm:
        module, _ = module_call(self.second.delta)
        if module is None:
            raise Unreadable("more than one argument or result")
        readings.append(reading := Reading(module, "forward", is_followed=lambda child: not looks_linear(child)))
        if (form := gated_form(reading.expression)) is None or not isinstance(form.down, nn.Module):
            raise Unreadable("another form than a gated MLP")
        reading.skip(module)
        inner, outer = tuple(read_linear(layer, reading) for layer in form.inner), read_linear(form.down, reading)
        if any(layer.base.out_features * len(inner) != 2 * outer.base.in_features for layer in inner):
            raise Unreadable("layers that do not fit each other")
        return MLPForm(form.gate, inner, outer)
