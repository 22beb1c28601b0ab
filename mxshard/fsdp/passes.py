"""When seam scales are exchanged: once in a pass, and again whenever the masters may have changed.

Every rule here depends only on events that all ranks see, since a collective that one rank alone starts would hang.
A change that no rule foresees is caught by the cast itself, which says so in the status byte of its packet.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mxshard.fsdp.private.groups import watch_passes
from mxshard.fsdp.seams import GroupCast, exchange_seams
from mxshard.fsdp.statuses import LateStatuses
from mxshard.runtime.comm import Comm
from mxshard.runtime.dispatch import CAPTURED_TOO_EARLY, is_capturing
from mxshard.runtime.step_hooks import before_any_step, parameter_ids
from mxshard.sharded.exchange import BAD_FROZEN_WEIGHT, BAD_MASTER, STALE_SEAMS
from mxshard.weights.starts.preparing import Starts
from mxshard.weights.unit import Unit

# Reading a status makes the host wait for the gather. On a GPU, only the first passes do so. They also
# notice changes that move no scale yet, so a model that makes them in every pass is found out in time.
_PASSES_THAT_WAIT = 2
_WAITING_DEVICES = {"cpu"}

_CHANGED = "Masters were changed inside a forward or backward pass, after their seam scales had been exchanged"
_FAULT_IN_A_GRAPH = "mxshard: a rank changed its masters inside a pass, or cannot cast them; an eager step says which"
_FAULTS = {BAD_MASTER: "could not cast their masters", BAD_FROZEN_WEIGHT: "unfroze or replaced a frozen weight"}


class Passes:
    def __init__(self) -> None:
        self._casts: list[GroupCast] = []
        self._scope: list[GroupCast] = []  # those under the outermost module of the latest forward pass
        self._scopes: dict[tuple[nn.Module, ...], list[GroupCast]] = {}
        self._begun: Counter[tuple[nn.Module, ...]] = Counter()  # blocks that are their own roots each have passes
        self._is_early, self._backward_seen = True, False
        self._late = LateStatuses()
        self._starts: dict[tuple[Unit, ...], Starts] = {}  # for each scope, and each device of its masters
        self._fault: Exception | None = None  # what was wrong with this rank's masters

    def attach(self, model: nn.Module, units: Mapping[GroupCast, Unit], check_values: Callable[[], None]) -> None:
        """`check_values` is collective. It runs before the first pass that may train, by when weights are loaded."""
        self._model, self._units, self._casts = model, units, list(units)
        self._check_values: Callable[[], None] | None = check_values
        self._stop_watching = watch_passes(model, self._begin_forward, self._sample_masters)
        self._remove_hook = before_any_step(self._before_step)

    def detach(self) -> None:
        self._stop_watching()
        self._remove_hook()

    def exchange_at_every_gather(self) -> None:
        for cast in self._casts:
            cast.exchanges_at_every_gather = True

    def cast(self, cast: GroupCast, packet: Tensor) -> None:
        """Fills the packet. With unsound masters this rank still sends it, so that all ranks come to raise."""
        may_be_stale = True
        if len(cast.agreed):
            if cast.exchanges_at_every_gather or not cast.group.is_in_a_pass:
                exchange_seams([cast])
                may_be_stale = False
            elif not cast.has_current_seams:
                exchange_seams(self._due_with(cast), notice_any_change=self._is_early)
        try:
            cast.cast(packet, may_be_stale=may_be_stale)
        except (TypeError, ValueError) as fault:
            if cast.comm.size == 1:
                raise
            self._fault = fault

    def report_frozen(self, fault: Exception, comm: Comm, packet: Tensor) -> None:
        """Sets a bit in a filled packet's status, so that all ranks come to raise."""
        if comm.size == 1:
            raise fault
        self._fault = fault
        packet[:1].bitwise_or_(BAD_FROZEN_WEIGHT)

    def accepts(self, comm: Comm, packets: Tensor) -> bool:
        """False if the gather must be made again."""
        if comm.size == 1:
            return True
        statuses = packets[:, 0]
        if is_capturing():  # no host reads a replay's statuses
            torch._assert_async(statuses.amax() == 0, _FAULT_IN_A_GRAPH)
            return True
        if not (packets.device.type in _WAITING_DEVICES or self._is_early):
            self._late.add(statuses)
            return True
        if not self._has_stale_seams(statuses.tolist()):
            return True
        for other in self._casts:
            other.exchanges_at_every_gather |= other.comm.group is comm.group
        warnings.warn(f"{_CHANGED}. From now on they are exchanged at every gather, which is slower.", stacklevel=1)
        return False

    def end_backward(self, unit: Unit, casts: Iterable[GroupCast]) -> None:
        """An optimizer may step on a group as soon as its gradients are reduced."""
        for cast in casts:
            cast.has_current_seams = False
        for starts in self._starts.values():
            starts.prepare(unit)
        if not self._backward_seen:
            self._backward_seen = True
            self._late.fetch()

    def _due_with(self, cast: GroupCast) -> list[GroupCast]:
        return [
            other
            for other in (self._scope if cast in self._scope else [cast])
            if len(other.agreed)
            and not (other.has_current_seams or other.exchanges_at_every_gather)
            and other.comm.group is cast.comm.group
            and other.recipe == cast.recipe
        ]

    def _begin_forward(self, outermost: tuple[nn.Module, ...]) -> None:
        self._check_late_statuses()
        self._late.fetch()
        check_values = self._check_values if torch.is_grad_enabled() else None
        if is_capturing() and (check_values is not None or not self._begun[outermost]):
            raise RuntimeError(CAPTURED_TOO_EARLY)
        if check_values is not None:
            check_values()
            self._check_values = None
        self._begun[outermost] += 1
        self._is_early = self._begun[outermost] <= _PASSES_THAT_WAIT and not is_capturing()
        self._backward_seen = False
        if outermost not in self._scopes:
            inside = {module for root in outermost for module in root.modules()}
            self._scopes[outermost] = [cast for cast in self._casts if cast.group.modules[0] in inside]
        self._scope = self._scopes[outermost]
        for cast in self._scope:
            cast.has_current_seams = False

    def _sample_masters(self, outermost: tuple[nn.Module, ...]) -> None:
        """The samples reach the host during the forward pass, and are read when a group's backward pass ends."""
        may_train = torch.is_grad_enabled() or outermost[0].training  # a reentrant checkpoint runs it without gradients
        for offloaded in (False, True) if may_train else ():
            units = tuple(dict.fromkeys(self._units[cast] for cast in self._scope if cast.is_offloaded == offloaded))
            if units:
                if units not in self._starts:
                    self._starts[units] = Starts(units, self._model)
                self._starts[units].sample()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        current = [cast for cast in self._casts if cast.has_current_seams]
        stepped = set(parameter_ids(optimizer)) if current else set()
        for cast in current:
            cast.has_current_seams = stepped.isdisjoint(id(param.sharded) for param in cast.params.values())
        if any(len(cast.agreed) and not cast.exchanges_at_every_gather for cast in self._casts):
            self._late.fetch()  # the host then waits for the last gather, so that no NaN reaches the masters
        self._check_late_statuses()

    def _check_late_statuses(self) -> None:
        for statuses in self._late.read():
            if self._has_stale_seams(statuses):
                raise RuntimeError(
                    f"{_CHANGED}, so some weights were wrong in that pass. Change them between steps, or call "
                    "exchange_at_every_gather() on mxshard's handle, on every rank."
                )

    def _has_stale_seams(self, statuses: Sequence[int]) -> bool:
        """Raises if a rank could not cast."""
        for flag, what in _FAULTS.items():
            if failed := [rank for rank, status in enumerate(statuses) if status & flag]:
                fault, self._fault = self._fault, None
                raise ValueError(
                    f"ranks {failed} of the shard group {what}: {fault or 'see the error there'}"
                ) from fault
        return any(status & STALE_SEAMS for status in statuses)
