"""The communicator of a group's ZeroOptimizers, and the decision on whether a backward pass may use it.

A communicator of their own keeps other collectives from being matched with theirs. It does not prevent a deadlock:
NCCL also needs every rank to start the collectives of different communicators in one order. Inside `step` that holds
by itself. During a backward pass it holds only if all ranks are in that pass and nothing else communicates there.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import node_size
from mxshard.runtime.private_groups import PrivateComm, count_other_collectives
from mxshard.runtime.store import PASSED, StoreBarrier
from mxshard.zero.gradients.mx_reduction import BackgroundReducer


class SharedCommunicator:
    """Shared by the optimizers of one group and device. Each is a member, with the same number on every rank."""

    def __init__(self, comm: Comm, device: torch.device) -> None:
        self.comm, self.device = comm, device
        self.members: list[weakref.ref[Any]] = []
        self.attached = 0  # how many; it does not depend on when a rank collects garbage

    @classmethod
    def of(cls, comm: Comm, device: torch.device) -> SharedCommunicator:
        """Collective over `comm`."""
        if comm.size == 1:
            return cls(comm, device)
        return comm.cached(("communicator", device), lambda: cls(PrivateComm(comm, device), device))

    def reducer(self, ranks_per_node: int | None) -> BackgroundReducer | None:
        """Collective. Optimizers that use the same hops share one, so that their reductions keep one order."""
        if self.comm.size == 1:
            return None
        key = "reducer", self.device, node_size(self.comm, ranks_per_node, self.device)
        return self.comm.cached(key, lambda: BackgroundReducer(self.comm, ranks_per_node, self.device))

    def attach(self, member: Any) -> int:
        self.members.append(weakref.ref(member))
        self.attached += 1
        return len(self.members) - 1

    def next_to_sync(self, number: int, is_reading: bool) -> Any:
        """The member whose gradients all ranks work on next: one that some rank is reading, or else `number`."""
        if self.attached > 1:
            numbers = torch.tensor([number if is_reading else -1, number, -number], device=self.device)
            self.comm.max(numbers)
            read, highest, negated_lowest = numbers.tolist()
            if read >= 0:
                return self.members[read]()
            if highest != -negated_lowest:
                raise ValueError("ranks are in calls of different ZeroOptimizers; call them in one order on every rank")
        return self.members[number]()


class OverlapDecision:
    """Decides, alike on all ranks, whether one optimizer's reduce-scatters start during a backward pass.

    Ranks arrive at a store barrier when they enter the pass, and abort it when they leave. Nobody waits for it.

    Attributes:
        clears: The calls of `zero_grad` since the last sync.
    """

    def __init__(self, comm: Comm, device: torch.device, number: int) -> None:
        self._comm = comm
        self._device = device
        self._number = number
        self._is_alone = comm.size == 1 or dist.get_backend(comm.group) == "fake"
        self._syncs = self._passes = self.clears = 0
        self._count_at_sync = self._count_at_entry = self._count_others()
        # By the number of other collectives before a pass: whether such passes have been free of them. A number not
        # seen before may come from a new layer that communicates in both directions.
        self._is_quiet_after: dict[int, bool] = {}
        self._barrier: StoreBarrier | None = None
        self._keys: list[str] = []
        self._stale_keys: list[str] = []

    def after_all_reduce(self) -> None:
        """Every rank has reached this point, so what follows is counted from here."""
        self._syncs += 1
        self._passes = 0
        self.clears = 0
        self._count_at_sync = self._count_others()
        self._stale_keys += self._keys
        self._keys = []

    def enter(self, *, may_overlap: bool) -> None:
        self._passes += 1
        self._count_at_entry = self._count_others()
        self._barrier = None
        earlier = self._count_at_entry - self._count_at_sync
        if may_overlap and not self._is_alone and self._is_quiet_after.get(earlier):
            # It passes only if all ranks have made equally many clears and other collectives.
            prefix, tag = f"overlap/{self._number}/{self._syncs}/{self._passes}", f"/{self.clears}/{earlier}"
            self._barrier = StoreBarrier(self._comm.store(), self._comm.size, prefix, tag)
            if self._comm.rank == 0:
                self._keys += self._barrier.keys
            self._barrier.arrive()

    def overlaps(self) -> bool:
        """False may still become True."""
        return self._is_alone or (self._barrier is not None and self._barrier.has_passed())

    def leave(self) -> bool:
        """The final decision."""
        barrier, self._barrier = self._barrier, None
        overlaps = self._is_alone or (barrier is not None and barrier.decide("a rank left the pass") == PASSED)
        earlier = self._count_at_entry - self._count_at_sync
        is_quiet = self._count_others() == self._count_at_entry
        self._is_quiet_after[earlier] = is_quiet and self._is_quiet_after.get(earlier, True)
        while self._stale_keys:
            self._comm.store().delete_key(self._stale_keys.pop())
        return overlaps

    def _count_others(self) -> int:
        return 0 if self._is_alone else count_other_collectives(self._comm, self._device)
