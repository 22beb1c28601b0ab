"""Weights that leave FSDP2's gather as the GEMM reads them, so that a layer launches nothing for its weight.

This only saves time. A product that finds nothing ready shifts its weight itself, to the same bytes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from mxshard.compute.watching import GATHERED, Deferral, WatchedParameter, version_of
from mxshard.runtime.dispatch import are_saved_tensors_hooked
from mxshard.sharded.unpack import Unpacker
from mxshard.tensors.operands import E4M3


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

    def __init__(self, unpacker: Unpacker, weights: Sequence[Tensor], layers: Collection[nn.Module]) -> None:
        """`layers` are as for a `Deferral`."""
        self.unpacker = unpacker
        # A bit for each product. The first gathers prepare all, so that the first step compiles no kernel of its own.
        self._wanted = [(1 << len(unpacker.products)) - 1] * 2  # by the dimension that is summed over
        self._ready = 0
        self._summed_dim: int | None = None  # of the gather, while it is the latest
        self._codes: Any = None
        for index, weight in enumerate(weights):
            vars(weight)[GATHERED] = _Gathered(self, index, version_of(weight))
            if type(weight) is nn.Parameter:
                weight.__class__ = WatchedParameter
        are_all_ready = sum(map(len, unpacker.products)) == len(weights)
        self.deferral = Deferral(weights, layers if are_all_ready else ())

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
        bit = 1 << number
        is_this_gather = summed_dim == self._summed_dim
        if is_this_gather:
            self._wanted[summed_dim] |= bit
        if not (is_this_gather and self._ready & bit):
            self.deferral.need_values()
            return None
        if are_saved_tensors_hooked():  # they are handed views of the weights
            self.deferral.need_values()
        codes, self._ready = self._codes, self._ready ^ bit
        if not self._ready:
            self._codes = None
        return self.unpacker.ready_operand(codes, number, summed_dim)


def gathered_weights(weights: Sequence[Tensor]) -> tuple[list[Tensor] | None, Any]:
    """A bound on each weight's magnitudes, and the `take` of their product; None for what the gather cannot give.

    It gives neither for a weight that has ever been written to.
    """
    found: list[Any] = [vars(weight).get(GATHERED) for weight in weights]
    if [each and each.first_version for each in found] != list(map(version_of, weights)):
        return None, None
    group, numbers = found[0].group, tuple(each.number for each in found)
    bounds, products = [each.group.unpacker.bounds[each.number] for each in found], group.unpacker.products
    is_prepared = all(each.group is group for each in found) and numbers in products
    if is_prepared:
        return bounds, functools.partial(group.take, products.index(numbers))
    for each in found:
        each.group.deferral.give_up()
    return bounds, None
