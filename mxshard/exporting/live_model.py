"""The source of an export: a model or a `ZeroOptimizer`, with its masters where they lie."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from mxshard.exporting.layouts import LAYOUTS
from mxshard.exporting.models.architecture import Member
from mxshard.exporting.models.peft_models import Adapter, without_adapters
from mxshard.exporting.models.transformers_models import model_to_load
from mxshard.formats.format import BLOCK_FP8
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import Recipe, recipe_for
from mxshard.policy.fused_layers import scale_groups
from mxshard.policy.selection import Select, choose, weights_of
from mxshard.runtime.checks import check_recipe
from mxshard.runtime.comm import Comm
from mxshard.weights.loaded import is_loaded
from mxshard.weights.masters import FlatCut, Master, MasterView, loaded_format, local_part
from mxshard.weights.starts.earlier_casts import check_that_no_update_rounds_back

_SAMPLES = 4096
_MANTISSAS_OF_A_CAST = 16  # in one matrix: E4M3's eight, times E2M1's two under NVFP4


class LiveModel(NamedTuple):
    """Tensors go by their names in `root`, the model without its wrappers and adapters."""

    root: nn.Module
    members: dict[str, Member]
    masters: dict[str, Master]
    cast: list[str]
    recipe: Recipe  # with only the plane of the forward pass
    adapters: dict[str, list[Adapter]]
    stepped: set[int]  # the identities of the parameters, as an optimizer may list them
    four_bits: Recipe | None  # that in which training sees any weights so

    def buffers(self) -> set[str]:
        return {name for name, member in self.members.items() if not isinstance(member.tensor, nn.Parameter)}

    def with_float_scales(self) -> tuple[str, ...]:
        return tuple(name for name in self.cast if loaded_format(self.masters[name].values) == BLOCK_FP8)

    def left_in_fp8(self) -> set[str]:
        """In an export of a model that trains partly in four bits, the rest keeps the values that training gave it."""
        if not (self.four_bits and self.recipe.format.has_four_bits):
            return set()
        return {name for name in self.cast if self.masters[name].recipe and not four_bit_recipe_of(self.masters[name])}

    def as_they_are(self) -> dict[str, bool | None]:
        """As a `Contents` takes it."""
        found, wider = {}, self.left_in_fp8()
        for name, master in self.masters.items():
            recipe = master.recipe
            if recipe and (name in wider or recipe.format.has_four_bits == self.recipe.format.has_four_bits):
                found[name] = None if recipe.planes[0] == "square" else master.is_cast_transposed
            elif recipe and recipe.format.has_four_bits and self.recipe.planes != ("square",):
                found[name] = master.is_cast_transposed
        return found

    def scale_groups(self) -> dict[str, Hashable]:
        """The weights with the same value share a global scale. Those that are cast or loaded so keep apart."""
        groups = scale_groups({name: self.masters[name].shape for name in self.cast}, self.recipe)
        masters = self.masters
        return {
            name: (group, four_bit_recipe_of(masters[name]), is_loaded(masters[name].values))
            for name, group in groups.items()
        }


def forward_plane(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, planes=recipe.planes[:1])


def four_bit_recipe_of(master: Master) -> Recipe | None:
    recipe = master.recipe
    return recipe if recipe and recipe.format.has_four_bits else None


def read_source(
    view: MasterView, select: Select | None, exclude: Sequence[str], recipe: Recipe | None, format: str
) -> LiveModel:
    """Checks the source on this rank alone, and changes nothing."""
    model = _unwrapped(view.model)
    bare, by_identity = without_adapters(model, lambda name, factor: _prepared(name, view.master_of(factor)))
    root, members = model_to_load(bare)
    adapters = {name: by_identity[id(each.tensor)] for name, each in members.items() if id(each.tensor) in by_identity}
    if tied := next((name for name in adapters if len(members[name].holders) > 1), None):
        raise ValueError(
            f"{tied} is tied, so its adapter cannot be merged into one use alone; export the base and serve the "
            "adapter beside it, or train that weight through modules_to_save"
        )
    masters = {name: _prepared(name, view.master_of(each.tensor), name in adapters) for name, each in members.items()}
    trained = {master.policy.recipe for master in view.masters.values() if master.policy}
    in_four_bits = set(filter(None, map(four_bit_recipe_of, masters.values())))
    if len(trained) > 1 or len(in_four_bits) > 1:
        raise ValueError("parts of source train with different recipes, and an export has one; give them the same")
    if not (weights := weights_of(model)):
        raise ValueError("source has no parameters; pass the model that holds the weights")
    loaded = {name: found for name, master in masters.items() if (found := loaded_format(master.values))}
    if select is None and (trained or loaded):  # training's selection takes the place of the default rule
        select = lambda _, param: view.master_of(param).recipe is not None  # noqa: E731
    skipped = choose(model, weights, select, exclude)
    chosen = {id(weight.param) for weight in weights if weight.name not in skipped}
    cast = [name for name, member in members.items() if id(member.tensor) in chosen]
    stepped = {*(id(master.values) for master in view.masters.values()), *map(id, model.parameters())}
    if four_bits := next(iter(in_four_bits), None):
        is_all_in_four_bits = not adapters and all(four_bit_recipe_of(masters[name]) for name in cast)
        _check_format_of_four_bits(four_bits, format, is_all_in_four_bits)
    _check_format_of_block_fp8([name for name in cast if loaded.get(name) == BLOCK_FP8], format)
    # A rowwise plane cannot be stored as a square one is, and the other way round it can.
    of_loaded = sorted(set(map(recipe_for, loaded.values())), key=lambda each: each.planes)
    recipe = _forward_recipe([*in_four_bits, *of_loaded, *filter(None, trained)], recipe, format)
    live = LiveModel(root, members, masters, cast, recipe, adapters, stepped, four_bits)
    _check_that_updates_are_kept(live, view)
    return live


def _check_that_updates_are_kept(model: LiveModel, view: MasterView) -> None:
    """For the values that training has not seen in so few bits, and for frozen ones that may hold a merged adapter."""
    recipe, wider = model.recipe, model.left_in_fp8()
    frozen = {name for name, member in model.members.items() if not (member.tensor.requires_grad or model.adapters)}
    for name, member in model.members.items():
        master = view.master_of(member.tensor)
        if name in frozen and master.policy and isinstance(master.values, DTensor):
            _check_gathered_copy(name, member.tensor)

    def is_new(master: Master) -> bool:
        return master.recipe is None or (recipe.format.has_four_bits and not master.recipe.format.has_four_bits)

    unseen = {
        name: master.values
        for name, master in model.masters.items()
        if (name in frozen or is_new(master)) and not (master.is_held_as_bytes or name in wider)
    }
    shapes = {name: model.masters[name].shape for name in model.cast if name in unseen}
    check_that_no_update_rounds_back(unseen, shapes, recipe, frozen)


def _check_gathered_copy(name: str, weight: Tensor) -> None:
    """After a forward pass, a module of FSDP2 may hold a decoded copy. A merge then misses the shards."""
    if type(weight) is not nn.Parameter:
        return
    matrix = weight.detach()[(0,) * (weight.dim() - 2)].flatten()
    sizes = matrix[:: len(matrix) // _SAMPLES | 1].float().abs()
    sizes = sizes[sizes >= torch.finfo(weight.dtype).tiny]  # smaller ones have lost bits
    if len(sizes.frexp().mantissa.unique()) > _MANTISSAS_OF_A_CAST:
        raise ValueError(
            f"{name} was changed in FSDP2's gathered copy, as by merging an adapter, and its shards lack that change. "
            "With LoRA, pass the PEFT model to mxshard.export in place of merging it."
        )


def _prepared(name: str, master: Master, is_merged: bool = False) -> Master:
    """Checks a master. A DTensor becomes a plain tensor if it is not cut, and a flat piece if it is cut by rows."""
    values, shape, dtype, *_ = master
    if values.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values; load the weights before the export")
    is_packed = len(shape) > 1 and name.endswith("weight") and not dtype.is_floating_point
    if is_packed or (dtype.is_floating_point and dtype.itemsize == 1):
        raise ValueError(f"source is already quantized: {name} is {dtype}; export the model that it was made from")
    is_merged_in_shards = is_merged and not (four_bit_recipe_of(master) or is_loaded(values))
    if not isinstance(values, DTensor) or (master.is_held_as_bytes and not is_merged_in_shards):
        return master
    mesh, placements, local = values.device_mesh, values.placements, local_part(values).detach()
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} has placements {placements}; redistribute it so that none is Partial")
    cuts = [dim for dim, placement in enumerate(placements) if not placement.is_replicate() and mesh.size(dim) > 1]
    if not cuts or not values.numel():
        return master._replace(values=local if values.numel() else local.new_empty(shape))
    if len(cuts) > 1 or type(placements[cuts[0]]) is not Shard or not placements[cuts[0]].is_shard(0):
        return master
    comm = Comm(mesh.get_group(cuts[0]))
    cut = FlatCut.in_buffer(0, values.numel(), ceil_div(shape[0], comm.size) * (values.numel() // shape[0]), comm)
    if local.numel() != cut.bounds[comm.rank + 1] - cut.bounds[comm.rank]:
        raise ValueError(f"{name} is not cut as torch.chunk cuts, which its placement says; use distribute_tensor")
    return master._replace(values=local, cut=cut)


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, (DistributedDataParallel, nn.DataParallel)) or type(model).__name__ == "DeepSpeedEngine":
        return _unwrapped(model.get_submodule("module"))
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _check_format_of_four_bits(trained: Recipe, format: str, is_all_in_four_bits: bool) -> None:
    """Adapters, and weights that train in more bits, are a reason to export in 8 bits."""
    name, stored = trained.format.name, LAYOUTS[format].default_recipe.format
    if stored.name != name and (stored.has_four_bits or is_all_in_four_bits):
        raise ValueError(
            f'source has weights in {name}, which format "{format}" quantizes a second time; '
            f'use format="{name.lower()}"'
        )


def _check_format_of_block_fp8(names: Sequence[str], format: str) -> None:
    if names and format != "fp8-block" and not LAYOUTS[format].default_recipe.format.has_four_bits:
        raise ValueError(
            f'{names[0]} is in block FP8, which format "{format}" quantizes a second time; use format="fp8-block"'
        )


def _forward_recipe(trained: Sequence[Recipe], given: Recipe | None, format: str) -> Recipe:
    """The one of training's recipes that the format can hold; or else that which is given, or the format's own."""
    default = LAYOUTS[format].default_recipe
    recipe = next((each for each in trained if each.format.name == default.format.name), None)
    if given is not None:
        check_recipe(given)
        if (name := given.format.name) != default.format.name:
            raise ValueError(
                f'recipe is {name}, which format "{format}" cannot hold; use format="{name.lower()}", or leave it out'
            )
        if recipe not in (None, given):
            raise ValueError(f"recipe is {given}, but source trains with {recipe}; leave recipe out")
    return forward_plane(recipe or given or default)
