"""The view of the masters of a model that is under FSDP2, wholly or in part, or not sharded at all."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from mxshard.core.handle import handles_of
from mxshard.fsdp.private.groups import groups_of
from mxshard.policy.selection import weights_of
from mxshard.runtime.comm import Comm
from mxshard.weights.masters import Master, MasterView


def master_view(model: nn.Module) -> MasterView:
    """It communicates nothing."""
    in_modules = {(use.module, use.path[-1]): weight.param for weight in weights_of(model) for use in weight.uses}
    gathers = {gather: handle.policy for handle in handles_of(model) for gather in getattr(handle, "gathers", ())}
    policies = {param.place: policy for gather, policy in gathers.items() for param in gather.params.values()}
    transposed = {gather.params[name].place for gather in gathers for name in gather.transposed}
    masters = {}
    # The model may be a part of what is trained, and a group may list adapters that were merged away.
    for group in (*groups_of(model), *(gather.group for gather in gathers)):
        for param in (param for param in group.params if param.place in in_modules):
            # An unsharded module holds a gathered copy. A sharded one holds the master, and FSDP2 learns only at the
            # first forward pass that a loader has replaced it.
            values = in_modules[param.place] if group.is_sharded else param.sharded
            master = Master(values, tuple(values.shape), param.compute_dtype, policies.get(param.place))
            masters[id(in_modules[param.place])] = master._replace(is_transposed=param.place in transposed)
    tensors, cpu = [*(master.values for master in masters.values()), *model.parameters()], torch.device("cpu")
    if meshes := [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]:
        mesh = max(meshes, key=DeviceMesh.size)
        device = torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else cpu
        return MasterView(model, [Comm(group) for group in mesh.get_all_groups()], device, masters)
    comms = [Comm(module.process_group) for module in model.modules() if isinstance(module, DistributedDataParallel)]
    return MasterView(model, comms[:1], next((each.device for each in tensors if not each.is_meta), cpu), masters)
