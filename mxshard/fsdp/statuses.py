"""The status bytes of gathered packets, read late enough that the host does not wait for the device."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from mxshard.runtime.dispatch import current_stream, is_capturing


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class LateStatuses:
    def __init__(self) -> None:
        self._collected: dict[int, Tensor] = {}  # by the size of the shard group
        self._added: torch.cuda.Event | None = None
        self._fetched: list[tuple[Tensor, Tensor]] = []  # each source, kept until it has been copied, and its copy
        self._copied: torch.cuda.Event | None = None  # of the last copy; they share a stream

    def add(self, statuses: Tensor) -> None:
        if (collected := self._collected.get(statuses.shape[0])) is not None:
            collected.bitwise_or_(statuses)
        else:
            with torch.inference_mode(False):
                self._collected[statuses.shape[0]] = statuses.clone()
        if statuses.is_cuda:
            self._added = self._added or torch.cuda.Event()
            self._added.record(current_stream(statuses.get_device()))

    def fetch(self) -> None:
        """Starts to copy what has been added to the host. The copy does not wait for work queued since."""
        if is_capturing():
            return
        for statuses in self._collected.values():
            if self._added is None:
                self._fetched.append((statuses, statuses))
                continue
            with torch.cuda.stream(stream := _copy_stream(statuses.device)):
                stream.wait_event(self._added)
                self._fetched.append((statuses, statuses.to("cpu", non_blocking=True)))
                self._copied = stream.record_event()
        self._collected = {}

    def read(self) -> list[list[int]]:
        """What has been fetched: for each size of shard group, the bits that each rank has set."""
        if is_capturing():
            return []
        fetched, self._fetched = self._fetched, []
        if fetched and self._copied is not None:
            self._copied.synchronize()
        return [on_host.tolist() for _, on_host in fetched]
