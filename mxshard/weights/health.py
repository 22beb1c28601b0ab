"""Whether quantization is hurting, judged on a sample of whole blocks that does not depend on the cut."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mxshard.formats.blocks import BAND, Stack
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import Recipe
from mxshard.policy.selection import weights_of
from mxshard.sharded.pipeline import CastPiece
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.amax import amax_of_each
from mxshard.weights.masters import Master, MasterView, local_part, max_over_ranks
from mxshard.weights.starts.preparing import draws_for, prepare_master

_TILES = 4  # along each side of a weight's sample; a tile is a band high and as wide
_SIDE = _TILES * BAND
_JUDGED_AT_ONCE = 128  # weights; each needs about 1 MB, and a model of experts may have 20,000
_SHOWN = 3
_NOT_HELD = torch.iinfo(torch.int32).min  # the bits of -0.0, which any other value exceeds


class WeightHealth(NamedTuple):
    """The figures of one weight.

    Attributes:
        error: The norm of the cast's error, over that of the master.
        flushed: The share of the master's nonzero elements whose cast is zero.
        movement: How far the cast has moved along the master's move since the last call, over the length of that move.
            1 is right. None at the first call, or if the master has not moved.
    """

    error: float
    flushed: float
    movement: float | None


@dataclass(frozen=True)
class Health:
    """`weights` has each cast weight that has a master, by name. Print it for the worst few."""

    weights: dict[str, WeightHealth]

    def summary(self) -> dict[str, float]:
        """For a logger: the mean and the worst of each figure."""
        figures: dict[str, float] = {}
        for figure in WeightHealth._fields:
            if ranked := [getattr(self.weights[name], figure) for name in self._worst_first(figure)]:
                figures |= {f"{figure}_mean": statistics.fmean(ranked), f"{figure}_worst": ranked[0]}
        return figures

    def _worst_first(self, figure: str) -> list[str]:
        values = {name: value for name, each in self.weights.items() if (value := getattr(each, figure)) is not None}
        ideal = 1 if figure == "movement" else 0
        return sorted(values, key=lambda name: -math.inf if math.isnan(values[name]) else -abs(values[name] - ideal))

    def __str__(self) -> str:
        worst = dict.fromkeys(name for figure in WeightHealth._fields for name in self._worst_first(figure)[:_SHOWN])
        summary = self.summary()
        means = [summary.get(f"{figure}_mean") for figure in WeightHealth._fields]
        rows = {name: self.weights[name] for name in worst} | {f"mean of {len(self.weights)}": means}
        width = max(map(len, ["weight", *rows]))
        lines = [f"{'weight':{width}}   error  flushed  movement"]
        for name, (error, flushed, movement) in rows.items():
            moved = "-" if movement is None else f"{movement:.2f}"
            lines.append(f"{name:{width}}  {error or 0:6.2%}  {flushed or 0:7.2%}  {moved:>8}")
        return "\n".join(lines)


class HealthCheck:
    """It holds nothing, and costs nothing, until it is first called."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[Tensor, Tensor]] = {}  # of this rank's part: in the sample, and in the master
        self._earlier: dict[str, Tensor] = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, view: MasterView, recipe: Recipe | None) -> Health:
        """Collective. Every rank gets the same result."""
        named = {name: view.master_of(param) for name, param, _ in weights_of(view.model)}
        masters = {name: each for name, each in named.items() if each.policy and not each.is_held_as_bytes}
        if recipe is None or not masters:
            return Health({})
        samples = view.together(
            lambda: {name: self._own_part(name, each, view.device) for name, each in masters.items()}
        )
        samples = max_over_ranks(samples, masters)
        amax = amax_of_each(masters, recipe, view.device)
        for name, of_matrices in amax.items():
            stack = _as_cast(masters[name])
            matrices = _sampled_along(stack.rows, stack.matrices)[::BAND].clamp(min=0) // stack.rows
            samples[name] = torch.cat([samples[name], of_matrices.view(-1)[matrices].view(torch.int32)])
        names = list(samples)
        figures = []
        for start in range(0, len(names), _JUDGED_AT_ONCE):
            some = {name: samples[name] for name in names[start : start + _JUDGED_AT_ONCE]}
            figures += self._judge(some, masters, view.model, recipe)
        return Health(dict(zip(names, figures, strict=True)))

    def _judge(
        self, samples: dict[str, Tensor], masters: dict[str, Master], model: nn.Module, recipe: Recipe
    ) -> list[WeightHealth]:
        """For NVFP4, a sample ends with the amax of each of its bands' matrices."""
        now = torch.stack(list(samples.values())).view(torch.float32)
        on_host = dict(zip(samples, now.cpu(), strict=True))
        earlier = [self._earlier.get(name, sample) for name, sample in on_host.items()]
        prepared = [
            _as_first_updated(sample, name, _as_cast(masters[name]), model, recipe) if name in self._earlier else sample
            for name, sample in zip(samples, earlier, strict=True)
        ]
        self._earlier |= on_host
        # Preparing a loaded master is no update, so it must not count as movement.
        as_loaded, as_prepared = torch.stack(earlier).to(now.device), torch.stack(prepared).to(now.device)
        was_prepared = (now - as_prepared).square().sum(1) < (now - as_loaded).square().sum(1)
        before = torch.where(was_prepared[:, None], as_prepared, as_loaded)
        casts = (_cast(each, recipe)[0].dequantize().flatten(1) for each in (before, now))
        return _figures(before[:, : _SIDE**2], now[:, : _SIDE**2], *casts)

    def _own_part(self, name: str, master: Master, device: torch.device) -> Tensor:
        """The float32 bits of the sample's elements that this rank holds."""
        if master.values.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values; load the weights first")
        values = local_part(master.values).detach().reshape(-1)
        if name not in self._places:
            indices = _sampled_indices(stack := _as_cast(master))
            if master.is_transposed:
                matrix, row, col = torch.unravel_index(indices.clamp(min=0), stack)
                indices = ((matrix * stack.cols + col) * stack.rows + row).masked_fill(indices < 0, -1)
            local = master.local_indices(indices.clamp(min=0)).masked_fill(indices < 0, -1)
            self._places[name] = (local >= 0).nonzero().view(-1).to(device), local[local >= 0].to(values.device)
        in_sample, in_master = self._places[name]
        held = values[in_master.to(values.device)].to(device, torch.float32).view(torch.int32)
        return torch.full((_SIDE * _SIDE,), _NOT_HELD, dtype=torch.int32, device=device).index_copy_(0, in_sample, held)


def _as_cast(master: Master) -> Stack:
    matrices, rows, cols = Stack.of(master.shape)
    return Stack(matrices, cols, rows) if master.is_transposed else Stack(matrices, rows, cols)


def _sampled_along(length: int, repeats: int) -> Tensor:
    tiles, across = repeats * ceil_div(length, BAND), ceil_div(length, BAND)
    chosen = torch.arange(_TILES, device="cpu")[:, None] * max(tiles - 1, _TILES - 1) // (_TILES - 1)
    inner = chosen % across * BAND + torch.arange(BAND, device="cpu")
    return (chosen // across * length + inner).masked_fill((inner >= length) | (chosen >= tiles), -1).view(-1)


def _sampled_indices(stack: Stack) -> Tensor:
    """Flat indices of tiles that are spread evenly over the weight, and -1 beyond its edges."""
    rows, cols = _sampled_along(stack.rows, stack.matrices)[:, None], _sampled_along(stack.cols, 1)
    return (rows * stack.cols + cols).masked_fill((rows < 0) | (cols < 0), -1).view(-1)


def _cast(samples: Tensor, recipe: Recipe) -> list[Plane]:
    bands, amax = samples[:, : _SIDE**2].reshape(-1, _TILES, BAND, _SIDE), samples[:, _SIDE**2 :].contiguous()
    return list(quantize(bands.contiguous(), recipe, amax=amax if amax.numel() else None).planes.values())


def _as_first_updated(sample: Tensor, name: str, stack: Stack, model: nn.Module, recipe: Recipe) -> Tensor:
    """What `prepare_master` would make of it."""

    def pieces() -> list[CastPiece]:
        return [CastPiece(Stack(_TILES, BAND, _SIDE), 0, [plane.as_part() for plane in _cast(sample[None], recipe)])]

    draw = draws_for(name, model, lambda indices: _sampled_indices(stack)[indices])
    prepare_master((prepared := sample.clone())[: _SIDE**2], recipe, pieces, draw)
    return prepared


def _figures(before: Tensor, now: Tensor, cast_before: Tensor, cast_now: Tensor) -> list[WeightHealth]:
    move = (now - before).double()
    of_error = (cast_now - now).double().square(), now.double().square()
    of_flushed = (cast_now == 0) & (now != 0), now != 0
    of_movement = (cast_now - cast_before) * move, move.square()
    terms = *of_error, *of_flushed, *of_movement
    sums = torch.stack([term.sum(1, dtype=torch.float64) for term in terms], 1).tolist()
    return [
        WeightHealth(math.sqrt(error / (norm or 1)), flushed / (nonzero or 1), along / moved if moved else None)
        for error, norm, flushed, nonzero, along, moved in sums
    ]
