"""The passes of a sharded cast over all of a rank's shards, in torch and in Triton."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.format import BLOCKS, PlanePart
from mxshard.formats.ranges import Ints, expand_ranges
from mxshard.formats.recipe import INPUTS, Recipe
from mxshard.kernels import cast_many
from mxshard.kernels.launcher import DTYPES, Prepared, format_of
from mxshard.kernels.skew import OVERREAD
from mxshard.kernels.tiling import Rows, Tiling, extent, is_odd_cut, tile_shape, tiling
from mxshard.sharded.exchange import Exchange
from mxshard.sharded.packet import global_scales_in
from mxshard.sharded.plan import Plan
from mxshard.tensors import reference

_FEW_TILES = 1024  # about one wave of a large GPU: a second launch would cost more than a faster variant saves


class Stage(enum.Enum):
    """Each says whether it measures its own scales, writes data, and is for heads and tails."""

    MEASURE = True, False, True  # before the exchange
    SCAN = True, False, False  # the same for interiors, which only NVFP4's global scales need
    FUSED = True, True, False
    APPLY = False, True, True  # after the exchange

    def __init__(self, measures: bool, writes: bool, is_for_edges: bool) -> None:
        self.measures, self.writes, self.is_for_edges = measures, writes, is_for_edges

    def ranges(self, plan: Plan) -> list[tuple[Ints, Ints]]:
        return plan.edges if self.is_for_edges else plan.interior


class _Access(enum.IntEnum):
    """How a tile reaches memory. Each is slower than those before it."""

    ALIGNED = 0
    UNALIGNED_INPUT = 1
    RAGGED = 2
    IRREGULAR = 3


class OutputOffsets(NamedTuple):
    """Where the outputs go: the codes into the packet, and the scales where the exchange says."""

    data: Ints  # [planes, weights] of the shard's first element
    exchange: Exchange

    def parts_of(self, plan: Plan, weight: int, packet: Tensor) -> Iterator[PlanePart]:
        """Views of one shard's part of each plane."""
        stack = plan.stack.pick(weight)
        low, high = plan.formats[0].code_range(int(plan.start[weight]), int(plan.stop[weight]), stack.cols)
        global_scale = None
        if self.exchange.amax_places is not None:
            global_scale = global_scales_in(packet, plan.slot_count)[int(plan.slots[weight]) :][: stack.matrices]
        fields = self.data, self.exchange.origin, self.exchange.pitch, plan.first_row, plan.end_row
        for index, format in enumerate(plan.formats):
            data, origin, pitch, first, end = (int(field[index, weight]) for field in fields)
            grid = self.exchange.scales(packet)[origin + first * pitch : origin + end * pitch].view(-1, pitch)
            codes = packet[data : data + high - low]
            yield PlanePart(format, codes, grid[:, : stack.grid(format.block)[1]], first, global_scale)


class TorchStages:
    def __init__(self, plan: Plan, offsets: OutputOffsets, recipe: Recipe) -> None:
        self._plan = plan
        self._offsets = offsets
        self._recipe = recipe

    def bind(self, masters: Sequence[Tensor]) -> None:
        """Sets the checked, flat masters of `plan.owned`. The caller keeps them alive."""
        self._masters = masters

    def run(self, stage: Stage, packet: Tensor, amax: Tensor | None = None) -> None:
        """`amax` is NVFP4's, laid out as the buffer of its exchange."""
        plan, recipe = self._plan, self._recipe
        for starts, stops in stage.ranges(plan):
            for weight, master in zip(plan.owned, self._masters, strict=True):
                start, stop, origin = int(starts[weight]), int(stops[weight]), int(plan.start[weight])
                if start == stop:
                    continue
                part = master[start - origin : stop - origin]
                stack = plan.stack.pick(weight)
                seams = []
                if amax is not None:
                    slot, *runs = self._offsets.exchange.amax_places[weight].tolist()
                    seams = [(entry, amax[at : at + length]) for entry, at, length in (runs[:3], runs[3:]) if length]
                    if not stage.writes:
                        reference.raise_amax(part, stack, start, recipe, amax[slot:], seams)
                        continue
                low, high = recipe.format.code_range(start, stop, stack.cols)
                skipped = recipe.format.code_range(origin, origin, stack.cols)[0]
                whole = self._offsets.parts_of(plan, weight, packet)
                targets = [each._replace(data=each.data[low - skipped : high - skipped]) for each in whole]
                measures = stage.measures or amax is not None
                reference.cast(part, stack, start, targets, recipe, measure=measures, write=stage.writes, seams=seams)


class TritonStages:
    """One launch for each stage, input dtype and kind of alignment, however many weights there are."""

    job = "cast_many"
    skews_loads = True  # whether an unaligned master is read in vectors, and shifted in registers
    kernel = staticmethod(cast_many.cast_many_kernel)

    def __init__(self, plan: Plan, offsets: OutputOffsets, recipe: Recipe, device: torch.device) -> None:
        self._plan = plan
        self._device = device
        self._format = format_of(recipe, device)
        self._stack = Stack(*(side[plan.owned] for side in plan.stack))
        self._start, self._stop = plan.start[plan.owned], plan.stop[plan.owned]
        jobs = np.zeros((len(plan.owned), cast_many.FIELDS.value), dtype=np.int64)
        jobs[:, :6] = np.stack(extent(self._stack, self._start, self._stop), 1)
        self._four_bits = recipe.format.has_four_bits
        self._tile = tile_shape(self.job, self._four_bits)
        self._stages = [stage for stage in Stage if stage is not Stage.SCAN or recipe.format.has_global_scale]
        exchange = self._exchange = offsets.exchange
        for index, format in enumerate(plan.formats):
            field = cast_many.FIRST_PLANE.value + cast_many.PLANE_FIELDS.value * list(BLOCKS).index(format.kind)
            first = format.code_range(plan.start, plan.stop, plan.stack.cols)[0]
            places = [offsets.data[index] - first, exchange.origin[index], exchange.pitch[index]]
            jobs[:, field : field + 3] = np.stack(places, 1)[plan.owned]
            skews = jobs[:, field] % format.row_bytes(16)
            assert not skews[self._stack.cols % 16 == 0].any(), "regular tiles need aligned stores"
        if exchange.amax_places is not None:
            jobs[:, cast_many.FIRST_SLOT.value :] = exchange.amax_places[plan.owned]
        self._jobs = torch.from_numpy(jobs).to(device)
        self._masters = torch.zeros(len(jobs), dtype=torch.int64, device=device)
        self._addresses: list[int] | None = None
        self._extra: tuple[Tensor, ...] = ()
        # Never dropped: a captured CUDA graph may still read an earlier schedule.
        self._schedules: dict[bytes, dict[Stage, list[Prepared]]] = {}

    def bind(self, masters: Sequence[Tensor]) -> None:
        origins = self._point_at(masters)
        self._choose_schedule([master.dtype for master in masters], aligned=origins % 16 == 0)

    def run(self, stage: Stage, packet: Tensor, amax: Tensor | None = None) -> None:
        scales = self._exchange.scales(packet)
        for launch in self._schedule[stage]:
            launch(packet, scales, amax)

    def _origins(self, shards: Sequence[Tensor]) -> Ints:
        """The address that element 0 of each weight would have."""
        addresses, sizes = np.array([(s.data_ptr(), s.element_size()) for s in shards], dtype=np.int64).reshape(-1, 2).T
        return addresses - self._start * sizes

    def _point_at(self, masters: Sequence[Tensor]) -> Ints:
        origins = self._origins(masters)
        if origins.tolist() != self._addresses:
            self._upload(self._masters, origins)
            self._addresses = origins.tolist()
        return origins

    @staticmethod
    def _upload(table: Tensor, values: Ints) -> None:
        host = torch.from_numpy(values)
        table.copy_(host.pin_memory() if table.is_cuda else host, non_blocking=True)

    def _choose_schedule(self, dtypes: Sequence[torch.dtype], aligned: Ints) -> None:
        kinds = np.array([INPUTS.index(dtype) for dtype in dtypes], dtype=np.int64)
        key = (2 * kinds + aligned).tobytes()
        if key not in self._schedules:
            edges, interior = (self._work(stage, kinds, aligned) for stage in (Stage.MEASURE, Stage.FUSED))
            self._schedules[key] = {
                stage: [self._prepare(stage, *part) for part in (edges if stage.is_for_edges else interior)]
                for stage in self._stages
            }
        self._schedule = self._schedules[key]

    def _prepare(self, stage: Stage, work: Tensor, dtype: torch.dtype, tiles: Tiling) -> Prepared:
        if stage is Stage.SCAN:  # so that the cache holds what the cast reads first
            work = work.flip(0)
        tables = work, self._jobs, self._masters, *self._extra
        constants = {
            "DTYPE": DTYPES[dtype],
            "MEASURE": stage.measures,
            "WRITE": stage.writes,
            "SEAMS": stage.is_for_edges,
            "FORMAT": self._format,
            "TILING": tiles,
        }
        return Prepared(self.kernel, (len(work),), self._device, *tables, warps=tiles.warps, **constants)

    def _work(self, stage: Stage, kinds: Ints, aligned: Ints) -> list[tuple[Tensor, torch.dtype, Tiling]]:
        """The stage's tiles, in one table for each kernel variant."""
        owned = self._plan.owned
        spans = [self._stack.span(start[owned], stop[owned], self._tile) for start, stop in stage.ranges(self._plan)]
        weight, tile = np.hstack([expand_ranges(*span) for span in spans])
        access = self._access(weight, tile, aligned)
        if stage is not Stage.FUSED or self._four_bits:  # see `Rows.RAGGED`
            access[access == _Access.RAGGED] = _Access.IRREGULAR
        if 0 < len(access) < _FEW_TILES and access.min() != access.max():
            access[:] = _Access.UNALIGNED_INPUT if access.max() == _Access.UNALIGNED_INPUT else _Access.IRREGULAR
        band, across = divmod(tile, self._stack.grid(self._tile)[1][weight])
        work = np.stack([weight, band, across], 1).astype(np.int32)
        variants = len(_Access) * kinds[weight] + access
        parts = []
        for variant in np.flatnonzero(np.bincount(variants)).tolist():
            kind, level = divmod(variant, len(_Access))
            table = torch.from_numpy(work[variants == variant]).to(self._device)
            rows = {_Access.RAGGED: Rows.RAGGED, _Access.IRREGULAR: Rows.ANY}.get(_Access(level), Rows.REGULAR)
            tiles = tiling(self.job, self._four_bits, rows, level == _Access.ALIGNED, True, self.skews_loads)
            parts.append((table, INPUTS[kind], tiles))
        return parts

    def _access(self, weight: Ints, tile: Ints, aligned: Ints) -> Ints:
        """The `_Access` that each tile needs."""
        stack = self._stack

        def holds(element: Ints) -> Ints:
            return tile == stack.span(element, element + 1, self._tile)[0][weight]

        ragged = (stack.cols % 16 != 0)[weight]
        irregular = np.zeros_like(ragged)
        for cut in (self._start, self._stop):
            irregular |= holds(cut) & is_odd_cut(cut, stack.cols)[weight]
        if self.skews_loads:  # they read whole vectors, which must not pass the master's end
            irregular |= holds(np.maximum(self._stop - OVERREAD, 0)) & ~aligned[weight] & ~ragged
        kinds = [_Access.IRREGULAR, _Access.RAGGED, _Access.ALIGNED]
        return np.select([irregular, ragged, aligned[weight]], kinds, _Access.UNALIGNED_INPUT)


Stages = TorchStages | TritonStages
