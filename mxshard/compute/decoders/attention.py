"""Recognizes transformers' usual attention: q, k and v, any norms and the rotation, the interface, a product."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import nn

from mxshard.compute.decoders.linears import LinearForm, looks_linear, read_linear
from mxshard.compute.decoders.norms import SMOOTH, NormForm, agree, random_values, read_norm
from mxshard.compute.expressions import Evaluation, Expression, parts_of
from mxshard.compute.reading import INPUT, Reading, Unreadable
from mxshard.compute.recognition import module_call
from mxshard.formats.layers import Heads
from mxshard.tensors.activations import rotated

ANGLES = "position_embeddings"
_MOVES = {"view", "reshape", "unsqueeze", "cat", "chunk", "part", "pair", "shape"}
_OTHERWISE = "queries, keys or values that are computed otherwise"


class AttentionForm(NamedTuple):
    """`qkv` and `attended` are the expressions of the first node's results, and of the second one's input."""

    module: nn.Module
    inner: tuple[LinearForm, ...]
    q_norm: NormForm | None
    k_norm: NormForm | None
    heads: Heads
    qkv: tuple[Expression, ...]
    attended: Expression
    outer: LinearForm


def is_idle(module: nn.Module) -> bool:
    """Modules that mostly do nothing, which reading their code then shows."""
    return type(module) in (nn.Dropout, nn.Identity)


def read_attention(call: Expression, x: Expression, angles: int | None, readings: list[Reading]) -> AttentionForm:
    """Of a layer's call of its mixer on `x`. It adds to `readings`, and raises `Unreadable` for any other mixer.

    `angles` is the width of the cosines. Until a call has shown it, the heads are not checked.
    """
    _, (_, module), args, kwargs = call
    if any(each[0] != "argument" for each in parts_of((args, kwargs), [id(x)])):
        raise Unreadable("arguments that the layer computes")
    args = tuple(INPUT if each is x else each for each in args)
    kwargs = {key: INPUT if each is x else each for key, each in kwargs.items()}
    readings.append(reading := Reading(module, "forward", (), args, kwargs, is_idle))
    if reading.refusal:
        raise Unreadable(reading.used)
    reading.skip(module)
    match reading.expression:
        case (Expression() as result, None | ("part", 1, ("pair", ("call", ("call", *_), *_)))):
            outer, attended = module_call(result)
        case _:
            raise Unreadable("other results than an output and its weights")
    if outer is None:
        raise Unreadable("an output that is not a linear layer's")
    qkv = _inputs_of_the_interface(attended)
    shapes = [id(each) for each in parts_of(attended) if each == ("shape", INPUT)]
    if any(each is INPUT for each in parts_of(attended, [*map(id, qkv), *shapes])):
        raise Unreadable("its input for more than queries, keys and values")
    layers, norms = zip(*(_modules_in(each, readings) for each in qkv), strict=True)
    if norms[2] is not None or len({*layers}) == 2:
        raise Unreadable(_OTHERWISE)
    inner = tuple(read_linear(layer, reading) for layer in dict.fromkeys(layers))
    unchecked = Heads(0, 0, 0, 0, 0)
    form = AttentionForm(module, inner, norms[0], norms[1], unchecked, qkv, attended, read_linear(outer, reading))
    if angles is None:
        return form
    if not angles:
        raise Unreadable("angles that are learned, or not one row for each position")
    try:
        return form._replace(heads=_checked_heads(form, [*dict.fromkeys(layers)], angles))
    except (RuntimeError, TypeError, ValueError, IndexError, KeyError) as error:  # the formula does not fit its shapes
        raise Unreadable(_OTHERWISE) from error


def _inputs_of_the_interface(attended: Any) -> tuple[Expression, ...]:
    """Keys and values may pass through a cache first."""
    calls = [each for each in parts_of(attended) if each[0] == "call" and each[1][0] == "call"]
    match calls:
        case [(_, _, (_, q, ("part", 0, ("pair", ("call", _, (k, v, *_), _)) as cached), ("part", 1, same), *_), _)]:
            if same is cached:
                return q, k, v
        case [(_, _, (_, Expression() as q, Expression() as k, Expression() as v, *_), _)]:
            return q, k, v
    raise Unreadable("no single call of transformers' attention interface")


def _modules_in(expression: Expression, readings: list[Reading]) -> tuple[nn.Module, NormForm | None]:
    """The linear layer and any norm of q, k or v. What else they pass through must not depend on values or lengths."""
    layers, norms = [], []
    for part in parts_of(expression):
        module, x = module_call(part)
        if module is None:
            if not _is_the_same_at_any_length(part):
                raise Unreadable(_OTHERWISE)
        elif looks_linear(module) and x is INPUT:
            layers.append(module)
        else:
            norm, reading = read_norm(module)
            readings.append(reading)
            if norm is None:
                raise Unreadable(f"a {type(module).__name__} on queries, keys or values")
            reading.skip(module)
            norms.append(norm)
    if len(layers) != 1 or len(norms) > 1:
        raise Unreadable(_OTHERWISE)
    return layers[0], norms[0] if norms else None


def _is_the_same_at_any_length(part: Expression) -> bool:
    match part:
        case ("getitem", ("shape", _), _) | ("transpose", _, 1, 2):
            return True
        case ("getitem", _, (first, slice())):
            return first is ...
        case ("floordiv", ("getitem", ("shape", _), -1), int()):
            return True
        case ("argument", key):
            return key == ANGLES
    return part[0] in SMOOTH or part[0] in _MOVES


def _checked_heads(form: AttentionForm, layers: list[nn.Module], angles: int) -> Heads:
    """Computes q, k and v by the module's own operations, on random values, and finds the `Heads` that agree."""
    sequences, length = 2, 5
    widths = [each.base.out_features for each in form.inner]
    joined = random_values(sequences, length, sum(widths))
    cos, sin = (random_values(sequences, length, angles, seed=seed) for seed in (1, 2))
    norms = form.q_norm, form.k_norm
    gains = {norm.module: random_values(norm.width, seed=3 + index) for index, norm in enumerate(norms) if norm}
    stand_ins: dict[nn.Module, Any] = {
        norm.module: functools.partial(norm.computed, weight=gains[norm.module]) for norm in norms if norm
    }
    for layer, part in zip(layers, joined.split(widths, 2), strict=True):
        stand_ins[layer] = lambda _, part=part: part.contiguous()
    known = {id(each[1]): stand_ins[each[1][1]] for each in parts_of(form.qkv) if each[0] == "call"}
    known[id(INPUT)] = random_values(sequences, length, form.inner[0].base.in_features, seed=5)
    with torch.autocast("cpu", enabled=False):
        found = Evaluation({ANGLES: (cos, sin)}, known)(form.qkv)
    (_, queries, _, size), keys = found[0].shape, found[1].shape[1]
    q_norm, k_norm = (None if norm is None else norm.numbers for norm in norms)
    q_weight, k_weight = (None if norm is None else gains[norm.module] for norm in norms)
    norms_span_all = any(norm and norm.width != size for norm in norms)
    for turned in (angles, 2 * angles):
        heads = Heads(queries, keys, size, turned, angles, q_norm, k_norm, norms_span_all)
        if turned <= size and turned % 2 == 0:
            expected = rotated(joined.flatten(0, 1), q_weight, k_weight, cos.flatten(0, 1), sin.flatten(0, 1), heads)
            if all(agree(a.transpose(1, 2).flatten(0, 1), b) for a, b in zip(found, expected, strict=True)):
                return heads
    raise Unreadable("another rotation")
