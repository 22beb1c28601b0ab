"""What a `Reading` finds that a method computes, and how to compute a part of that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Expression(tuple[Any, ...]):
    """A name of `OPERATIONS` and its arguments, with their defaults filled in. Or else one of these:

    ("input",), ("argument", key): The method's first argument, and any other one.
    ("tensor", owner's attribute names..., name), ("object", value): What it reads.
    ("call", callee, args, kwargs): A call that was not followed.
    ("part", index, whole): Of a "chunk", or of a "pair" that was unpacked.
    """


def _sizes(input: Any, *sizes: Any) -> tuple[Any, ...]:
    return input, *sizes


def _alone(input: Any) -> tuple[Any, ...]:
    return (input,)


def _pair(input: Any, other: Any) -> tuple[Any, ...]:
    return input, other


OPERATIONS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "linear": lambda input, weight, bias=None: (input, weight, bias),
    "silu": lambda input, inplace=False: (input, inplace),
    "gelu": lambda input, approximate="none": (input, approximate),
    "clamp": lambda input, min=None, max=None: (input, min, max),
    "chunk": lambda input, chunks, dim=0: (input, chunks, dim),
    "cat": lambda tensors, dim=0: (tensors, dim),
    "mean": lambda input, dim, keepdim=False: (input, dim, keepdim),
    "pow": lambda input, exponent: (input, exponent),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (input, normalized_shape, weight, eps),
    "to": lambda input, dtype: (input, dtype),
    "transpose": lambda input, dim0, dim1: (input, dim0, dim1),
    "unsqueeze": lambda input, dim: (input, dim),
    **dict.fromkeys(["view", "reshape"], _sizes),
    **dict.fromkeys(["sigmoid", "rsqrt", "square", "neg", "float", "contiguous", "shape", "dtype", "pair"], _alone),
    **dict.fromkeys(["mul", "add", "sub", "floordiv", "getitem", "type_as", "attribute"], _pair),
}


def _unpacked(value: Any) -> tuple[Any, Any]:
    first, second = value
    return first, second


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in OPERATIONS if hasattr(Tensor, name)},
    **{name: getattr(operator, name) for name in ("mul", "add", "sub", "neg", "floordiv", "getitem")},
    **{name: getattr(F, name) for name in ("linear", "silu", "rms_norm")},
    **{name: operator.attrgetter(name) for name in ("shape", "dtype")},
    "gelu": lambda input, approximate: F.gelu(input, approximate=approximate),
    "cat": torch.cat,
    "attribute": getattr,
    "pair": _unpacked,
    "part": lambda index, whole: whole[index],
    "call": lambda callee, args, kwargs: callee(*args, **kwargs),
}


def parts_of(value: Any, without: Collection[int] = ()) -> list[Expression]:
    """Every expression in a value, once each. Those whose `id` is in `without` are neither listed nor entered."""
    found: dict[int, Expression] = {}

    def enter(value: Any) -> None:
        if id(value) not in found and id(value) not in without:
            if isinstance(value, Expression):
                found[id(value)] = value
            for each in _inside(value):
                enter(each)

    enter(value)
    return list(found.values())


def _inside(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, (tuple, list)) and value[:1] != ("object",):
        yield from value


class Evaluation:
    """Computes expressions of one call, each once. `known` has values by the `id` of their expression."""

    def __init__(self, arguments: Any, known: dict[int, Any], owner: Any = None) -> None:
        """`owner` is the module whose tensors the expressions read."""
        self.arguments, self.known, self.owner = arguments, known, owner

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is Expression:
            if id(value) not in self.known:
                self.known[id(value)] = self._computed(*value)
            return self.known[id(value)]
        if kind is tuple or kind is list:
            return kind(map(self, value))
        if kind is dict:
            return {key: self(each) for key, each in value.items()}
        return slice(self(value.start), self(value.stop), self(value.step)) if kind is slice else value

    def _computed(self, name: str, *operands: Any) -> Any:
        if name == "argument":
            return self.arguments[operands[0]]
        if name == "object":
            return operands[0]
        if name == "tensor":
            return operator.attrgetter(".".join(operands))(self.owner)
        return _FUNCTIONS[name](*map(self, operands))
