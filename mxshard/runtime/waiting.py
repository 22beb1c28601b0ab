"""Saying why a rank may be stuck while it is stuck, and ending a wait for a rank that has died."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from mxshard.runtime.comm import Comm

PATIENCE = 45.0  # seconds; well under the timeouts of gloo and NCCL
GAVE_UP = "gave up: "  # how the result of a wait starts, if a rank died or did not come

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0
_MOST_RANKS_NAMED = 8
_UNUSED_TAG = int.from_bytes(b"mxsh", "big")
_FIX = "Make the call on every rank, or, if it takes group=, pass a group of only the ranks that make it."


@contextlib.contextmanager
def warn_if_slow(message: str) -> Iterator[None]:
    """Warns from another thread, since the caller's is held by a collective."""
    timer = threading.Timer(PATIENCE, warnings.warn, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class _GaveUp(dist.DistStoreError):
    """It already says which ranks are behind it."""


class PeerWatch:
    """One call in which the ranks of `comms` wait for each other. A short wait costs no round trip to the store.

    Args:
        call: Its name in messages. By default it is the function of mxshard that the user called.
        fix: What to do about ranks that do not come.
    """

    def __init__(self, comms: Sequence[Comm], call: str | None = None, fix: str = _FIX) -> None:
        self._comms = comms
        self._call = call
        self._fix = fix
        self._thread_id = threading.get_ident()
        self._start = time.monotonic()
        self._absent = "some ranks"

    @functools.cached_property
    def call(self) -> str:
        names = [
            getattr(frame.f_code, "co_qualname", frame.f_code.co_name).removesuffix(".__init__")
            for frame, _ in traceback.walk_stack(sys._current_frames()[self._thread_id])
            if (module := frame.f_globals.get("__name__", "")).startswith("mxshard.")
            and not module.startswith(("mxshard.cli", "mxshard.runtime"))
        ]
        return self._call or (names[-1] if names else "mxshard")

    def error(self, result: str) -> Exception:
        """For a result that starts with `GAVE_UP`."""
        return _GaveUp(f"{self.call} cannot go on: {result.removeprefix(GAVE_UP)}")

    def read(self, store: dist.Store, key: str) -> str:
        """Waits for a key. If this rank gives up, it writes why as the value, which ends the others' wait too."""
        # The wait holds this connection to the store, so the other thread needs one of its own.
        with self.watching(lambda result: store.clone().compare_set(key, "", result)):  # type: ignore[attr-defined]
            store.wait([key], self._comms[0].timeout() + datetime.timedelta(seconds=2 * _LONGEST_PAUSE))
        return store.compare_set(key, "", "").decode()  # one round trip, where `get` takes two

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Says which ranks are behind an error of the store or the backend."""
        try:
            yield
        except _GaveUp:
            raise
        except RuntimeError as error:
            result = self._reason_to_give_up()
            if result is None and isinstance(error, dist.DistNetworkError):
                result = "the store is out of reach. The process that serves it, rank 0 or a launcher, may have died."
            if result is None:
                raise
            raise self.error(result) from error

    @contextlib.contextmanager
    def watching(self, give_up: Callable[[str], object] | None = None) -> Iterator[None]:
        """From another thread, warns of absent ranks, and calls `give_up` if one dies or the group times out."""
        self._start = time.monotonic()
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done, give_up), name="mxshard-watch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            if time.monotonic() - self._start > _SHORTEST_PAUSE:  # a thread inside torch aborts a process that exits
                thread.join(_LONGEST_PAUSE)

    def _watch(self, done: threading.Event, give_up: Callable[[str], object] | None) -> None:
        """Ranks that have waited for a while say so in the store. The others are the absent ones."""
        store: Any = None  # this thread's own connection, once the wait is long
        pause = _SHORTEST_PAUSE
        has_warned = False
        absent: list[int] = []
        with contextlib.suppress(RuntimeError, KeyError):  # the store or the caller is gone, so the wait has ended
            while not done.wait(pause):
                waited = time.monotonic() - self._start
                timeout = self._comms[0].timeout().total_seconds()
                pause = min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                if store is None and waited > min(PATIENCE, timeout) / 4:
                    store = Comm(None).store().clone()  # type: ignore[attr-defined]
                    key = f"mxshard/waiting/{self.call}"
                    rank = dist.get_rank()
                    store.append(key, f"+{rank} ")
                if store is not None:
                    earlier, absent = absent, self._absent_ranks(store.get(key).decode().split())
                    self._absent = _name_ranks(absent)
                    # A rank that has just left is absent too, but this wait then ends before the next look.
                    if set(absent) & set(earlier) and waited > PATIENCE and not has_warned:
                        has_warned = True
                        message = f"{self.call} has waited {waited:.0f} seconds for {self._absent}, and waits on."
                        warnings.warn(f"{message} {self._fix}", stacklevel=1)
                if give_up is not None and (result := self._reason_to_give_up()):
                    give_up(result)
                    return
            if store is not None and self._seconds_left() > _SHORTEST_PAUSE:  # else others are about to name the absent
                store.append(key, f"-{rank} ")

    def _absent_ranks(self, entries_and_exits: list[str]) -> list[int]:
        counts = collections.Counter(entries_and_exits)
        ranks = {rank for comm in self._comms for rank in dist.get_process_group_ranks(comm.group)}
        return sorted(rank for rank in ranks if counts[f"+{rank}"] <= counts[f"-{rank}"])

    def _seconds_left(self) -> float:
        return self._start + self._comms[0].timeout().total_seconds() - time.monotonic()

    def _reason_to_give_up(self) -> str | None:
        if self._seconds_left() <= 0:  # first, because gloo closes all its connections at a timeout
            return f"{GAVE_UP}{self._absent} did not come within the timeout, {self._comms[0].timeout()}. {self._fix}"
        if dead := sorted({rank for comm in self._comms for rank in _dead_ranks(comm)}):
            return f"{GAVE_UP}{_name_ranks(dead)} died or left the job. Look there for the first error."
        return None


def _dead_ranks(comm: Comm) -> Iterator[int]:
    """By their numbers in the job. Only gloo can be asked; under NCCL alone, the launcher or the timeout ends a wait.

    Gloo refuses to start a receive on a closed connection. On an open one, nothing ever answers this receive.
    """
    assert comm.group is not None
    backend: Any = comm.group._get_backend(torch.device("cpu")) if "cpu" in comm.devices() else None
    if type(backend).__name__ != "ProcessGroupGloo" or os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":
        return  # lazy connections would be made now, which waits for the peer
    for peer, rank in enumerate(dist.get_process_group_ranks(comm.group)):
        try:
            if peer != comm.rank:
                backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
        except RuntimeError:
            yield rank


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) < 2:
        return f"rank {ranks[0]}" if ranks else "some ranks"
    more = f" and {len(ranks) - _MOST_RANKS_NAMED} more" if len(ranks) > _MOST_RANKS_NAMED else ""
    return f"ranks {', '.join(map(str, ranks[:_MOST_RANKS_NAMED]))}{more}"
