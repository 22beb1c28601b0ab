"""Finds, by its values, a write to a cast that no subclass sees: by a kernel, through NumPy, or to its `.data`."""

from __future__ import annotations

import sys
import traceback
from collections import deque
from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from mxshard.plain.read_only import Reader, read_only, refuse_the_write
from mxshard.runtime.dispatch import current_stream, is_capturing, is_traced, never_traced
from mxshard.runtime.guard import versions_of


class Verdicts:
    """Whether the casts of one model have kept their values. The host does not wait for the device to tell."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()

    def add(self, has_changed: Tensor) -> None:
        on_the_host = has_changed.to("cpu", non_blocking=True)
        copied = current_stream(has_changed.get_device()).record_event() if has_changed.is_cuda else None
        self._pending.append((on_the_host, copied))

    def check(self) -> None:
        while self._pending and not is_capturing():
            has_changed, copied = self._pending[0]
            if copied is not None and not copied.query():
                return
            self._pending.popleft()
            if has_changed:
                self._pending.clear()
                refuse_the_write()


class GuardedCast:
    """It lasts as long as the call that read the weight.

    The cast is marked as copy-on-write, with no other owner. Whoever asks for a pointer that can be written through
    removes that mark, and copies nothing. Only such a cast is compared with a new one.
    """

    def __init__(
        self,
        cast: Tensor,
        reader: Reader,
        master: Tensor,
        cast_again: Callable[[], Tensor],
        verdicts: Verdicts,
        caller: FrameType | None,
    ) -> None:
        """`caller` is the frame to which the call returns."""
        self._caller = caller
        self._master = master
        self._versions = versions_of([master])
        self._cast_again = cast_again
        self._verdicts = verdicts
        self._has_values = type(cast) is Tensor and not (cast.is_meta or is_traced(cast))
        self.tensor = torch._lazy_clone(cast) if self._has_values else cast
        if reader == "suspected":
            self.tensor = read_only(self.tensor)

    @never_traced
    def __del__(self) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            if not self._has_values or torch._C._is_cow_tensor(self.tensor):  # type: ignore[attr-defined]
                return
            if versions_of([self._master]) != self._versions or is_capturing():
                return
            # A traceback may keep the call's frame beyond a step, and torch's fused optimizers count no version.
            if not any(frame is self._caller for frame, _ in traceback.walk_stack(sys._getframe())):
                return
            with _disable_current_modes(), torch.no_grad():
                self._verdicts.add(_differ(self.tensor, self._cast_again()))


def _differ(cast: Tensor, expected: Tensor) -> Tensor:
    if (cast.shape, cast.dtype, cast.device) != (expected.shape, expected.dtype, expected.device):
        return torch.tensor(True, device="cpu")
    integers = torch.int32 if cast.itemsize == 4 else torch.int16  # NaN equals no float
    return (cast.view(integers) != expected.view(integers)).any()
