"""The communicator of a group's ZeroOptimizers, and the vote on whether a backward pass may use it.

A communicator of their own keeps other collectives from being matched with theirs. It does not prevent a deadlock:
NCCL also needs every rank to start the collectives of different communicators in one order. Inside `step` that holds
by itself. During a backward pass it holds only if all ranks are in that pass and nothing else communicates there.
The ranks establish that through the key-value store, without waiting for each other or for a device.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from mxshard.runtime.comm import Comm, OtherCollectives, PrivateComm
from mxshard.runtime.nodes import node_size
from mxshard.zero.gradients.mx_reduction import BackgroundReducer

_channels: weakref.WeakKeyDictionary[Any, dict[torch.device, Channel]] = weakref.WeakKeyDictionary()


class Channel:
    """Shared by the optimizers of one group and device. Each is a member, with the same number on every rank."""

    def __init__(self, comm: Comm, device: torch.device) -> None:
        self.comm, self.device = comm, device
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers: set[int] = set()  # unlike `members`, it does not depend on when a rank collects garbage
        self._next_number = 0
        self._reducers: dict[int, BackgroundReducer] = {}

    @classmethod
    def of(cls, comm: Comm, device: torch.device) -> Channel:
        """Collective over `comm`."""
        if comm.size == 1:
            return cls(comm, device)
        by_device = _channels.setdefault(comm.group, {})
        if device not in by_device:
            by_device[device] = cls(PrivateComm(comm, device), device)
        return by_device[device]

    def reducer(self, ranks_per_node: int | None) -> BackgroundReducer | None:
        """Collective. Optimizers that use the same hops share one, so that their reductions keep one order."""
        if self.comm.size == 1:
            return None
        size = node_size(self.comm, ranks_per_node, self.device)
        if size not in self._reducers:
            self._reducers[size] = BackgroundReducer(self.comm, ranks_per_node, self.device)
        return self._reducers[size]

    def join(self, member: Any) -> int:
        number, self._next_number = self._next_number, self._next_number + 1
        self.members[number] = member
        self._numbers.add(number)
        return number

    def leave(self, number: int) -> None:
        self._numbers.discard(number)

    def whose_turn(self, number: int, is_reading: bool) -> Any:
        """The member whose gradients all ranks work on next: one that some rank is reading, or else `number`."""
        if len(self._numbers) > 1:
            claims = torch.tensor([number if is_reading else -1, number, -number], device=self.device)
            self.comm.max(claims)
            read, highest, negated_lowest = claims.tolist()
            if read >= 0:
                return self.members[read]
            if highest != -negated_lowest:
                raise ValueError("ranks are in calls of different ZeroOptimizers; call them in one order on every rank")
        return self.members[number]


class OverlapVote:
    """Decides, alike on all ranks, whether one optimizer's gradients leave during a backward pass.

    The last rank to enter the pass writes yes, and the first to leave it writes no. The earlier of the two stands.
    """

    def __init__(self, channel: Channel, number: int) -> None:
        self._comm, self._number = channel.comm, number
        self._is_alone = self._comm.size == 1 or dist.get_backend(self._comm.group) == "fake"
        self._others = OtherCollectives(channel.comm, channel.device)
        self._meetings = self._passes = self._clears = 0
        self._count_at_meeting = self._count_at_entry = self._count_others()
        # By the number of other collectives before a pass: whether such passes have been free of them. A number not
        # seen before may come from a new layer that communicates in both directions.
        self._is_quiet_after: dict[int, bool] = {}
        self._verdict: bool | None = False
        self._key = ""
        self._keys: list[str] = []
        self._stale_keys: list[str] = []

    def ranks_met(self) -> None:
        """Marks a point that every rank has reached. What follows is counted from here."""
        self._meetings, self._passes, self._clears = self._meetings + 1, 0, 0
        self._count_at_meeting = self._count_others()
        self._stale_keys += self._keys
        self._keys = []

    def count_a_clear(self) -> None:
        self._clears += 1

    def enter(self, *, veto: bool) -> None:
        if self._is_alone:
            self._verdict = True
            return
        self._passes += 1
        self._count_at_entry = self._count_others()
        earlier = self._count_at_entry - self._count_at_meeting
        if veto or not self._is_quiet_after.get(earlier):
            self._verdict = False
            return
        self._verdict, self._key = None, f"overlap/{self._number}/{self._meetings}/{self._passes}"
        tally = f"{self._key}/{self._clears}/{earlier}"  # ranks with different histories never fill one tally
        if self._comm.rank == 0:
            self._keys += self._key, tally
        if self._store().add(tally, 1) == self._comm.size:
            self._swap("", "yes")

    def has_passed(self) -> bool:
        if self._verdict is None:
            self._swap("unknown", "unknown")  # reads the key, and does not wait if it is absent
        return bool(self._verdict)

    def leave(self) -> bool:
        """The final verdict."""
        if self._verdict is None:
            self._swap("", "no")
        earlier, is_quiet = self._count_at_entry - self._count_at_meeting, self._count_others() == self._count_at_entry
        self._is_quiet_after[earlier] = is_quiet and self._is_quiet_after.get(earlier, True)
        while self._stale_keys:
            self._store().delete_key(self._stale_keys.pop())
        return bool(self._verdict)

    def _swap(self, expected: str, desired: str) -> None:
        self._verdict = {b"yes": True, b"no": False}.get(self._store().compare_set(self._key, expected, desired))

    def _store(self) -> dist.Store:
        assert self._comm.group is not None
        return self._comm.group.get_group_store()

    def _count_others(self) -> int:
        return 0 if self._is_alone else self._others.count()
