"""Noticing that something else has written to parameters whose masters do not know of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mxshard.runtime.guard import Guard
from mxshard.weights.byte_backed import ByteBacked

OVERWRITTEN = (
    "was changed outside ZeroOptimizer, and its master lacks that change. Load weights before building the optimizer, "
    "or pass them to optimizer.load_full_state_dict."
)


class Writes:
    """`are_refilled` says that a step would overwrite the parameters, so that each step compares all their values."""

    def __init__(self, params: Mapping[str, Tensor], *, are_refilled: bool) -> None:
        self._are_refilled = are_refilled
        # A weight that is held as bytes refuses writes itself.
        self._params = {name: param for name, param in params.items() if not isinstance(param, ByteBacked)}
        self._dtypes = {name: param.dtype for name, param in self._params.items()}

    def remember(self) -> None:
        """After each fill."""
        self._guard = Guard(list(self._params.values()), values=bool(self._params))

    def suspicions(self) -> list[Tensor]:
        """Booleans on the device. If one is true, `written` decides."""
        params = list(self._params.values())
        if self._guard.have_moved(params):
            return [torch.ones((), dtype=torch.bool, device=params[0].device)]
        if params and (self._are_refilled or self._guard.were_touched(params)):
            return [self._guard.values_differ(params).any()]
        return []

    def written(self, among: Sequence[str] | None = None) -> list[str]:
        """Those that have other values, wherever they have moved to. One whose memory was freed has none."""
        names = [name for name in among or self._params if name in self._params and self._params[name].data_ptr()]
        if not names:
            return []
        places = {name: place for place, name in enumerate(self._params)}
        values = [self._params[name].detach().to(self._dtypes[name]) for name in names]
        differ = self._guard.values_differ(values, [places[name] for name in names]).tolist()
        return [name for name, differs in zip(names, differ, strict=True) if differs]
