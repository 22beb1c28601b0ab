"""`spread_masters`: the cure for a start from weights that were already quantized."""

from __future__ import annotations

import math
import warnings
import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from mxshard.formats.blocks import BAND
from mxshard.formats.format import E2M1, E4M3
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.policy.selection import choose, weights_of
from mxshard.runtime.checks import check_int, check_recipe
from mxshard.sources.view import Source, view_of
from mxshard.tensors import reference
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.amax import amax_of_each
from mxshard.weights.masters import Master, MasterView
from mxshard.weights.starting_points import is_in_four_bits, sample_of, sample_of_runs, was_quantized

_SPREAD_AT_ONCE = 1 << 22


def spread_masters(
    source: Source, *, seed: int = 0, recipe: Recipe | None = None, group: dist.ProcessGroup | None = None
) -> list[str]:
    """Moves each master that was quantized before to a seeded place inside its rounding interval.

    The cast keeps its bytes, and small updates then change it as often as they should. The result does not depend on
    how the masters are cut. Call it on every rank, after the weights are loaded.

    Args:
        source: A model, sharded or not, or a `ZeroOptimizer`, as for `export`.
        recipe: For a source that does not train with one yet. By default, `SQUARE`.
        group: As for `export`.

    Returns:
        The names of the weights that were spread. Frozen weights, and those that were never quantized, are left.
    """
    view = view_of(source, group)

    def check_and_choose() -> dict[str, tuple[Master, Recipe]]:
        check_int("seed", seed, 0)
        return _cast_masters(view, recipe)

    spread, had_four_bits = [], False
    trained = {name for name, param, _ in weights_of(view.model) if param.requires_grad}
    chosen = view.together(
        check_and_choose, lambda chosen: {"seed": seed, "the trained weights": [*filter(trained.__contains__, chosen)]}
    )
    with torch.no_grad():
        amax: dict[str, Tensor] = {}
        for each in dict.fromkeys(its_recipe for _, its_recipe in chosen.values()):
            amax |= amax_of_each(
                {name: master for name, (master, its) in chosen.items() if its == each}, each, view.device
            )
        for name, (master, its_recipe) in chosen.items():
            if name not in trained:
                continue
            whole = master.gather(view.device)
            if _is_quantized(whole, its_recipe, amax.get(name)):
                if recipe is None and master.policy is None:
                    runs = sample_of_runs(whole).float().abs()
                    had_four_bits |= bool(runs.any()) and is_in_four_bits(runs)
                _spread(whole, its_recipe, amax.get(name), zlib.crc32(f"{seed} {name}".encode()))
                master.store(whole)
                spread.append(name)
    if had_four_bits:
        warnings.warn(
            "These weights had four bits, and were spread for training in MXFP8. To train in four bits, load them "
            "again, and pass that recipe to spread_masters. Pass recipe=mxshard.SQUARE to silence this.",
            stacklevel=2,
        )
    if not spread:
        warnings.warn("spread_masters changed nothing, since no trained weight was quantized before", stacklevel=2)
    return spread


def _cast_masters(view: MasterView, given: Recipe | None) -> dict[str, tuple[Master, Recipe]]:
    """Frozen ones too, since a trained weight may share their global scale."""
    check_recipe(given or SQUARE)
    weights, chosen = weights_of(view.model), {}
    is_training = any(master.policy for master in view.masters.values())
    skipped = {} if is_training else choose(view.model, weights, None)
    for name, param, _ in weights:
        master = view.master_of(param)
        if master.is_held_as_bytes or name in skipped or (is_training and not master.policy):
            continue
        recipe = master.recipe or given or SQUARE
        if given not in (None, recipe):
            raise ValueError(f"recipe is {given}, but source trains with {recipe}; leave recipe out")
        if master.values.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values; load the weights first")
        chosen[name] = master, recipe
    return chosen


def _is_quantized(whole: Tensor, recipe: Recipe, amax: Tensor | None) -> bool:
    sample = sample_of(whole).float().cpu().view(torch.int32).numpy()
    if was_quantized(sample):
        return True
    again = quantize(whole, recipe, amax=amax).dequantize(whole.dtype)
    # NVFP4's values are seldom BF16's, so a checkpoint holds them rounded, and its amax too.
    return torch.equal(again, whole) if amax is None else torch.allclose(again, whole, rtol=2**-6, atol=0)


def _spread(whole: Tensor, recipe: Recipe, amax: Tensor | None, key: int) -> None:
    """In place, some bands at a time."""
    rows, start = max(_SPREAD_AT_ONCE // whole.shape[-1] // BAND, 1) * BAND, 0
    for number, matrix in enumerate(whole.view(-1, *whole.shape[-2:])):
        for x in matrix.split(rows):
            places = hashed_uniform(torch.arange(start, start + x.numel(), device=x.device).view_as(x), key)
            x.copy_(_moved(x, places, recipe, None if amax is None else amax.view(-1)[number]))
            start += x.numel()


def _moved(x: Tensor, places: Tensor, recipe: Recipe, amax: Tensor | None) -> Tensor:
    planes = quantize(x, recipe, amax=amax).planes.values()
    lows, highs = zip(*(_interval(x, plane, recipe) for plane in planes), strict=True)
    # The ends are ties, and a value must not reach them when it is rounded to a narrower dtype.
    margin = 0.51 * max(torch.finfo(x.dtype).eps, torch.finfo(recipe.round_through or x.dtype).eps, 2**-20)
    low, high = torch.stack(lows).amax(0) * (1 + margin), torch.stack(highs).amin(0) * (1 - margin)
    # Zeros stay in FP8, where they were zeros before. Four bits round a tenth of all elements to zero.
    moves = low > 0 if not recipe.format.has_four_bits else high > torch.finfo(torch.float32).tiny
    if amax is not None:
        moves &= reference.round_through(x, recipe).abs() < amax
    moved = torch.where(moves, (low + places * (high - low)).copysign(x).to(x.dtype), x)
    # Where a dtype's or a scale's range ends, the intervals are not as regular, and such elements stay.
    for old, new in zip(planes, quantize(moved, recipe, amax=amax).planes.values(), strict=True):
        keeps_bytes = (_code_of_each(old) == _code_of_each(new)) & (_byte_of_each(old) == _byte_of_each(new))
        moved = torch.where(keeps_bytes, moved, x)
    return moved


def _edges_of(codes: Tensor, element: torch.dtype) -> tuple[Tensor, Tensor]:
    """The magnitudes between which values round to each code, up to the largest that there is."""
    count = 8 if element == E2M1 else 128
    values = reference.values_of(torch.arange(count, dtype=torch.uint8, device=codes.device), element)
    values = values[values.isfinite()]
    edges = torch.cat([values[:1], (values[1:] + values[:-1]) / 2, values[-1:]])
    index = (codes.long() % count).clamp(max=len(values) - 1)
    return edges[index], edges[index + 1]


def _interval(x: Tensor, plane: Plane, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The magnitudes between which each element keeps its code, and its block keeps its scale."""
    byte, largest = _byte_of_each(plane), recipe.format.largest
    low, high = _edges_of(_code_of_each(plane), recipe.element)
    scale = reference.scale_values(byte, plane.global_scale)
    if plane.global_scale is not None:
        least_amax, most_amax = (largest * edge / plane.global_scale for edge in _edges_of(byte, E4M3))
        sets_the_scale = high == largest
        return torch.maximum(low * scale, least_amax * sets_the_scale), most_amax.where(sets_the_scale, high * scale)
    least_amax = scale * (largest / 2 if recipe.rounding == "up" else 2 ** math.floor(math.log2(largest)))
    sets_the_scale = x.abs() > least_amax if recipe.rounding == "up" else x.abs() >= least_amax
    return torch.maximum(low * scale, least_amax * sets_the_scale), high * scale


def _code_of_each(plane: Plane) -> Tensor:
    codes = plane.bytes()[0]
    return reference.unpack_pairs(codes, plane.shape[-1]) if plane.format.has_four_bits else codes


def _byte_of_each(plane: Plane) -> Tensor:
    """That of each element's scale."""
    (height, width), (rows, cols) = plane.format.block, plane.shape
    return plane.bytes()[1].repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :cols]


def hashed_uniform(indices: Tensor, key: int) -> Tensor:
    """A hash of each index, as a float32 in [0, 1). Unlike torch's generators, it is the same on every device."""
    bits = (indices ^ (indices >> 32) ^ key) & 0xFFFFFFFF
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B + key) & 0xFFFFFFFF
    return (bits >> 8).float() / (1 << 24)
