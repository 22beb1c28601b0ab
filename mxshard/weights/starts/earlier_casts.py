"""Tells from samples whether plain weights were quantized before, and whether a cast would round their update away."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from mxshard.formats.recipe import MXFP4, NVFP4, NVFP4_SQUARE, SQUARE, Recipe
from mxshard.policy.default_rule import unwrapped_path
from mxshard.policy.fused_layers import fused_layer_of, scale_groups
from mxshard.tensors.reference import e2m1_level
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import Master, MasterView, local_part
from mxshard.weights.starts.samples import RUN, SAMPLES, is_in_four_bits, sample_of_runs, step_of

_MOST_WEIGHTS = 1024  # of a model, that are examined
_MOST_CROWDING = 0.075  # the mean cosine of the places; about half the share of an update that is lost
_MOST_CROWDING_AT_TIES = 0.25  # the same, within a BF16 step; about half the share that an update gains
_MOST_STRAYS = 0.05  # of rowwise NVFP4's values, the share that a merge or a subnormal scale puts between E2M1's
_MOST_MANTISSAS = 16  # of NVFP4 under one global scale: E4M3's eight, times E2M1's two
_FOUR_BIT_RECIPES = {"NVFP4": NVFP4, "NVFP4_SQUARE": NVFP4_SQUARE, "MXFP4": MXFP4}


def check_that_no_update_rounds_back(
    weights: Mapping[str, Tensor], cast: Mapping[str, Sequence[int]], recipe: Recipe, frozen: Collection[str] = ()
) -> None:
    """Refuses weights that crowd around quantized values without being on them. Those would round back.

    In four bits, an update to FP8 values fares no better: it flips all those that are ties.
    Weights in four bits that this cast would round again are refused too, as is a merge into `frozen` ones that flips
    their ties.
    `weights` are all of the model's, or this rank's parts of them, and `cast` has the whole shapes of those to cast.
    """
    samples = _samples({name: weights[name] for name in _some_of(cast)})
    if recipe.format.has_four_bits:
        _check_sampled_four_bits(samples, weights, cast, recipe)
    else:
        _check_that_no_merge_flips_ties({name: runs for name, runs in samples.items() if name in frozen}, recipe)
    in_fp8 = {name: _places_in_fp8(runs, recipe) for name, runs in samples.items()}
    # Under a scale that is no power of two, unchanged FP8 weights take 8 places between two codes. BF16 takes 16.
    moved = {name: places for name, places in in_fp8.items() if len(places.unique()) >= 12}
    if not (recipe.format.has_four_bits or _most_crowded(moved)):
        return
    moved = {name: places for name, places in moved.items() if not is_in_four_bits(samples[name])}
    in_four_bits = {name: _places_in_four_bits(samples[name]) for name in moved if recipe.format.has_four_bits}
    if name := _most_crowded(moved) or _most_crowded(in_four_bits):
        to_train_with = recipe.format.name if recipe.format.has_four_bits else "SQUARE"
        raise ValueError(
            f"{name} and others are quantized weights with a small update, which a cast would round away. With LoRA, "
            "pass the PEFT model to mxshard.export in place of merging it. For a full fine-tune, train under mxshard "
            f"with recipe=mxshard.{to_train_with}, and export the source that trains. Or serve this model in more bits."
        )


def _check_that_no_merge_flips_ties(samples: Mapping[str, Tensor], recipe: Recipe) -> None:
    """In FP32, a small update leaves a BF16 base next to its ties, and each then rounds to the side of its update."""
    bf16_steps = step_of(recipe) >> 16  # between two FP8 values
    from_a_tie = {name: (_places_in_fp8(runs, recipe) - 0.5) * bf16_steps for name, runs in samples.items()}
    near = {name: each[(each != 0) & (each.abs() < 0.5)] for name, each in from_a_tie.items()}
    varied = {name: each for name, each in near.items() if len(each.unique()) > _MOST_MANTISSAS}
    if name := _most_crowded(varied, fewest=128, most=_MOST_CROWDING_AT_TIES):
        raise ValueError(
            f"{name} and others are BF16 weights with a small update, which a cast would amplify. With LoRA, pass the "
            "PEFT model to mxshard.export in place of merging it. Or convert the merged model to BF16."
        )


def check_not_rounded_again(
    weights: Mapping[str, Tensor],
    cast: Mapping[str, Sequence[int]],
    recipe: Recipe,
    inputs_first: Collection[str] = (),
    transposed: Collection[str] = (),
) -> None:
    """Refuses plain weights that were decoded from four bits, if this cast to four bits changes them.

    A checkpoint's blocks lie down the columns of those that are `inputs_first`, as do the cast's if they are
    `transposed`.
    """
    plain = {name: each for name, each in weights.items() if not (each.is_meta or isinstance(each, ByteBacked))}
    for name in [name for name in inputs_first if name in plain and local_part(plain[name]).dim() > 1]:
        corner = local_part(plain[name]).detach().flatten(0, -2)[:64, :256].T
        if name in transposed:
            plain[name] = corner
            cast = {**cast, name: corner.shape}
        elif is_in_four_bits(_samples({name: corner})[name]):
            raise ValueError(
                f"{name} holds values of four bits in blocks along its inputs, which this cast along its outputs "
                "would round again; load it with mxshard.from_pretrained, or train it with recipe=mxshard.SQUARE"
            )
    samples = _samples({name: plain[name] for name in _some_of(cast.keys() & plain.keys())})
    _check_sampled_four_bits(samples, plain, cast, recipe)


def quantized_before(masters: Mapping[str, Master], recipe: Recipe, view: MasterView) -> set[str]:
    """Collective. Those that are quantized on every rank: for a recipe of four bits, as plain values in its format."""
    samples = _samples({name: master.values for name, master in masters.items() if not master.is_held_as_bytes})
    others = {name for name, runs in samples.items() if runs.any() and not _is_quantized(runs, recipe)}
    if recipe.format.has_four_bits:
        others |= {name for name, master in masters.items() if master.is_held_as_bytes}
    return masters.keys() - view.on_any_rank(others)


def _some_of(names: Iterable[str]) -> list[str]:
    """From all over the model, and with the weights of a fused layer together."""
    return sorted(names, key=lambda name: (zlib.crc32((fused_layer_of(name) or name).encode()), name))[:_MOST_WEIGHTS]


def _samples(masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs of each master's magnitudes on this rank, in FP32 on the CPU, after one wait for the device."""
    parts = [local_part(master).detach().reshape(-1) for master in masters.values()]
    parts = [sample_of_runs(part).to(parts[0].device, torch.float32) for part in parts]
    samples = torch.cat(parts).abs().cpu().split([len(part) for part in parts]) if parts else ()
    return dict(zip(masters, samples, strict=True))


def _check_sampled_four_bits(
    samples: Mapping[str, Tensor], weights: Mapping[str, Tensor], cast: Mapping[str, Sequence[int]], recipe: Recipe
) -> None:
    in_nvfp4 = {}
    for name, runs in samples.items():
        if cast[name][-1] % runs.shape[1] or (earlier := _four_bit_recipe_behind(runs)) is None:
            continue
        format = _FOUR_BIT_RECIPES[earlier].format
        if not (format.has_global_scale or recipe.format.has_global_scale):  # a sample does not show the tiles of MXFP4
            continue
        if earlier == "MXFP4" and recipe.format.block[0] == 1 and (runs.amax(1).frexp().mantissa == 0.75).all():
            continue  # each block's largest value is 6 times a power of two, so NVFP4 holds the same values
        if format != recipe.format:
            raise ValueError(
                f"{name} holds the values of a cast with mxshard.{earlier}, which this cast to four bits rounds again; "
                f'pass recipe=mxshard.{earlier}, and "{format.name.lower()}" as any frozen or format'
            )
        in_nvfp4[name] = cast[name]
    if in_nvfp4:
        groups = scale_groups(in_nvfp4, recipe)
        _check_one_global_scale(_samples_of_single_matrices(samples, weights, in_nvfp4), groups)
        _check_whole_layers(weights, cast, groups)


def _samples_of_single_matrices(
    samples: Mapping[str, Tensor], weights: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Tensor]:
    """A stack's first matrix stands for the rest. A flat piece of a stack does not show where a matrix ends."""
    stacks = {name: local_part(weights[name]) for name in shapes if weights[name].dim() > 2}
    of_stacks = _samples({name: stack[(0,) * (stack.dim() - 2)] for name, stack in stacks.items()})
    return {name: samples[name] for name, shape in shapes.items() if len(shape) == 2} | of_stacks


def _check_one_global_scale(samples: Mapping[str, Tensor], groups: Mapping[str, str]) -> None:
    mantissas: dict[str, set[float]] = {}
    for name, runs in samples.items():
        whole = runs[runs >= torch.finfo(torch.float16).tiny]  # smaller ones may have lost bits in a checkpoint
        of_the_layer = mantissas.setdefault(groups.get(name, name), set())
        of_the_layer.update(whole.frexp().mantissa.tolist())
        if len(of_the_layer) > _MOST_MANTISSAS:
            raise ValueError(
                f"The fused layer of {name} holds NVFP4 values under several global scales. Engines need one, so this "
                "cast rounds the values again; to keep them, load with mxshard.from_pretrained, or exclude such layers"
            )


def _check_whole_layers(parts: Mapping[str, Tensor], cast: Iterable[str], groups: Mapping[str, str]) -> None:
    """A weight that is left out may be the one that set the global scale. PEFT's copy of a cast weight is not."""
    members = {group: name for name, group in groups.items()}
    paths = {tuple(unwrapped_path(name)) for name in cast}
    partners = {
        name: members[group]
        for name in parts
        if (group := fused_layer_of(name)) in members and tuple(unwrapped_path(name)) not in paths
    }
    for name, runs in _samples({name: parts[name] for name in partners}).items():
        if _four_bit_recipe_behind(runs):
            raise ValueError(
                f"{partners[name]} holds NVFP4 values under a global scale that it shares with {name}, so a cast "
                "without that weight may round them again; select both or neither, and freeze both or neither"
            )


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
    step = step_of(recipe)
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


def _most_crowded(
    places: Mapping[str, Tensor], fewest: int = SAMPLES * RUN, most: float = _MOST_CROWDING
) -> str | None:
    """None unless they crowd, all taken together."""
    cosines = {name: torch.cos(2 * math.pi * each) for name, each in places.items() if len(each)}
    pooled = torch.cat([torch.zeros(0, device="cpu"), *cosines.values()])
    is_crowded = len(pooled) >= fewest and pooled.mean() > most
    return max(cosines, key=lambda name: float(cosines[name].mean())) if is_crowded else None
