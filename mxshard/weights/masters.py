"""The one view of a model's masters, its ranks and its policy, which FSDP2, ZeRO and DeepSpeed each offer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxshard.formats.ranges import Ints
from mxshard.policy.options import Policy
from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.comm import Comm
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked

T = TypeVar("T")


class FlatCut(NamedTuple):
    """Rank r of `comm` holds elements [bounds[r], bounds[r + 1]) of a flattened tensor."""

    bounds: Ints
    comm: Comm

    @classmethod
    def in_buffer(cls, offset: int, elements: int, share: int, comm: Comm) -> FlatCut:
        """For a tensor that starts at `offset` in a buffer, of which each rank has `share` elements."""
        return cls((np.arange(comm.size + 1) * share - offset).clip(0, elements), comm)

    def of_rank(self, rank: int) -> slice:
        return slice(int(self.bounds[rank]), int(self.bounds[rank + 1]))


class Master(NamedTuple):
    """Where the values of one parameter or buffer lie.

    Attributes:
        values: This rank's piece if there is a `cut`. Otherwise the whole tensor, which may be a DTensor. Of a frozen
            weight that has no master, it is the byte-backed weight.
        dtype: That in which the model computes with it.
        policy: That under which training casts it; None if it is not cast.
    """

    values: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    policy: Policy | None = None
    cut: FlatCut | None = None

    @property
    def is_held_as_bytes(self) -> bool:
        return isinstance(local_part(self.values), ByteBacked)


class MasterView(NamedTuple):
    """`comms` is the group that shares the model, or the group along each dimension of a mesh; or none.

    `masters` go by the identities of the parameters that the modules hold. Any other tensor is its own master.
    """

    model: nn.Module
    comms: list[Comm]
    device: torch.device
    masters: dict[int, Master]

    def master_of(self, tensor: Tensor) -> Master:
        return self.masters.get(id(tensor)) or Master(tensor, tuple(tensor.shape), tensor.dtype)

    def together(self, action: Callable[[], T], facts: Callable[[T], Facts] = lambda _: {}) -> T:
        """`agree` among these ranks."""
        return agree(self.comms, action, facts, self.device)


class MasterOwner(Protocol):
    """Keeps the masters of a model whose parameters do not lead to them: a ZeroOptimizer, or DeepSpeed's handle."""

    model: nn.Module

    @property
    def is_attached(self) -> bool: ...

    def master_view(self) -> MasterView: ...


owners: weakref.WeakSet[MasterOwner] = weakref.WeakSet()


def owners_of(model: nn.Module) -> list[MasterOwner]:
    params = set(map(id, model.parameters()))
    attached = [owner for owner in owners if owner.is_attached]
    return [owner for owner in attached if not params.isdisjoint(map(id, owner.model.parameters()))]


def local_part(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def assemble(local: Tensor, like: DTensor) -> Tensor:
    """The whole of a tensor that is cut as `like` is. Collective over its mesh."""
    mesh, strides = like.device_mesh, torch.empty(like.shape, device="meta").stride()
    local = local.to(mesh.device_type).contiguous()
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=strides).full_tensor().contiguous()


def stored_plane(weight: Tensor) -> Plane:
    """A copy of the exact bytes of a byte-backed weight: casting its decoded values again may give others.

    For a sharded parameter of FSDP2, or its entry in a state dict, this is collective over its mesh.
    """
    local = local_part(weight)
    assert isinstance(local, ByteBacked)
    codes, scales, (format, _, top) = local.codes, local.scales, local.encoding
    if isinstance(weight, DTensor):
        # With a scale for each element, the scales are cut as the weight is, whatever its placements.
        (height, width), (rows, cols) = format.block, local.shape[-2:]
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., top : top + rows, :cols]
        codes, scales = assemble(codes, weight), assemble(spread, weight)[..., ::height, ::width].contiguous()
    return Plane.of_bytes(codes.clone(), scales.clone(), format)
