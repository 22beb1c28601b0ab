"""The iterator that `export_weights` returns."""

from __future__ import annotations

import contextlib
import math
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from mxshard.exporting.exporter import Exporter
from mxshard.runtime.comm import Comm
from mxshard.runtime.guard import Guard, versions_of
from mxshard.runtime.step_hooks import before_any_step, parameter_ids
from mxshard.runtime.store import PASSED, StoreBarrier
from mxshard.runtime.waiting import GAVE_UP, PeerWatch
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import local_part

_FIX = "Read it to the same point on every rank."


class WeightStream(Iterator[tuple[str, Tensor]]):
    """Yields (name, tensor), once. If a rank closes or drops it early, those that read on raise.

    A store barrier comes before each bucket, so that no rank waits in a collective for one that has left.

    Attributes:
        report: What the stream holds, with the `quantization_config` that an engine needs. It is complete at the end.
    """

    def __init__(self, exporter: Exporter) -> None:
        self.report, self._exporter = exporter.report, exporter
        self._buckets = deque(exporter.buckets)
        self._started: deque[Callable[[], Iterator[tuple[str, Tensor]]]] = deque()
        self._entries: Iterator[tuple[str, Tensor]] = iter(())
        self._has_stepped, self._remove_hook = False, before_any_step(self._before_step)
        view = exporter.view
        self._masters = [view.master_of(param).values for param in view.model.parameters() if not param.is_meta]
        self._guard = Guard(self._stored(), values=True)
        self._versions = versions_of(self._masters)
        self._has_ended = False
        self._barrier: StoreBarrier | None = None
        comms, device = exporter.view.comms, exporter.view.device
        if (size := math.prod(comm.size for comm in comms)) > 1:
            name = uuid.uuid4().hex  # a random name is fresh in a store that has outlived a restart
            with PeerWatch(comms).explaining():
                for comm in comms:
                    name = comm.share(name, device)[0]
            world = Comm(None)
            self._barrier = StoreBarrier(world.store(), size, f"mxshard/export/{name}")
            self._leave = weakref.finalize(self, self._barrier.close, f"rank {world.rank} has stopped reading it")
            self._leave.atexit = False

    def __next__(self) -> tuple[str, Tensor]:
        outside = self._exporter.contents.outside  # a generator that held `self` would keep a dropped stream open
        try:
            while (entry := next(self._entries, None)) is None:
                self._entries = (each for each in self._next_bucket() if each[0] not in outside)
        except BaseException:
            self.close()
            raise
        return entry

    def close(self) -> None:
        """Ends the stream on this rank. It waits for no other."""
        self._has_ended = True
        self._buckets.clear()
        self._started.clear()
        self._entries = iter(())
        self._remove_hook()
        if self._barrier is not None:
            with contextlib.suppress(dist.DistNetworkError):  # without a store, nobody waits in it
                self._leave()

    def _stored(self) -> list[Tensor]:
        return [part.codes if isinstance(part, ByteBacked) else part for part in map(local_part, self._masters)]

    def _was_written_to(self, is_last: bool) -> bool:
        """A DTensor counts its own writes. Comparing values waits for the device, so that is done only once."""
        if versions_of(self._masters) != self._versions or self._guard.were_touched(stored := self._stored()):
            return True
        return is_last and bool(self._guard.values_differ(stored).any())

    def _before_step(self, optimizer: Optimizer) -> None:
        self._has_stepped |= not self._exporter.model.stepped.isdisjoint(parameter_ids(optimizer))

    def _wait_for_all_ranks(self, barrier: StoreBarrier) -> None:
        watch = PeerWatch(self._exporter.view.comms, "export_weights", _FIX)
        with watch.explaining():
            barrier.arrive()
            result = barrier.wait(watch)
        if result.startswith(GAVE_UP):
            raise watch.error(result)
        if result != PASSED:
            raise RuntimeError(f"the export cannot go on: {result}. {_FIX}")
        barrier.next_round()

    def _next_bucket(self) -> Iterator[tuple[str, Tensor]]:
        if not (self._buckets or self._started):
            if not self._has_ended:
                self.report = self._exporter.contents.final_report()
            raise StopIteration
        if self._has_stepped:
            raise RuntimeError(
                "the optimizer has stepped since export_weights was called; read it before the next step"
            )
        if self._was_written_to(is_last=len(self._buckets) + len(self._started) == 1):
            raise RuntimeError("weights were loaded or swapped since export_weights was called; read it before that")
        if self._barrier is not None:
            self._wait_for_all_ranks(self._barrier)
        # The next bucket travels while the host unpacks this one, and the caller reads it.
        while self._buckets and len(self._started) < 2:
            self._started.append(self._exporter.start(self._buckets.popleft()))
        return self._started.popleft()()
