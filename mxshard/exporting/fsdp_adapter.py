"""All that an export reads from FSDP2 and from `enable_fsdp`."""

from __future__ import annotations

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.private.groups import groups_of, taken_over
from mxshard.policy.selection import weights_of
from mxshard.weights.masters import Training, held_tensor


def master_meshes(model: nn.Module) -> list[DeviceMesh]:
    masters = (param.sharded for group in groups_of(model) for param in group.params)
    return [master.device_mesh for master in masters if isinstance(master, DTensor)]


def read_fsdp(model: nn.Module) -> Training:
    weights = {(use.module, use.path[-1]): weight for weight in weights_of(model) for use in weight.uses}
    # The source may be a part of what is trained, and a group may list adapters that were merged away.
    casting = [group for group in taken_over if any(param.place in weights for param in group.params)]
    groups = [*groups_of(model), *casting]
    gathers: list[GroupGather] = [group.gather for group in casting]
    recipes = {gather.recipe for gather in gathers}
    if len(recipes) > 1:
        raise ValueError("parts of source train with different recipes, and an export has one; give them the same")
    held, stepped = {}, set()
    for group in groups:
        for param in (param for param in group.params if param.place in weights):
            name, in_module, _ = weights[param.place]
            # An unsharded module holds a gathered copy. A sharded one holds the master, and FSDP2 learns only at the
            # first forward pass that a loader has replaced it.
            master = in_module if group.is_sharded else param.sharded
            held[id(in_module)] = held_tensor(name, master, param.compute_dtype)
            stepped.add(id(master))
    places = {param.place for gather in gathers for param in gather.params.values()}
    cast = {id(weights[place].param) for place in places & weights.keys()}
    return Training(held, next(iter(recipes), None), cast, stepped)
