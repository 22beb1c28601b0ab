"""Tells from samples whether plain weights were quantized before, and whether a cast would round their update away."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mxshard.formats.recipe import MXFP4, NVFP4, NVFP4_SQUARE, SQUARE, Recipe
from mxshard.policy.fused_layers import fused_layer_of, scale_groups
from mxshard.tensors.reference import e2m1_level
from mxshard.weights.masters import Master, MasterView, local_part
from mxshard.weights.starting_points import RUN, SAMPLES, is_in_four_bits, sample_of_runs, step_of

_MOST_WEIGHTS = 1024  # of a model, that are examined for an update which would be lost
_MOST_CROWDING = 0.075  # the mean cosine of the places; about half the share of an update that is lost
_MOST_STRAYS = 0.01  # the share of a rowwise NVFP4 weight's values that a subnormal scale may put between E2M1's
_MOST_MANTISSAS = 16  # of NVFP4 under one global scale: E4M3's eight, times E2M1's two
_FOUR_BIT_RECIPES = {"NVFP4": NVFP4, "NVFP4_SQUARE": NVFP4_SQUARE, "MXFP4": MXFP4}


def check_that_no_update_rounds_back(masters: Mapping[str, Tensor], recipe: Recipe, others: Iterable[str]) -> None:
    """Refuses weights that crowd around quantized values without being on them. Those would round back.

    In four bits, an update to FP8 values fares no better: it flips all those that are ties. `others` names the
    model's weights that this cast leaves out.
    """
    names = sorted(masters, key=lambda name: zlib.crc32(name.encode()))[:_MOST_WEIGHTS]
    examined = {name: masters[name] for name in names}
    samples = _samples(examined)
    if note := _note_on_rounding_again(examined, samples, recipe, others):
        warnings.warn(note, stacklevel=1)
    in_fp8 = {name: _places_in_fp8(runs, recipe) for name, runs in samples.items()}
    # Few values may lie anywhere, as the 8 of FP8 do under a scale that is no power of two. BF16 has 16 places.
    moved = {name: places for name, places in in_fp8.items() if len(places.unique()) >= 12}
    if not (recipe.format.has_four_bits or _most_crowded(moved)):
        return
    moved = {name: places for name, places in moved.items() if not is_in_four_bits(samples[name])}
    in_four_bits = {name: _places_in_four_bits(samples[name]) for name in moved if recipe.format.has_four_bits}
    if name := _most_crowded(moved) or _most_crowded(in_four_bits):
        raise ValueError(
            f"{name} and others are quantized weights with a small update, which a cast would round away. With LoRA, "
            "pass the PEFT model to mxshard.export in place of merging it. For a full fine-tune, call "
            "mxshard.spread_masters before it. Or serve this model in BF16. "
            "If training saw the cast of these weights, export its source, or give the cast --accept-rounding."
        )


def note_on_rounding_again(weights: Mapping[str, Tensor], recipe: Recipe, others: Iterable[str]) -> str | None:
    """For weights that were loaded from four bits, if this cast to four bits changes them. It communicates nothing."""
    loaded = {name: each for name, each in weights.items() if not each.is_meta}
    return _note_on_rounding_again(loaded, _samples(loaded), recipe, others)


def quantized_before(masters: Mapping[str, Master], recipe: Recipe, view: MasterView) -> set[str]:
    """Collective. Those that are quantized on every rank: for a recipe of four bits, as plain values in its format."""
    samples = _samples({name: master.values for name, master in masters.items() if not master.is_held_as_bytes})
    others = {name for name, runs in samples.items() if runs.any() and not _is_quantized(runs, recipe)}
    if recipe.format.has_four_bits:
        others |= {name for name, master in masters.items() if master.is_held_as_bytes}
    for comm in view.comms:
        others = others.union(*comm.share(others, view.device))
    return masters.keys() - others


def _samples(masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs of each master's magnitudes on this rank, in FP32 on the CPU, after one wait for the device."""
    parts = [local_part(master).detach().reshape(-1) for master in masters.values()]
    parts = [sample_of_runs(part).to(parts[0].device, torch.float32) for part in parts]
    samples = torch.cat(parts).abs().cpu().split([len(part) for part in parts]) if parts else ()
    return dict(zip(masters, samples, strict=True))


def _note_on_rounding_again(
    weights: Mapping[str, Tensor], samples: Mapping[str, Tensor], recipe: Recipe, others: Iterable[str]
) -> str | None:
    in_this_format = {}
    for name, runs in samples.items() if recipe.format.has_four_bits else ():
        if (earlier := _four_bit_recipe_behind(runs)) is None:
            continue
        if (format := _FOUR_BIT_RECIPES[earlier].format) == recipe.format:
            in_this_format[name] = local_part(weights[name])
        elif format.has_global_scale or recipe.format.has_global_scale:  # a sample does not show the tiles of MXFP4
            return (
                f"{name} holds the values of a cast with mxshard.{earlier}, which this cast to four bits rounds again; "
                f'pass recipe=mxshard.{earlier}, and "{format.name.lower()}" as any frozen or format'
            )
    return _note_on_other_global_scales(in_this_format, recipe, others) if recipe.format.has_global_scale else None


def _note_on_other_global_scales(parts: Mapping[str, Tensor], recipe: Recipe, others: Iterable[str]) -> str | None:
    """For this rank's parts of weights with NVFP4's values. A stack's first matrix stands for the rest."""
    groups = scale_groups({name: part.shape for name, part in parts.items()}, recipe)
    left_out = {fused_layer_of(name): name for name in others}
    matrices = {name: part[(0,) * (part.dim() - 2)] for name, part in parts.items() if part.dim() > 1}
    mantissas: dict[str, set[float]] = {}
    for name, runs in _samples(matrices).items():
        if (group := groups.get(name, name)) in left_out:
            return (
                f"{name} holds NVFP4 values, and is cast without {left_out[group]}, with which it shares a global "
                "scale, so it may be rounded again; cast both or neither"
            )
        whole = runs[runs >= torch.finfo(torch.float16).tiny]  # smaller ones may have lost bits in a checkpoint
        mantissas.setdefault(group, set()).update(whole.frexp().mantissa.tolist())
        if len(mantissas[group]) > _MOST_MANTISSAS:
            return (
                f"{name} is in a layer that holds NVFP4 values under several global scales. Engines fuse it, so this "
                "cast gives it one, and rounds it again; to keep the values, exclude the weights of such layers"
            )
    return None


def _four_bit_recipe_behind(runs: Tensor) -> str | None:
    """The name of that which gave these values. It is None too if the runs straddle blocks, or have too few values."""
    if not is_in_four_bits(runs, blocks=1) or len(runs.unique()) < 8:
        return None
    if not _places_in_fp8(runs, SQUARE).any():
        return "MXFP4"
    places = _places_in_four_bits(runs)  # in a tile, most rows lack the largest value, and so miss the whole numbers
    return "NVFP4_SQUARE" if ((places - places.round()).abs() > 0.1).float().mean() > _MOST_STRAYS else "NVFP4"


def _places_in_fp8(runs: Tensor, recipe: Recipe) -> Tensor:
    """Of the values that are not zero: from 0, on an FP8 value, up to 1."""
    step = step_of(SQUARE if recipe.format.has_four_bits else recipe)
    return (runs[runs > 0].view(torch.int32) & (step - 1)) / step


def _places_in_four_bits(runs: Tensor) -> Tensor:
    """Whole numbers on E2M1's values, if the largest of a run is 6. That one and the smallest tell nothing."""
    sizes = 6 * runs / runs.amax(1, keepdim=True)
    return e2m1_level(sizes[(sizes > 0.75) & (sizes < 5)])


def _is_quantized(runs: Tensor, recipe: Recipe) -> bool:
    is_in_fp8 = not _places_in_fp8(runs, recipe).any()  # as MXFP4's values are too
    if recipe.format.has_four_bits:
        return is_in_four_bits(runs) and is_in_fp8 != recipe.format.has_global_scale
    return is_in_fp8 or is_in_four_bits(runs)


def _most_crowded(places: Mapping[str, Tensor]) -> str | None:
    """None unless they crowd, all taken together."""
    cosines = {name: torch.cos(2 * math.pi * each) for name, each in places.items() if len(each)}
    pooled = torch.cat([torch.zeros(0, device="cpu"), *cosines.values()])
    is_crowded = len(pooled) >= SAMPLES * RUN and pooled.mean() > _MOST_CROWDING
    return max(cosines, key=lambda name: float(cosines[name].mean())) if is_crowded else None
