"""The masters that a cast reads. Kernels hold their addresses, so every cast first looks whether they have moved."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.runtime.checks import check_tensor

_READINGS = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous, operator.attrgetter("dtype")


class MasterWatch:
    """Notices that a master's memory was replaced, freed, shrunk or reshaped."""

    def __init__(self, masters: Sequence[Tensor]) -> None:
        self._storages = [master.untyped_storage() for master in masters]
        self._state = self._read(masters)

    def unchanged(self, masters: Sequence[Tensor]) -> bool:
        return self._read(masters) == self._state

    def _read(self, masters: Sequence[Tensor]) -> list[list[Any]]:
        """All that a kernel assumes of the masters. It is read at every cast, so the loops are left to `map`."""
        sizes = list(map(torch.UntypedStorage.nbytes, self._storages))
        return [sizes, *(list(map(reading, masters)) for reading in _READINGS)]  # type: ignore[arg-type]


class MasterLayout(NamedTuple):
    """What a cast expects of one master."""

    name: str  # in errors
    length: int
    parts: int = 1  # it is this many equal shards, of as many weights of the plan

    def check(self, master: Tensor, device: torch.device | None) -> None:
        check_tensor(self.name, master, device=device)
        if master.numel() != self.length:
            raise ValueError(
                f"{self.name} now has {master.numel()} elements, not {self.length}; restore it, or plan the cast again"
            )
