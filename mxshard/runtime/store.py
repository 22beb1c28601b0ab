"""A barrier in the key-value store. It starts no collective, never waits for a device, and can be aborted."""

from __future__ import annotations

import torch.distributed as dist

from mxshard.runtime.waiting import PeerWatch

PASSED = "passed"


class StoreBarrier:
    """The last rank to arrive writes `PASSED`, and a rank that leaves or fails writes why. The first write stands.

    Ranks count towards the same barrier only if they give the same `tag`, but any can abort it.

    Attributes:
        keys: The store keys of the current round.
    """

    def __init__(self, store: dist.Store, size: int, prefix: str, tag: str = "") -> None:
        self._store = store
        self._size = size
        self._prefix = prefix
        self._tag = tag
        self._round = 0
        self.keys: list[str] = []
        self.next_round()

    def next_round(self) -> None:
        self._round += 1
        self._previous_keys = self.keys
        self.keys = []
        self._result_key, self._count_key = self.add_key("result"), self.add_key(f"arrived{self._tag}")
        self._result: str | None = None

    def add_key(self, name: str) -> str:
        """A store key that is deleted with the round. Every rank must add it."""
        self.keys.append(f"{self._prefix}/{self._round}/{name}")
        return self.keys[-1]

    def arrive(self) -> None:
        if self._store.add(self._count_key, 1) == self._size:
            for key in self._previous_keys:  # every rank has read them by now
                self._store.delete_key(key)
            self.decide(PASSED)

    def decide(self, result: str) -> str:
        """Writes the round's result unless it has one. Returns the one that stands."""
        self._result = self._result or self._store.compare_set(self._result_key, "", result).decode()
        return self._result

    def has_passed(self) -> bool:
        """Does not wait: unlike `get`, `compare_set` returns the expected value at once if the key is absent."""
        if self._result is None and (found := self._store.compare_set(self._result_key, "?", "?")) not in (b"?", b""):
            self._result = found.decode()
        return self._result == PASSED

    def wait(self, watch: PeerWatch) -> str:
        """The round's result."""
        return self._result or watch.read(self._store, self._result_key)

    def close(self, reason: str) -> None:
        """Aborts the round, and waits for nobody. The last rank to close the barrier deletes its keys."""
        self.decide(reason)
        if self._store.add(closed_key := f"{self._prefix}/closed", 1) == self._size:
            for key in (closed_key, *self._previous_keys, *self.keys):
                self._store.delete_key(key)
