"""The one place that prepares a loaded master for its first update."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import Recipe
from mxshard.runtime.dispatch import CAPTURED_TOO_EARLY, is_capturing
from mxshard.runtime.guard import Guard
from mxshard.sharded.pipeline import CastPiece
from mxshard.weights.starts import samples
from mxshard.weights.starts.samples import SAMPLES
from mxshard.weights.starts.spreading import hashed_uniform, spread
from mxshard.weights.starts.ties import move_off_ties
from mxshard.weights.unit import Unit

SEED = "_mxshard_seed"  # an attribute of the modules that `spread_masters` was given
_LOADED_UNDER_A_GRAPH = "mxshard: weights of 16 bits or fewer were loaded; run an eager step before replaying the graph"


def prepare_master(
    master: Tensor, recipe: Recipe, pieces: Callable[[], Sequence[CastPiece]], draw: Callable[[Tensor], Tensor]
) -> bool:
    """Spreads it, and returns True; or moves any ties. It waits for the device. `draw` is as for `spread`."""
    runs = samples.sample_of_runs(master).float().cpu()
    if was_quantized := samples.was_quantized(runs, recipe):
        spread(master, pieces(), recipe, draw, samples.is_in_four_bits(runs))
    else:
        _move_any_ties(master, samples.sample_of(master).float().cpu().view(torch.int32).numpy(), recipe, pieces)
    return was_quantized


def _move_any_ties(master: Tensor, sample: Ints, recipe: Recipe, pieces: Callable[[], Sequence[CastPiece]]) -> None:
    if _has_ties(master.dtype, recipe) and len(sample) and samples.came_from_16_bits(sample, recipe):
        move_off_ties(master, sample, recipe, pieces)


def _has_ties(dtype: torch.dtype, recipe: Recipe) -> bool:
    return dtype == torch.float32 and recipe.round_through != torch.bfloat16


def draws_for(name: str, model: nn.Module | None, indexer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Random numbers that depend on the weight's name and each element's place in it, and so not on the cut."""

    @functools.cache
    def key() -> int:
        modules = () if model is None else model.modules()
        seeds = (vars(module)[SEED] for module in modules if SEED in vars(module))
        return zlib.crc32(f"{next(seeds, 0)} {name}".encode())

    return lambda indices: hashed_uniform(indexer(indices), key())


class Starts:
    """Finds the loaded masters of some units before each update, since nothing tells reliably that one was loaded."""

    def __init__(self, units: Sequence[Unit], model: nn.Module | None = None) -> None:
        self._units = units
        self._model = model
        self._is_first = True
        self._guard: Guard | None = None
        self._sampled: list[tuple[Unit, str, bool]] = []  # for each row of the samples; the last says if it is FP32
        self._views: list[Tensor] = []
        self._on_release: list[weakref.ref[Tensor]] = []
        self._is_on_one_device = True
        self._copy: Tensor | None = None
        self._copied: torch.cuda.Event | None = None
        self._due: dict[Unit, dict[str, tuple[int, Ints]]] = {}  # each master's row, and its sample
        self._not_quantized: dict[tuple[Unit, str], bytes] = {}  # each master's sample
        self._latest: Tensor | None = None  # the samples on the device
        self._read_by_graphs: list[Tensor] = []

    def sample(self) -> None:
        """Starts to copy a sample of each master to the host."""
        self._copy = None
        self._due = {}
        of_units = {unit: unit.masters() for unit in self._units}
        masters = [master for each in of_units.values() for master in each.values()]
        # A master's new storage may take the address of a freed one, which a view still reads.
        if not self._views or self._guard is None or self._guard.have_moved(masters + self._views):
            self._make_views(of_units)
            self._latest = None
            self._guard = Guard(masters + self._views)
            self._is_on_one_device = len({view.device for view in self._views}) == 1
        if not self._views:
            return
        joined = self._joined()
        if is_capturing():
            self._refuse_loads_at_each_replay(joined)
            return
        self._latest = joined
        self._copy = joined.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def _joined(self) -> Tensor:
        device = self._views[0].device
        return torch.cat(self._views if self._is_on_one_device else [view.to(device) for view in self._views]).float()

    def _refuse_loads_at_each_replay(self, joined: Tensor) -> None:
        """A replay can prepare nothing, so it fails if a master has come to look loaded since the last eager step."""
        if self._latest is None:
            raise RuntimeError(CAPTURED_TOO_EARLY)
        self._read_by_graphs.append(self._latest)
        recipe = self._units[0].recipe
        rows = torch.stack([joined, self._latest]).view(torch.int32).view(2, -1, SAMPLES)
        looks_loaded = samples.is_on_fp8_values(rows, recipe)
        if all(_has_ties(view.dtype, recipe) for view in self._views):
            looks_loaded |= samples.came_from_16_bits(rows, recipe)
        torch._assert_async((looks_loaded[1] | ~looks_loaded[0]).all(), _LOADED_UNDER_A_GRAPH)

    def prepare(self, unit: Unit) -> None:
        """Readies those of the unit's masters whose samples look loaded."""
        if self._copy is not None:
            self._examine(self._copy)
        if due := self._due.pop(unit, None):
            masters = unit.masters()
            pieces = functools.cache(unit.pieces)
            for name, (row, sample) in due.items():
                self._prepare(unit, name, masters[name], sample, pieces)
                self._sample_again(row, masters[name])

    def _sample_again(self, row: int, master: Tensor) -> None:
        assert self._latest is not None
        sample = samples.sample_of(master)
        with torch.inference_mode():  # the samples may have been taken in it
            self._latest[row * SAMPLES :][: len(sample)].copy_(sample, non_blocking=True)

    def prepare_all(self) -> None:
        for unit in self._units:
            self.prepare(unit)

    def prepare_now(self) -> None:
        """Samples and prepares all masters, which makes the host wait for the device."""
        self.sample()
        self.prepare_all()

    def _prepare(
        self, unit: Unit, name: str, master: Tensor, sample: Ints, pieces: Callable[[], dict[str, list[CastPiece]]]
    ) -> None:
        as_cast = master.data.mT.contiguous() if name in unit.transposed else master
        indexer = functools.cache(lambda: unit.indexer(name, pieces()[name][0]))
        draw = draws_for(name, self._model, lambda indices: indexer()(indices))
        if self._not_quantized.get((unit, name)) == sample.tobytes():  # a second look would wait for the device
            _move_any_ties(as_cast, sample, unit.recipe, lambda: pieces()[name])
        elif not prepare_master(as_cast, unit.recipe, lambda: pieces()[name], draw):
            self._not_quantized[unit, name] = sample.tobytes()
        if as_cast is not master:
            master.data.copy_(as_cast.mT)

    def _make_views(self, of_units: dict[Unit, dict[str, Tensor]]) -> None:
        views: list[Tensor] = []
        self._views = views
        self._sampled, self._on_release = [], []

        def release(_: object) -> None:
            """The views must not keep the memory of a model that has left the device."""
            views.clear()

        for unit, masters in of_units.items():
            for name, master in masters.items():
                if master.data_ptr() and master.is_contiguous():  # the cast reports one that is unsound, on all ranks
                    sample = samples.sample_of(master)
                    views += [each for each in (sample, sample.new_zeros(SAMPLES - len(sample))) if len(each)]
                    self._sampled.append((unit, name, master.dtype == torch.float32))
                    self._on_release.append(weakref.ref(master, release))

    def _examine(self, copy: Tensor) -> None:
        if self._copied is not None:
            self._copied.synchronize()
        rows = copy.view(torch.int32).view(-1, SAMPLES).numpy()
        recipe = self._units[0].recipe
        is_narrow = samples.came_from_16_bits(rows, recipe)
        is_quantized = samples.is_on_fp8_values(rows, recipe) | samples.repeats_mantissas(rows)
        for row in np.flatnonzero(is_narrow | is_quantized | self._is_first):
            unit, name, is_fp32 = self._sampled[row]
            if is_fp32 or is_quantized[row] or self._is_first:
                self._due.setdefault(unit, {})[name] = int(row), rows[row]
        self._copy = None
        self._is_first = False
