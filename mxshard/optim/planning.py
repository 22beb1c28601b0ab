"""What a step does to each parameter, checked before any is changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.optim.places import Place, place_of
from mxshard.optim.state import KINDS, check_state, kind_of, new_state
from mxshard.runtime.checks import check_same_shape, check_tensor
from mxshard.runtime.dispatch import CAPTURED_TOO_EARLY, is_capturing
from mxshard.weights.masters import local_part

_PARAMETERS = torch.float32, torch.bfloat16
_OF_PARAMETERS: Sequence[Callable[[Tensor], Any]] = Tensor.data_ptr, Tensor.numel, operator.attrgetter("dtype")
_OF_GRADIENTS: Sequence[Callable[[Tensor], Any]] = Tensor.get_device, Tensor.numel, operator.attrgetter("dtype")
_GRADIENT, _IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")


class Variant(NamedTuple):
    """What the parameters of one launch agree in."""

    device: torch.device
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    kind: str  # of the state


class Batch(NamedTuple):
    """Some of a step's parameters, by their numbers in it.

    A row has the addresses of the step count, the two moments and the remainder; the length; the place; and the group.
    """

    numbers: list[int]
    places: list[Place]
    rows: np.ndarray


class Step(NamedTuple):
    """The parameters that have a gradient."""

    params: list[Tensor]
    parts: list[Tensor]  # this rank's
    contiguous: list[Tensor]  # those, or copies of them
    grads: list[Tensor]  # this rank's parts, contiguous
    batches: dict[Variant, Batch]


class _Checked(NamedTuple):
    variant: Variant
    place: Place
    row: tuple[int, ...]


def name_of(group: int, index: int) -> str:
    return f"parameter {index} of group {group}"


class Planner:
    """It reads little of each parameter at every step, and checks one again only if that has changed.

    The host's time goes into those readings, so their loops are left to `map`.

    Attributes:
        flat_starts: Where each of ZeroOptimizer's flat masters starts in its parameter.
    """

    def __init__(self) -> None:
        self.flat_starts: dict[Tensor, int] = {}
        self._readings: list[list[Any]] = []
        self._batches: dict[Variant, Batch] = {}
        self._checked: dict[int, tuple[Any, _Checked]] = {}  # by a parameter's identity, after its readings

    def plan(self, groups: Sequence[dict[str, Any]], states: dict[Tensor, Any]) -> Step:
        """It makes the state of a parameter that has none."""
        params, grads, positions = _with_gradients(groups)
        parts = _local_parts(params)
        if any(map(operator.is_not, parts, params)):
            grads = list(map(_local_gradient, params, grads))
        if any(are_sparse := list(map(_IS_SPARSE, grads))):
            name = name_of(*positions[are_sparse.index(True)])
            raise TypeError(f"{name} has a sparse gradient; pass its embedding sparse=False")
        grads = list(map(Tensor.contiguous, grads))
        own_states = list(map(states.__getitem__, params))
        if not all(own_states):
            for (group, index), param, state in zip(positions, params, own_states, strict=True):
                state.update(state or _first_state(name_of(group, index), param, groups[group]["state"]))
        readings: list[list[Any]] = [positions, list(map(id, params))]
        readings += [list(map(reading, parts)) for reading in _OF_PARAMETERS]
        readings += [list(map(reading, grads)) for reading in _OF_GRADIENTS]
        readings.append(list(map(bool, map(Tensor.data_ptr, grads))))
        of_states = [list(chain(*own_states)), _addresses(chain(*map(dict.values, own_states)))]
        if readings + of_states != self._readings:
            of_each = [(list(state), _addresses(state.values())) for state in own_states]
            self._batches = self._divide(params, grads, states, [*readings, of_each])
            self._readings = readings + of_states
        return Step(params, parts, list(map(Tensor.contiguous, parts)), grads, self._batches)

    def _divide(
        self, params: list[Tensor], grads: list[Tensor], states: dict[Tensor, Any], readings: list[list[Any]]
    ) -> dict[Variant, Batch]:
        members: dict[Variant, list[tuple[int, Place, tuple[int, ...]]]] = {}
        owners: dict[int, Tensor] = {}
        for number, (param, grad, reading) in enumerate(zip(params, grads, zip(*readings, strict=True), strict=True)):
            position, part = reading[0], local_part(param)
            if id(param) not in self._checked or self._checked[id(param)][0] != reading:
                self._checked[id(param)] = reading, self._check(name_of(*position), param, grad, states[param])
            identity = part.data_ptr() if part.numel() else -id(param)
            if identity not in owners:
                owners[identity] = param
                variant, place, row = self._checked[id(param)][1]
                members.setdefault(variant, []).append((number, place, (*row, position[0])))
            elif owners[identity] is not param:
                raise ValueError(
                    f"{name_of(*position)} is in the memory of another; tie them by assigning the parameter itself "
                    "(b.weight = a.weight), and not its .data"
                )
        batches = {}
        for variant, found in members.items():
            numbers, places, rows = map(list, zip(*found, strict=True))
            batches[variant] = Batch(numbers, places, np.array(rows, dtype=np.int64))
        return batches

    def _check(self, name: str, param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> _Checked:
        part, kind = local_part(param), kind_of(state)
        check_tensor(name, part, _PARAMETERS, contiguous=False)
        check_tensor(f"the gradient of {name}", grad, device=part.device)
        check_same_shape(f"the gradient of {name}", grad, part)
        check_state(name, part, state)
        place = place_of(name, param) if isinstance(param, DTensor) else Place(self.flat_starts.get(param, 0))
        keys = "step", *KINDS[kind], "remainder"
        addresses = [local_part(state[key]).data_ptr() if key in state else 0 for key in keys]
        return _Checked(Variant(part.device, part.dtype, grad.dtype, kind), place, (*addresses, part.numel(), *place))


def _with_gradients(groups: Sequence[dict[str, Any]]) -> tuple[list[Tensor], list[Tensor], list[tuple[int, int]]]:
    """The parameters that have one, those gradients, and each one's group and index in it."""
    params: list[Tensor] = []
    grads: list[Tensor] = []
    positions: list[tuple[int, int]] = []
    for number, group in enumerate(groups):
        found = list(map(_GRADIENT, group["params"]))
        is_used = list(map(operator.is_not, found, repeat(None)))
        params += compress(group["params"], is_used)
        grads += compress(found, is_used)
        positions += zip(repeat(number), compress(range(len(found)), is_used))
    return params, grads, positions


def _local_parts(tensors: list[Tensor]) -> list[Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, _local_parts(list(tensors))))


def _local_gradient(param: Any, grad: Any) -> Tensor:
    """A gradient may lie otherwise than its parameter, as the partial sums of sequence parallelism do."""
    if not hasattr(param, "_local_tensor"):
        return grad
    if grad._spec.placements == param._spec.placements:
        return grad._local_tensor
    return torch.ops._c10d_functional.wait_tensor(local_part(grad.redistribute(placements=param.placements)))


def _first_state(name: str, param: Tensor, kind: str) -> dict[str, Tensor]:
    check_tensor(name, local_part(param), _PARAMETERS, contiguous=False)
    if is_capturing():
        raise RuntimeError(CAPTURED_TOO_EARLY)
    return new_state(param, kind)
