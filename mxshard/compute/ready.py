"""Weights that leave FSDP2's gather as the GEMM reads them, so that a layer launches nothing for its weight.

This only saves time. A product that finds nothing ready shifts its weight itself, to the same bytes. And weights that
only fused layers have ever read are not decoded at all, until something else touches one.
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
_hooks_of_saved_tensors = torch._C._autograd._top_saved_tensors_default_hooks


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


class _Undecoded(WatchedParameter):
    """It has no memory. Any use but that of a fused layer, which turns this method off, decodes it first."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        decode_deferred()
        return func(*args, **(kwargs or {}))


WATCHED = WatchedParameter, _Undecoded
_deferring: weakref.WeakSet[ReadyWeights] = weakref.WeakSet()


def decode_deferred() -> None:
    """Gives all gathered weights their values."""
    for group in list(_deferring):
        group.decode()


def decode_for_the_compiler() -> None:
    """Called from compiled code, it runs once, while that is traced. Any later layer may then share the graph."""
    ReadyWeights.has_compiled = True
    decode_deferred()


# What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler.
decode_for_the_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def version_of(weight: Tensor) -> int:
    behind_data = weight._behind_data if type(weight) in WATCHED else None  # type: ignore[attr-defined]
    return weight._version if behind_data is None else weight._version + behind_data._version


class _Gathered(NamedTuple):
    """Lies on an unsharded weight."""

    group: ReadyWeights
    number: int
    first_version: int


class ReadyWeights:
    """Those of one group. A gather prepares the products that were asked for after the last such gather.

    Each is handed out once, and the next gather of any group drops the rest, so at most one group's are in memory.

    Args:
        are_fused: Whether fused layers multiply all of the weights, whose decoding may then be deferred.
    """

    has_compiled: ClassVar[bool] = False
    _latest: ClassVar[Callable[[], ReadyWeights | None]] = lambda: None

    def __init__(self, unpacker: Unpacker, weights: Sequence[Tensor], are_fused: bool) -> None:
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
        are_all_ready = sum(map(len, unpacker.products)) == len(weights)
        are_decoded = all(type(weight) is WatchedParameter for weight in weights)
        # Once their values have been read, a view of them may be anywhere. So they are never deferred again.
        self._are_unread = are_fused and are_all_ready and are_decoded
        self._weights = [weakref.ref(weight) for weight in weights]
        self._write_values: Callable[[], None] | None = None

    @property
    def may_defer(self) -> bool:
        return self._are_unread and not self.has_compiled

    def defer(self, write_values: Callable[[], None]) -> None:
        """After a gather that wrote no values. `write_values` holds its packets until `end_deferral`."""
        self._write_values = write_values

    def watch(self) -> None:
        """Before a pass, once FSDP2 has put the weights in their modules."""
        if self._write_values is not None:
            _deferring.add(self)
            self._set_class(_Undecoded)

    def end_deferral(self) -> None:
        if self._write_values is not None:
            self._write_values = None
            _deferring.discard(self)
            self._set_class(WatchedParameter)

    def decode(self) -> None:
        self._are_unread = False
        if (write_values := self._write_values) is not None:
            self.end_deferral()
            write_values()

    def _set_class(self, kind: type) -> None:
        for weight in self._weights:
            weight().__class__ = kind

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
            self.decode()
            return None
        if self._are_unread and _hooks_of_saved_tensors(True) is not None:  # they are handed views of the weights
            self.decode()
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
    if is_prepared:
        return bounds, functools.partial(group.take, products.index(numbers))
    for each in found:
        each.group.decode()
    return bounds, None
