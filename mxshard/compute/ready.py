"""Weights that leave FSDP2's gather as the GEMM reads them, so that a layer launches nothing for its weight.

This only saves time. A product that finds nothing ready shifts its weight itself, to the same bytes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from mxshard.sharded.unpack import Unpacker
from mxshard.tensors.operands import E4M3

_GATHERED = "_mxshard_gathered"


class WatchedParameter(nn.Parameter):
    """A decoded weight whose version also counts the writes through `.data`, which autograd's must not."""

    _behind_data: Tensor | None = None

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.detach()
        if self._behind_data is None:
            self._behind_data = Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return self._behind_data.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        vars(self).pop(_GATHERED, None)
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


def version_of(weight: Tensor) -> int:
    behind_data = weight._behind_data if type(weight) is WatchedParameter else None
    return weight._version if behind_data is None else weight._version + behind_data._version


class _Gathered(NamedTuple):
    """Lies on an unsharded weight."""

    group: ReadyWeights
    number: int
    first_version: int


class ReadyWeights:
    """Those of one group. A gather prepares the products that were asked for after the last such gather.

    Each is handed out once, and the next gather of any group drops the rest, so at most one group's are in memory.
    """

    _latest: ClassVar[Callable[[], ReadyWeights | None]] = lambda: None

    def __init__(self, unpacker: Unpacker, weights: Sequence[Tensor]) -> None:
        self.unpacker = unpacker
        # A bit for each product. The first gathers prepare all, so that the first step compiles no kernel of its own.
        self._wanted = [(1 << len(unpacker.products)) - 1] * 2  # by the dimension that is summed over
        self._ready = 0
        self._summed_dim: int | None = None  # of the gather, while it is the latest
        self._codes: Any = None
        for index, weight in enumerate(weights):
            vars(weight)[_GATHERED] = _Gathered(self, index, version_of(weight))
            if type(weight) is nn.Parameter:
                weight.__class__ = WatchedParameter

    def begin_gather(self, in_backward: bool, device: torch.device) -> tuple[Tensor | None, int, int]:
        """What the unpacker is to prepare: the memory for it, a bit for each product, and the summed dimension."""
        if (latest := ReadyWeights._latest()) is not None:
            latest._summed_dim = latest._codes = None
        ReadyWeights._latest = weakref.ref(self)
        self._summed_dim = summed_dim = int(not in_backward)
        self._ready, self._wanted[summed_dim] = self._wanted[summed_dim], 0
        if not self.unpacker.products:
            return None, 0, summed_dim
        # There is memory even if nothing is wanted. None would take another launch, which a CUDA graph cannot prepare.
        codes = torch.empty(self.unpacker.ready_size if self._ready else 1, dtype=E4M3, device=device)
        self._codes = codes if self._ready else None
        return codes, self._ready, summed_dim

    def take(self, number: int, summed_dim: int) -> tuple[Tensor, Tensor] | None:
        if summed_dim != self._summed_dim:
            return None
        self._wanted[summed_dim] |= (bit := 1 << number)
        if not self._ready & bit:
            return None
        codes, self._ready = self._codes, self._ready ^ bit
        if not self._ready:
            self._codes = None
        return self.unpacker.ready_operand(codes, number, summed_dim)


def gathered_weights(weights: Sequence[Tensor]) -> tuple[list[Tensor] | None, Any]:
    """A bound on each weight's magnitudes, and the `take` of their product; None for what the gather cannot give.

    It gives neither for a weight that has ever been written to.
    """
    found: list[Any] = [vars(weight).get(_GATHERED) for weight in weights]
    if [each and each.first_version for each in found] != list(map(version_of, weights)):
        return None, None
    group, numbers = found[0].group, tuple(each.number for each in found)
    bounds, products = [each.group.unpacker.bounds[each.number] for each in found], group.unpacker.products
    is_prepared = all(each.group is group for each in found) and numbers in products
    return bounds, functools.partial(group.take, products.index(numbers)) if is_prepared else None
