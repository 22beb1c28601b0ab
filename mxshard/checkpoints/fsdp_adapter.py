"""All that an export reads from FSDP2 and from `enable_fsdp`."""

from __future__ import annotations

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from mxshard.checkpoints.holdings import Training, held_tensor
from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.private.groups import groups_of
from mxshard.training.selection import weights_of


def master_meshes(model: nn.Module) -> list[DeviceMesh]:
    masters = (param.sharded for group in groups_of(model) for param in group.params)
    return [master.device_mesh for master in masters if isinstance(master, DTensor)]


def read_fsdp(model: nn.Module) -> Training:
    weights = {(use.module, use.path[-1]): weight for weight in weights_of(model) for use in weight.uses}
    groups = groups_of(model)
    gathers: list[GroupGather] = [group.gather for group in groups if group.is_taken_over]
    recipes = {gather.recipe for gather in gathers}
    if len(recipes) > 1:
        raise ValueError("parts of source train with different recipes, and an export has one; give them the same")
    held, stepped = {}, set()
    for group in groups:
        for param in group.params:
            name, in_module, _ = weights[param.place]
            # An unsharded module holds a gathered copy. A sharded one holds the master, and FSDP2 learns only at the
            # first forward pass that a loader has replaced it.
            master = in_module if group.is_sharded else param.sharded
            held[id(in_module)] = held_tensor(name, master, param.compute_dtype)
            stepped.add(id(master))
    cast = {id(weights[param.place].param) for gather in gathers for param in gather.params.values()}
    return Training(held, next(iter(recipes), None), cast, stepped)
