"""The source of an export: a model or a `ZeroOptimizer`, with its masters where they lie."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from mxshard.exporting import zero_adapter
from mxshard.exporting.fsdp_adapter import master_meshes, read_fsdp
from mxshard.exporting.models.architecture import Member, members_of
from mxshard.exporting.models.transformers_models import is_pretrained
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.policy.selection import Select, choose, weights_of
from mxshard.runtime.checks import check_recipe
from mxshard.runtime.comm import Comm
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import HeldTensor, Training, held_tensor
from mxshard.zero.optimizer import ZeroOptimizer, has_an_optimizer

Source = nn.Module | ZeroOptimizer


class Ranks(NamedTuple):
    """Those that make an export together."""

    comms: list[Comm]  # one group, or the group along each dimension of a mesh
    device: torch.device

    @property
    def is_first(self) -> bool:
        return not any(comm.rank for comm in self.comms)


class LiveModel(NamedTuple):
    """Tensors go by their names in `root`, the model without its wrappers."""

    root: nn.Module
    members: dict[str, Member]
    tensors: dict[str, HeldTensor]
    cast: list[str]
    recipe: Recipe  # with only the plane of the forward pass
    stepped: set[int]  # the identities of the parameters, as an optimizer may list them


def ranks_of(source: Source, group: dist.ProcessGroup | None) -> Ranks:
    """It needs no collective, and comes before the checks that the ranks make together."""
    sharing, device = _ranks_that_share(source)
    given = Comm(group)
    if group is None:
        return Ranks(sharing or [given], device)
    needed = {rank for comm in sharing if comm.group for rank in dist.get_process_group_ranks(comm.group)}
    if missing := needed - set(dist.get_process_group_ranks(group)):
        raise ValueError(f"group lacks rank {min(missing)}, which shares source with this one; leave group out")
    return Ranks([given], device)


def _ranks_that_share(source: Source) -> tuple[list[Comm], torch.device]:
    cpu = torch.device("cpu")
    if isinstance(source, ZeroOptimizer):
        comm, device = zero_adapter.ranks_of(source)
        return [comm], device
    if not isinstance(source, nn.Module):  # `read_source` refuses it, on all ranks together
        return [], cpu
    if meshes := _meshes_of(source):
        mesh = max(meshes, key=DeviceMesh.size)
        device = torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else cpu
        return [Comm(group) for group in mesh.get_all_groups()], device
    wrappers = [module for module in source.modules() if isinstance(module, DistributedDataParallel)]
    devices = (param.device for param in source.parameters() if not param.is_meta)
    return [Comm(wrapper.process_group) for wrapper in wrappers[:1]], next(devices, cpu)


def _meshes_of(model: nn.Module) -> list[DeviceMesh]:
    return [*master_meshes(model), *(param.device_mesh for param in model.parameters() if isinstance(param, DTensor))]


def read_source(source: Source, select: Select | None, exclude: Sequence[str], recipe: Recipe | None) -> LiveModel:
    """Checks the source on this rank alone, and changes nothing."""
    if isinstance(source, ZeroOptimizer):
        model, training = _unwrapped(zero_adapter.model_of(source)), zero_adapter.read_zero(source)
    elif isinstance(source, nn.Module):
        if has_an_optimizer(source):
            raise ValueError("source is a model whose masters a ZeroOptimizer holds; pass that optimizer as source")
        model, training = _unwrapped(source), read_fsdp(source)
        if any(isinstance(param, ByteBacked) and id(param) not in training.held for param in model.parameters()):
            raise ValueError("source has weights that a ZeroOptimizer left as bytes; export before dropping it")
    else:
        raise TypeError(f"source must be a torch.nn.Module or an mxshard.ZeroOptimizer; got {type(source).__name__}")
    _check_no_adapters(model)
    root = _model_to_load(model)
    members = members_of(root)
    tensors = {name: training.held.get(id(x)) or held_tensor(name, x) for name, (x, _) in members.items()}
    _check_not_quantized(tensors)
    cast = _choose(model, training, select, exclude)
    return LiveModel(
        root,
        members,
        tensors,
        [name for name, member in members.items() if id(member.tensor) in cast],
        _forward_recipe(training.recipe, recipe),
        training.stepped | set(map(id, model.parameters())),
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, (DistributedDataParallel, nn.DataParallel)):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _model_to_load(model: nn.Module) -> nn.Module:
    """One of transformers' models, if all parameters are its: a framework's own module may be around it."""
    inner = next(filter(is_pretrained, model.modules()), model)
    own = set(map(id, inner.parameters()))
    if (extra := next((name for name, param in model.named_parameters() if id(param) not in own), None)) is None:
        return inner
    warnings.warn(
        f"source has {extra} outside its {type(inner).__name__}, so from_pretrained will not load this export. For "
        "that, export the inner model; under ZeRO, a plain copy of it that is loaded from full_state_dict().",
        stacklevel=1,
    )
    return model


def _check_no_adapters(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(kind.__module__.startswith("peft.") for kind in type(module).__mro__):
            raise ValueError(
                f"source has PEFT adapters (in {name or 'its root'}), which the layout has no place for. Save them, "
                "load them onto an unsharded copy of the base model, and export that copy's merge_and_unload(): on "
                "every rank, or in a process with no process group."
            )


def _check_not_quantized(tensors: dict[str, HeldTensor]) -> None:
    for name, (shape, dtype, _) in tensors.items():
        is_packed = len(shape) > 1 and name.endswith("weight") and not dtype.is_floating_point
        if is_packed or (dtype.is_floating_point and dtype.itemsize == 1):
            raise ValueError(f"source is already quantized: {name} is {dtype}; export the model that it was made from")


def _choose(model: nn.Module, training: Training, select: Select | None, exclude: Sequence[str]) -> set[int]:
    """Training's selection takes the place of the default rule."""
    weights = weights_of(model)
    if not weights:
        raise ValueError("source has no parameters; pass the model that holds the weights")
    if select is None and training.recipe is not None:
        select = lambda _, param: id(param) in training.cast  # noqa: E731
    skipped = choose(model, weights, select, exclude)
    return {id(weight.param) for weight in weights if weight.name not in skipped}


def _forward_recipe(trained: Recipe | None, given: Recipe | None) -> Recipe:
    if given is not None:
        check_recipe(given)
        if trained not in (None, given):
            raise ValueError(f"recipe is {given}, but source trains with {trained}; leave recipe out")
    recipe = trained or given or SQUARE
    return dataclasses.replace(recipe, planes=recipe.planes[:1])
