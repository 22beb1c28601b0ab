"""One rank's plan for a sharded cast, made from every rank's intervals. Integers only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mxshard.layout import Block, Ints, Stack, offsets_of
from mxshard.recipe import BLOCKS


class Cuts:
    """Who owns what: rank r holds elements [starts[r, w], stops[r, w]) of weight w."""

    def __init__(self, shapes: Sequence[Sequence[int]], starts: Ints, stops: Ints) -> None:
        self.shapes = [tuple(shape) for shape in shapes]
        self.stack = Stack.of_many(shapes)
        # Empty shards move to the end of their weight, where they cut nothing.
        self.starts: Ints = np.where(stops > starts, starts, self.stack.numel)
        self.stops: Ints = np.where(stops > starts, stops, self.stack.numel)
        self.order: Ints = np.argsort(self.starts, axis=0, kind="stable")
        self.points = np.vstack([np.sort(self.starts, axis=0), self.stack.numel])
        self._check_cover()

    def _check_cover(self) -> None:
        reached = np.vstack([np.zeros_like(self.stack.numel), np.take_along_axis(self.stops, self.order, 0)])
        faults = np.argwhere((reached != self.points).T)
        if not len(faults):
            return
        weight, k = faults[0]
        end, start = reached[k, weight], self.points[k, weight]
        if end < start:
            cause = f"a gap: no rank holds elements [{end}, {start})"
        else:
            cause = (
                f"an overlap: ranks {self.order[k - 1, weight]} and {self.order[k, weight]} both hold element {start}"
            )
        raise ValueError(
            f"shards[{weight}], of shape {self.shapes[weight]}, has {cause}. "
            "Set the offsets so that the ranks of the group hold each element exactly once."
        )


class Seams(NamedTuple):
    """This rank's seams in one plane: for each weight, a run at the shard's head and one at its tail."""

    entry: Ints  # [2, weights] where the run starts in the flattened compact grid
    slot: Ints  # [2, weights] where it starts in the plane's part of the exchange
    length: Ints  # [2, weights]
    total: int  # seams of all ranks


def find_seams(cuts: Cuts, rank: int, block: Block) -> Seams:
    stack = cuts.stack
    # A cut crosses the blocks that the elements before it and the elements after it both touch.
    high = stack.span(0, cuts.points, block)[1]
    low: Ints = np.where(cuts.points < stack.numel, stack.span(cuts.points, stack.numel, block)[0], high)
    # Cuts in the same band cross the same blocks, and must share their slots.
    fresh = high - np.maximum(low, np.vstack([high[:1], high[:-1]]))
    shift = offsets_of(fresh.sum(0)) + fresh.cumsum(0) - high

    position = np.argmax(cuts.order == rank, axis=0)
    own = np.stack([position, position + 1])
    low, high, shift = (np.take_along_axis(values, own, 0) for values in (low, high, shift))
    own_low, own_high = stack.span(cuts.starts[rank], cuts.stops[rank], block)
    entry = np.maximum(low, own_low)
    return Seams(entry, entry + shift, np.maximum(np.minimum(high, own_high) - entry, 0), int(fresh.sum()))


class Plan:
    """Splits each of a rank's shards in three: head, interior and tail.

    The interior holds no seam and is cast in one pass. Head and tail are the bands that do: they are measured,
    their scales exchanged, and then cast. With `exchange="grids"` the whole shard is head.
    """

    def __init__(self, cuts: Cuts, rank: int, planes: Sequence[str], exchange: str) -> None:
        self.stack, self.planes = cuts.stack, planes
        self.start, self.stop = cuts.starts[rank], cuts.stops[rank]
        self.owned: list[int] = np.flatnonzero(self.stop > self.start).tolist()
        touched = [self.stack.grid_rows(self.start, self.stop, BLOCKS[plane]) for plane in planes]
        self.first_row, self.end_row = np.stack(touched, 1)  # [planes, weights] the range of grid rows touched
        self.seams: list[Seams] = []
        first = last = self.stop
        if exchange == "seams":
            self.seams = [find_seams(cuts, rank, BLOCKS[plane]) for plane in planes]
            head, tail = np.any([seams.length for seams in self.seams], axis=0)
            first = np.where(head, np.minimum(self.stack.band_around(self.start)[1], self.stop), self.start)
            last = np.where(tail, np.maximum(self.stack.band_around(self.stop - 1)[0], first), self.stop)
        self.interior = [(first, last)]
        self.edges = [(self.start, first), (last, self.stop)]
