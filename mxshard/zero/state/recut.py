"""Moves the pieces of state dicts that the ranks saved one by one to the ranks that own them now.

The cuts depend on the buckets, and those on which weights are cast. A changed selection must not strand a checkpoint.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm
from mxshard.zero.buckets import Slot
from mxshard.zero.state.flat_slice import FlatSlice

Path = tuple[str, ...]


class _Range(NamedTuple):
    start: int
    length: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def recut(stored: Mapping[str, Any], slots: Mapping[str, Slot], comm: Comm, device: torch.device) -> dict[str, Any]:
    """`stored`, cut as `slots` are. A tensor that the ranks' pieces do not cover is left as it was. Collective."""
    by_name = {slot.name: slot for slot in slots.values()}
    mine = agree(comm, lambda: _flatten(stored), device=device)
    # Every rank has its own buffers. Step counts are small, and only the ranks that had a piece hold them.
    sent = {path: _outline(value) for path, value in mine.items() if isinstance(value, FlatSlice) or path[0] != "model"}
    outlines = comm.share(sent, device)
    result = dict(mine)
    for path in dict.fromkeys(path for outline in outlines for path in outline):
        found = [outline[path] for outline in outlines if path in outline]
        slot = (slots if path[0] == "model" else by_name).get(path[1])
        if not isinstance(found[0], _Range):
            result.setdefault(path, found[0])
        elif slot is not None and _cover(found, slot.shape):
            whole = _join(mine.get(path), found[0], comm, device)
            result[path] = FlatSlice(slot.piece_of(whole).to("cpu", copy=True), slot.shape, slot.start)
    return {**stored, **_nest(result)}


def _flatten(stored: Mapping[str, Any]) -> dict[Path, Any]:
    flat: dict[Path, Any] = {(part, key): value for part in ("model", "started") for key, value in stored[part].items()}
    return flat | {
        ("states", name, key): value for name, each in stored["states"].items() for key, value in each.items()
    }


def _nest(flat: Mapping[Path, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {"model": {}, "states": {}, "started": {}}
    for (part, *middle, key), value in flat.items():
        (nested[part].setdefault(middle[0], {}) if middle else nested[part])[key] = value
    return nested


def _outline(value: Any) -> Any:
    if isinstance(value, FlatSlice):
        return _Range(value.start, len(value.flat), tuple(value.shape), value.dtype)
    return value.cpu() if isinstance(value, Tensor) else value


def _cover(ranges: Sequence[Any], shape: Sequence[int]) -> bool:
    """Whether the ranges hold each element exactly once."""
    if not all(isinstance(each, _Range) and (each.shape, each.dtype) == (shape, ranges[0].dtype) for each in ranges):
        return False
    held = sorted((each.start, each.start + each.length) for each in ranges if each.length)
    starts, stops = [start for start, _ in held], [stop for _, stop in held]
    return [0, *stops] == [*starts, math.prod(shape)]


def _join(piece: FlatSlice | None, like: _Range, comm: Comm, device: torch.device) -> Tensor:
    whole = torch.zeros(math.prod(like.shape), dtype=like.dtype, device=device)
    if piece is not None:
        whole[piece.start : piece.start + len(piece.flat)] = piece.flat
    comm.sum(whole.view(torch.uint8))  # each byte comes from one rank, so its bits are kept
    return whole
