"""The whole plane of a byte-backed weight, however it is sharded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mxshard.runtime.comm import Comm
from mxshard.tensors.planes import Plane
from mxshard.tensors.reference import pack_pairs, unpack_pairs
from mxshard.weights.byte_backed import ByteBacked, with_bytes
from mxshard.weights.loaded import LoadedWeight
from mxshard.weights.masters import among_all_matrices, assemble, local_part


def stored_plane(weight: Tensor) -> Plane:
    """A copy of the exact bytes of a byte-backed weight: casting its decoded values again may give others.

    For a sharded parameter of FSDP2, or its entry in a state dict, this is collective over its mesh.
    """
    local = local_part(weight)
    assert isinstance(local, ByteBacked)
    if not isinstance(weight, DTensor):
        return with_bytes(local, Tensor.clone).plane()
    if isinstance(local, LoadedWeight):
        return _gathered_as_by_fsdp(local, weight).plane()
    codes, scales = local.codes, local.scales
    format, top = local.encoding.format, local.encoding.rows_above
    like: Any = weight.detach().mT if local.encoding.is_transposed else weight
    # With a byte and a scale for each element, both are cut as the weight is, whatever its placements.
    height, width = format.block
    rows, cols = local_part(like).shape[-2:]
    spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., top : top + rows, :cols]
    scales = assemble(spread, like)[..., ::height, ::width].contiguous()
    codes = pack_pairs(assemble(unpack_pairs(codes, cols), like)) if format.has_four_bits else assemble(codes, like)
    if (global_scale := local.global_scale) is not None:
        global_scale = among_all_matrices(global_scale.to(codes.device), like)
        for group in like.device_mesh.get_all_groups():
            Comm(group).max(global_scale.view(-1).view(torch.int32))
    plane = Plane.of_bytes(codes.clone(), scales.clone(), format, global_scale, like.shape[-1])
    return plane.transposed() if local.encoding.is_transposed else plane


def _gathered_as_by_fsdp(shard: LoadedWeight, like: DTensor) -> ByteBacked:
    """Gathers along the mesh's last dimension, the only one that cuts a loaded weight."""
    mesh = like.device_mesh
    comm = Comm(mesh.get_group(mesh.ndim - 1))
    sent, whole = with_bytes(shard, lambda each: each.to(mesh.device_type, copy=True)).sent_among(comm.size)
    gathered = tuple(comm.gather(each.view(-1)).view(-1, *each.shape[1:]) for each in sent)
    return shard.fsdp_post_all_gather(gathered, whole, shard.dtype)[0]
