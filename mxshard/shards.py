"""A user's shards: checked on every rank together, and watched for changes afterwards."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxshard.checks import check_offset, check_recipe, check_shape, check_tensor
from mxshard.comm import Comm, check_same
from mxshard.layout import Ints
from mxshard.plan import Cuts
from mxshard.recipe import INPUTS, Recipe


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's piece of one weight.

    Attributes:
        master: The contiguous piece, read at every cast. None, or empty, if this rank owns nothing.
        shape: The shape of the whole weight.
        offset: Where the piece starts in the flattened weight. Ignored if the rank owns nothing.
    """

    master: Tensor | None
    shape: Sequence[int]
    offset: int | None = 0


class Declaration(NamedTuple):
    """What a rank tells the others about its shards."""

    recipe: Recipe
    exchange: str
    device_type: str | None
    shapes: Ints  # each shape's length followed by its sides, end to end
    pieces: Ints  # [weights, 3] start, stop, and index of the dtype in INPUTS


def declare(shards: Any, recipe: Any, exchange: Any, comm: Comm) -> Declaration:
    check_recipe(recipe)
    if exchange not in ("seams", "grids"):
        raise ValueError(f"exchange must be 'seams' or 'grids'; got {exchange!r}")
    if not isinstance(shards, Sequence):
        raise TypeError(f"shards must be a list of mxshard.Shard; got {type(shards).__name__}")
    if not shards:
        raise ValueError(
            "shards is empty; list every weight on every rank, with master=None where the rank owns nothing"
        )
    shapes, pieces, device = [], np.zeros((len(shards), 3), dtype=np.int64), None
    for index, shard in enumerate(shards):
        name = f"shards[{index}]"
        if not isinstance(shard, Shard):
            raise TypeError(f"{name} must be an mxshard.Shard; got {type(shard).__name__}")
        shape = check_shape(f"{name}.shape", shard.shape)
        shapes += [len(shape), *shape]
        if shard.master is None or (isinstance(shard.master, Tensor) and not shard.master.numel()):
            continue
        check_tensor(f"{name}.master", shard.master, device=device)
        if device is None:
            comm.check_device(f"{name}.master", device := shard.master.device)
        start = check_offset(f"{name}.offset", shard.offset, shard.master.numel(), shape)
        pieces[index] = start, start + shard.master.numel(), INPUTS.index(shard.master.dtype)
    return Declaration(recipe, exchange, device.type if device else None, np.array(shapes), pieces)


def _shapes(declaration: Declaration) -> list[tuple[int, ...]]:
    sides = iter(declaration.shapes.tolist())
    return [tuple(next(sides) for _ in range(length)) for length in sides]


def _local_device(shards: Any) -> torch.device | None:
    masters = [getattr(shard, "master", None) for shard in shards] if isinstance(shards, Sequence) else []
    tensors = sorted((m for m in masters if isinstance(m, Tensor)), key=lambda master: not master.numel())
    return tensors[0].device if tensors else None


def settle(shards: Sequence[Shard], recipe: Recipe, exchange: str, comm: Comm) -> tuple[Cuts, torch.device]:
    """Every rank's intervals, and this rank's device. Every rank sees the same facts, so all raise or none does."""
    device = _local_device(shards)
    ranks = comm.agree(lambda: declare(shards, recipe, exchange, comm), device)
    check_same("the recipe", [rank.recipe for rank in ranks])
    check_same("the exchange", [rank.exchange for rank in ranks])
    check_same("the number of shards", [len(rank.pieces) for rank in ranks])
    if not all(np.array_equal(rank.shapes, ranks[0].shapes) for rank in ranks):
        for index, shapes in enumerate(zip(*map(_shapes, ranks), strict=True)):
            check_same(f"shards[{index}].shape", list(shapes))
    starts, stops, dtypes = np.stack([rank.pieces for rank in ranks]).transpose(2, 0, 1)
    cuts = Cuts(_shapes(ranks[0]), starts, stops)
    for index in np.flatnonzero(((dtypes != dtypes.max(0)) & (stops > starts)).any(0)).tolist():
        found = [INPUTS[kind] for kind in np.unique(dtypes[:, index][(stops > starts)[:, index]])]
        raise ValueError(f"ranks disagree on the dtype of shards[{index}].master: {found}. Use the same.")
    kind, *others = sorted({rank.device_type for rank in ranks if rank.device_type})
    if others:
        raise ValueError("ranks disagree on the device of their masters: some use the CPU and some CUDA. Use the same.")
    if device is None or device.type != kind:
        device = torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    return cuts, device


_READINGS = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous, operator.attrgetter("dtype")


def fingerprint(masters: Sequence[Tensor]) -> list[list[Any]]:
    """All that a kernel assumes of the masters. It is read at every cast, so the loops are left to `map`."""
    return [list(map(reading, masters)) for reading in _READINGS]  # type: ignore[arg-type]


class Watch:
    """Notices that a master's memory was replaced, freed, shrunk or reshaped."""

    def __init__(self, masters: Sequence[Tensor]) -> None:
        self._masters, self._storages = masters, [master.untyped_storage() for master in masters]
        self._state = self._read()

    def _read(self) -> list[list[Any]]:
        return [list(map(torch.UntypedStorage.nbytes, self._storages)), *fingerprint(self._masters)]

    def changed(self) -> bool:
        return self._read() != self._state
