"""Lets ranks leave a stream early, without the others waiting for them in a collective.

Before each bucket the ranks meet in the key-value store. One that leaves writes that down, and waits for nobody.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence

import torch
import torch.distributed as dist

from mxshard.runtime.comm import Comm

_ALL_PRESENT = "all present"


class RollCall:
    """Building it is collective. `comms` is one group, or the group along each dimension of a mesh."""

    def __init__(self, comms: Sequence[Comm], device: torch.device) -> None:
        self._size, self._round = math.prod(comm.size for comm in comms), 0
        if self._size == 1:
            return
        name = uuid.uuid4().hex  # a random name is fresh in a store that has outlived a restart
        for comm in comms:
            name = comm.share(name, device)[0]
        group, world = comms[0].group, dist.group.WORLD
        assert group is not None and world is not None
        self._store, self._rank = dist.PrefixStore(f"mxshard/export/{name}", world.get_group_store()), world.rank()
        self._timeout = group._get_backend(torch.device(comms[0].devices()[0])).options._timeout

    def meet(self) -> None:
        """Returns once every rank has come this far. Raises if one has left."""
        if self._size == 1:
            return
        verdict_key = f"verdict/{self._round}"
        if self._store.add("arrivals", 1) == self._size * (self._round + 1):
            self._store.delete_key(f"verdict/{self._round - 1}")
            self._store.compare_set(verdict_key, "", _ALL_PRESENT)
        try:
            self._store.wait([verdict_key], self._timeout)
        except RuntimeError:
            self._store.compare_set(verdict_key, "", f"a rank did not ask for more within {self._timeout}")
        if (verdict := self._store.get(verdict_key).decode()) != _ALL_PRESENT:
            raise RuntimeError(f"the export cannot go on: {verdict}. Read it to the same point on every rank.")
        self._round += 1

    def leave(self) -> None:
        """Call it once, at the end or before. The last rank to leave clears the store."""
        if self._size == 1:
            return
        self._store.compare_set(f"verdict/{self._round}", "", f"rank {self._rank} has stopped reading it")
        if self._store.add("departures", 1) == self._size:
            for key in ("arrivals", "departures", f"verdict/{self._round - 1}", f"verdict/{self._round}"):
                self._store.delete_key(key)
