"""One rank's plan for a sharded cast, made from every rank's intervals. Integers only."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mxshard.formats.blocks import Block, Stack
from mxshard.formats.format import Format
from mxshard.formats.ranges import Ints, offsets_of


class Patterns(NamedTuple):
    stack: Stack
    starts: Ints  # [ranks, patterns]
    stops: Ints
    order: Ints  # the ranks, by where they start
    points: Ints  # [ranks + 1, patterns] the starts in that order, and the end of the weight


def global_slots(matrices: Ints, scale_groups: Sequence[Hashable] | None) -> Ints:
    """Where each weight's matrices start among NVFP4's global scales. Those of one named group share them."""
    first: dict[Hashable, int] = {}
    groups = enumerate(scale_groups or [None] * len(matrices))
    leaders = np.array([index if group is None else first.setdefault(group, index) for index, group in groups])
    return offsets_of(matrices * (leaders == np.arange(len(leaders))))[leaders]


class Cuts:
    """Who owns what, given that rank r holds elements [starts[r, w], stops[r, w]) of weight w.

    `slots` are as from `global_slots`. By default, no weights share a global scale.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], starts: Ints, stops: Ints, slots: Ints = None) -> None:
        self.shapes = [tuple(shape) for shape in shapes]
        self.stack = Stack.of_many(shapes)
        self.slots = offsets_of(self.stack.matrices) if slots is None else slots
        self.slot_count = int((self.slots + self.stack.matrices).max())
        # Layers repeat, so work over all ranks is done once for each pattern: a shape, cut in one way.
        seen: dict[tuple[object, ...], int] = {}
        keys = zip(self.shapes, map(np.ndarray.tobytes, starts.T), map(np.ndarray.tobytes, stops.T), strict=True)
        self.pattern: Ints = np.array([seen.setdefault(key, len(seen)) for key in keys])
        self._examples = np.unique(self.pattern, return_index=True)[1]
        starts, stops = starts[:, self._examples], stops[:, self._examples]
        stack = Stack(*(side[self._examples] for side in self.stack))
        # Empty shards move to the end of their weight, where they cut nothing.
        starts, stops = np.where(stops > starts, starts, stack.numel), np.where(stops > starts, stops, stack.numel)
        points = np.vstack([np.sort(starts, axis=0), stack.numel])
        self.patterns = Patterns(stack, starts, stops, np.argsort(starts, axis=0, kind="stable"), points)
        self._check_cover()

    def _check_cover(self) -> None:
        stack, _, stops, order, points = self.patterns
        reached = np.vstack([np.zeros_like(stack.numel), np.take_along_axis(stops, order, 0)])
        faults = np.argwhere((reached != points).T)
        if not len(faults):
            return
        pattern, k = faults[0]
        weight, end, start = self._examples[pattern], reached[k, pattern], points[k, pattern]
        if end < start:
            cause = f"a gap: no rank holds elements [{end}, {start})"
        else:
            cause = f"an overlap: ranks {order[k - 1, pattern]} and {order[k, pattern]} both hold element {start}"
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
    stack, starts, stops, order, points = cuts.patterns
    # A cut crosses the blocks [low, high): those touched both by elements before it and by elements after it.
    high = stack.span(0, points, block)[1]
    low: Ints = np.where(points < stack.numel, stack.span(points, stack.numel, block)[0], high)
    # Cuts in the same band cross the same blocks, so only blocks that the previous cut did not cross get new slots.
    previous_high = np.vstack([high[:1], high[:-1]])
    new_slots = high - np.maximum(low, previous_high)
    shift = new_slots.cumsum(0) - high  # from a block's index to its slot

    position = np.argmax(order == rank, axis=0)
    own = np.stack([position, position + 1])
    low, high, shift = (np.take_along_axis(values, own, 0) for values in (low, high, shift))
    own_low, own_high = stack.span(starts[rank], stops[rank], block)
    entry = np.maximum(low, own_low)
    length = np.maximum(np.minimum(high, own_high) - entry, 0)
    slot = entry + shift
    totals = new_slots.sum(0)
    entry, slot, length, totals = (values[..., cuts.pattern] for values in (entry, slot, length, totals))
    return Seams(entry, offsets_of(totals) + slot, length, int(totals.sum()))


class Plan:
    """Splits each of a rank's shards in three: head, interior and tail.

    The interior holds no seam and is cast in one pass. Head and tail are the bands that may: they are measured,
    their scales exchanged, and then cast. With `exchange="grids"` the whole shard is head.
    """

    def __init__(self, cuts: Cuts, rank: int, formats: Sequence[Format], exchange: str) -> None:
        self.stack = cuts.stack
        self.formats = formats
        self.slots = cuts.slots
        self.slot_count = cuts.slot_count
        self.start, self.stop = cuts.patterns.starts[rank, cuts.pattern], cuts.patterns.stops[rank, cuts.pattern]
        self.owned: list[int] = np.flatnonzero(self.stop > self.start).tolist()
        touched = [self.stack.grid_rows(self.start, self.stop, format.block) for format in formats]
        self.first_row, self.end_row = np.stack(touched, 1)  # [planes, weights] the range of grid rows touched
        self.seams: list[Seams] = []
        first = last = self.stop
        if exchange == "seams":
            self.seams = [find_seams(cuts, rank, format.block) for format in formats]
            head, tail = np.any([seams.length for seams in self.seams], axis=0)
            # The last tile of an unaligned shard needs a slower kernel, which the head has launched already.
            tail |= head & (self.start % 16 != 0)
            first = np.where(head, np.minimum(self.stack.band_around(self.start)[1], self.stop), self.start)
            last = np.where(tail, np.maximum(self.stack.band_around(self.stop - 1)[0], first), self.stop)
        self.interior = [(first, last)]
        self.edges = [(self.start, first), (last, self.stop)]
