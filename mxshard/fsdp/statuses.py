"""The status bytes of gathered packets, read late enough that the host does not wait for the device."""

from __future__ import annotations

import torch
from torch import Tensor


class LateStatuses:
    def __init__(self) -> None:
        self._collected: dict[int, Tensor] = {}  # by the size of the shard group
        self._fetched: list[tuple[Tensor, torch.cuda.Event | None]] = []

    def add(self, statuses: Tensor) -> None:
        if (collected := self._collected.get(len(statuses))) is not None:
            collected.bitwise_or_(statuses)
            return
        with torch.inference_mode(False):
            self._collected[len(statuses)] = statuses.clone()

    def fetch(self) -> None:
        """Starts to copy what has been added to the host."""
        if self._is_capturing():
            return
        for statuses in self._collected.values():
            copy = statuses.to("cpu", non_blocking=True)
            self._fetched.append(
                (copy, torch.cuda.current_stream(statuses.device).record_event() if statuses.is_cuda else None)
            )
        self._collected = {}

    def read(self) -> list[list[int]]:
        """What has been fetched: for each size of shard group, the bits that each rank has set."""
        if self._is_capturing():
            return []
        fetched, self._fetched = self._fetched, []
        for _, event in fetched:
            if event is not None:
                event.synchronize()
        return [statuses.tolist() for statuses, _ in fetched]

    @staticmethod
    def _is_capturing() -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
