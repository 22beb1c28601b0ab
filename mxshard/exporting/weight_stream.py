"""The iterator that `export_weights` returns."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from mxshard.exporting.exporter import Exporter
from mxshard.exporting.roll_call import RollCall


class _StepWatch:
    """Notices that an optimizer steps any of the parameters, which go by their identities."""

    def __init__(self, params: set[int]) -> None:
        self._params, self.has_stepped = params, False
        self.hook = register_optimizer_step_pre_hook(self._notice)

    def _notice(self, optimizer: Optimizer, *_: Any) -> None:
        self.has_stepped |= any(
            id(param) in self._params for group in optimizer.param_groups for param in group["params"]
        )


def _end(roll_call: RollCall, hook: RemovableHandle) -> None:
    hook.remove()
    roll_call.leave()


class WeightStream(Iterator[tuple[str, Tensor]]):
    """Yields (name, tensor), once. If a rank closes or drops it early, those that read on raise.

    Attributes:
        report: What the stream holds, with the `quantization_config` that an engine needs.
    """

    def __init__(self, exporter: Exporter) -> None:
        self.report, self._exporter = exporter.report, exporter
        self._buckets = deque(exporter.buckets)
        self._started: deque[Callable[[], Iterator[tuple[str, Tensor]]]] = deque()
        self._entries: Iterator[tuple[str, Tensor]] = iter(())
        self._roll_call, self._watch = (
            RollCall(exporter.view.comms, exporter.view.device),
            _StepWatch(exporter.model.stepped),
        )
        self._finalizer = weakref.finalize(self, _end, self._roll_call, self._watch.hook)
        self._finalizer.atexit = False

    def __next__(self) -> tuple[str, Tensor]:
        try:
            while (entry := next(self._entries, None)) is None:
                self._entries = self._next_bucket()
        except BaseException:
            self.close()
            raise
        return entry

    def close(self) -> None:
        """Ends the stream on this rank. It waits for no other."""
        self._buckets.clear()
        self._started.clear()
        self._entries = iter(())
        self._finalizer()

    def _next_bucket(self) -> Iterator[tuple[str, Tensor]]:
        if not (self._buckets or self._started):
            raise StopIteration
        if self._watch.has_stepped:
            raise RuntimeError(
                "the optimizer has stepped since export_weights was called; read it before the next step"
            )
        self._roll_call.meet()
        # The next bucket travels while the host unpacks this one, and the caller reads it.
        while self._buckets and len(self._started) < 2:
            self._started.append(self._exporter.start(self._buckets.popleft()))
        return self._started.popleft()()
