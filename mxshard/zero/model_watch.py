"""Notices that the model, or the optimizer's groups, no longer hold the parameters that the masters came from."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from mxshard.policy.selection import Weight, weights_of
from mxshard.weights.byte_backed import UNFROZEN, ByteBacked

CARRY_OVER = "To keep full precision, pass the old one's full_state_dict() to the new one's load_full_state_dict()."
_REBUILD = "Change the model before building ZeroOptimizer, or build a new one."
_FORM = operator.attrgetter("shape", "dtype", "device")
_IS_TRAINABLE = operator.attrgetter("requires_grad")


class ModelWatch:
    def __init__(self, model: nn.Module, weights: Sequence[Weight], groups: Sequence[dict[str, Any]]) -> None:
        self._model, self.weights = model, weights
        self._params = [weight.param for weight in weights]
        self._forms = list(map(_FORM, self._params))
        self._listed = _listed(groups)
        listed = set(map(id, self._listed))
        self._frozen = [each for each in weights if id(each.param) in listed and not each.param.requires_grad]
        self._held_as_bytes = {name: p for name, p, _ in weights if isinstance(p, ByteBacked) and p.encoding.is_frozen}
        self._remember_the_tree()

    def fault(self, groups: Sequence[dict[str, Any]]) -> str | None:
        """Why the optimizer cannot step, if it cannot. It is asked at every step, so the loops are left to `map`."""
        if not _same_objects(_listed(groups), self._listed):
            return (
                "the parameters in optimizer.param_groups were replaced, as deepspeed.initialize does. ZeroOptimizer "
                "shards the optimizer itself: use it without that wrapper, or give the wrapper a plain optimizer."
            )
        if any(map(_IS_TRAINABLE, self._held_as_bytes.values())):
            return next(f"{name} {UNFROZEN}" for name, param in self._held_as_bytes.items() if param.requires_grad)
        for name, param, _ in self._frozen:
            if param.requires_grad:
                return f"{name} was frozen when the optimizer was built; build a new one. {CARRY_OVER}"
        return self.model_fault()

    def model_fault(self) -> str | None:
        if not _same_objects(self._children(), self._tree):
            if fault := self._find_a_replaced_parameter():
                return fault
            self._remember_the_tree()  # a wrapper, such as that of activation checkpointing, changes no parameter
        if (forms := list(map(_FORM, self._params))) != self._forms:
            for weight, now, before in zip(self.weights, forms, self._forms, strict=True):
                if now != before:
                    return f"{weight.name} was {_describe(*before)} and is now {_describe(*now)}. {_REBUILD}"
        return None

    def replaced(self) -> list[str]:
        """The parameters that have left the model."""
        ids = {id(weight.param) for weight in weights_of(self._model)}
        return [name for name, param, _ in self.weights if id(param) not in ids]

    def _remember_the_tree(self) -> None:
        self._tables = [table for module in self._model.modules() for table in (module._modules, module._parameters)]
        self._tree = self._children()

    def _children(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), self._tables)))

    def _find_a_replaced_parameter(self) -> str | None:
        if replaced := self.replaced():
            return (
                f"{replaced[0]} was replaced or removed, as by load_state_dict(assign=True) or a new head, so its "
                f"master trains nothing. {_REBUILD}"
            )
        known = set(map(id, self._params))
        for name, param, _ in weights_of(self._model):
            if id(param) not in known and param.requires_grad and param.numel() and param.is_floating_point():
                return f"{name} was added to the model, and its gradient would not be averaged. {_REBUILD}"
        return None


def _listed(groups: Sequence[dict[str, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def _same_objects(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _describe(shape: Sequence[int], dtype: Any, device: Any) -> str:
    return f"{tuple(shape)} {dtype} on {device}"
