"""Whether the model still holds the parameters that the masters came from."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from mxshard.policy.selection import Weight, weights_of

_REBUILD = "Change the model before building ZeroOptimizer, or build a new one, which takes the masters over."
form_of = operator.attrgetter("shape", "dtype", "device")


class Structure:
    def __init__(self, model: nn.Module, weights: Sequence[Weight]) -> None:
        self._model, self.weights = model, weights
        self._params = [weight.param for weight in weights]
        self._forms = list(map(form_of, self._params))
        self._remember_the_tree()

    def fault(self) -> str | None:
        """It is asked at every step, so the loops are left to `map`."""
        if not are_the_same(self._children(), self._tree):
            if fault := self.replacement() or self._addition():
                return fault
            self._remember_the_tree()  # a wrapper, such as that of activation checkpointing, changes no parameter
        if (forms := list(map(form_of, self._params))) != self._forms:
            for weight, now, before in zip(self.weights, forms, self._forms, strict=True):
                if now != before:
                    return f"{weight.name} was {_describe(*before)} and is now {_describe(*now)}. {_REBUILD}"
        return None

    def replacement(self) -> str | None:
        present = set(map(id, self._model.parameters()))
        for name, param, _ in self.weights:
            if id(param) not in present:
                return (
                    f"{name} was replaced or removed, as by load_state_dict(assign=True) or a new head, so its "
                    f"master trains nothing. {_REBUILD}"
                )
        return None

    def _addition(self) -> str | None:
        known = set(map(id, self._params))
        for name, param, _ in weights_of(self._model):
            if id(param) not in known and param.requires_grad and param.numel() and param.is_floating_point():
                return f"{name} was added to the model, and its gradient would not be averaged. {_REBUILD}"
        return None

    def _remember_the_tree(self) -> None:
        self._tables = [table for module in self._model.modules() for table in (module._modules, module._parameters)]
        self._tree = self._children()

    def _children(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), self._tables)))


def are_the_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _describe(shape: Sequence[int], dtype: Any, device: Any) -> str:
    return f"{tuple(shape)} {dtype} on {device}"
