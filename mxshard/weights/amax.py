"""The amax that sets NVFP4's global scales, for code that casts copies or samples of the masters."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.formats.blocks import Stack
from mxshard.formats.recipe import Recipe
from mxshard.policy.fused_layers import scale_groups
from mxshard.tensors import ops
from mxshard.weights.masters import Master, among_all_matrices, local_part, max_over_ranks


def amax_of_each(masters: Mapping[str, Master], recipe: Recipe, device: torch.device) -> dict[str, Tensor]:
    """Collective. What `quantize` takes as `amax` to cast each as training does; nothing if the recipe takes none."""
    if not recipe.format.has_global_scale:
        return {}
    bits = max_over_ranks({name: _own_amax(each, recipe).to(device) for name, each in masters.items()}, masters)
    groups = scale_groups({name: each.shape for name, each in masters.items()}, recipe)
    shared: dict[str, Tensor] = {}
    for name, group in groups.items():
        shared[group] = torch.maximum(shared.get(group, bits[name]), bits[name])
    bits |= {name: shared[group] for name, group in groups.items()}
    return {name: bits[name].view(torch.float32).view(each.shape[:-2]) for name, each in masters.items()}


def _own_amax(master: Master, recipe: Recipe) -> Tensor:
    """Of this rank's part of each matrix, as flat int32 bits."""
    values = local_part(master.values).detach().contiguous()
    if isinstance(master.values, DTensor):
        own = ops.matrix_amax(values, recipe.round_through)
        return among_all_matrices(own, master.values).view(-1).view(torch.int32)
    stack = Stack.of(master.shape)
    amax = torch.zeros(stack.matrices, dtype=torch.int32, device=values.device)
    ops.raise_amax(values.view(-1), stack, master.own_range().start, recipe, amax)
    return amax
