"""Parameters laid end to end in flat buckets, of which each rank keeps an equal share: its masters.

Masters are FP32. Those of frozen weights, which no step changes, keep the dtype that the weights came in.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mxshard.core.plan import Plan
from mxshard.formats.format import ROW_BLOCK
from mxshard.formats.ranges import clip_range, round_up
from mxshard.policy.selection import Weight
from mxshard.runtime.comm import Comm

# Parameters and shares start on multiples of this, so that the kernels use vectors and cuts miss rowwise blocks.
_ALIGNMENT = ROW_BLOCK
NOT_IN_PARAMS = "trainable, but not in params"


class Role(enum.Enum):
    TRAINED = enum.auto()
    FROZEN = enum.auto()
    LEFT_OUT = enum.auto()  # it requires a gradient but is not in `params`, so another optimizer may step it


class Slot(NamedTuple):
    """One parameter's place in its bucket."""

    name: str
    param: nn.Parameter
    shape: torch.Size  # of the parameter, when the optimizer was built
    whole: slice  # of the bucket
    own: slice  # of this rank's share; may be empty
    start: int  # where `master` starts in the flattened parameter
    master: Tensor  # on the meta device if the weight is held as bytes

    def piece_of(self, value: Tensor) -> Tensor:
        """This rank's piece of a tensor in the parameter's shape."""
        return value.detach().reshape(-1)[self.start : self.start + len(self.master)]

    def follow_parameter(self) -> None:
        """For a parameter that something else updates. Elements that are unchanged keep their FP32 precision."""
        piece = self.piece_of(self.param).to(self.master.device)
        self.master.copy_(torch.where(self.master.to(piece.dtype) == piece, self.master, piece))


class Kind(NamedTuple):
    """What the parameters of a bucket agree in."""

    cast: bool
    role: Role
    dtype: torch.dtype
    is_held_as_bytes: bool


class Bucket:
    def __init__(self, weights: Sequence[Weight], kind: Kind, comm: Comm) -> None:
        self.cast = kind.cast
        self.role = kind.role
        self.is_held_as_bytes = kind.is_held_as_bytes
        rooms = [round_up(weight.param.numel(), _ALIGNMENT) for weight in weights]
        self.size = round_up(sum(rooms), _ALIGNMENT * comm.size)
        share = self.size // comm.size
        dtype = kind.dtype if kind.role is Role.FROZEN else torch.float32
        device = "meta" if kind.is_held_as_bytes else weights[0].param.device
        self.masters = torch.zeros(share, dtype=dtype, device=device)
        self.slots: list[Slot] = []
        at = 0
        first = comm.rank * share
        for (name, param, _), room in zip(weights, rooms, strict=True):
            whole = slice(at, at + param.numel())
            own = clip_range(whole.start, whole.stop, first, share)
            start = clip_range(first, first + share, at, param.numel()).start
            slot = Slot(name, param, param.shape, whole, own, start, self.masters[own])
            self.slots.append(slot)
            if not kind.is_held_as_bytes:
                slot.master.copy_(slot.piece_of(param))
            at += room

    def gather(self, share: Tensor, comm: Comm) -> list[Tensor]:
        """Whole tensors in the parameters' shapes, from a `share` of each rank that is laid out as its masters are."""
        flat = comm.gather(share)
        return [flat[slot.whole].view(slot.shape) for slot in self.slots]

    def store(self, slot: Slot, piece: Tensor) -> None:
        """Sets a master. Narrow masters become FP32 if they would round the piece."""
        dtype = self.masters.dtype
        if dtype not in (torch.float32, piece.dtype) and not torch.equal(piece.to(dtype).to(piece.dtype), piece):
            self.masters = self.masters.float()
            for each in self.slots:
                each.master.data = self.masters[each.own]
        slot.master.copy_(piece)


def make_buckets(
    weights: Sequence[Weight], plan: Plan, roles: Mapping[str, Role], bucket_size: int, comm: Comm
) -> list[Bucket]:
    """Buckets of about `bucket_size` elements, in the order in which a backward pass is likely to fill them."""
    members: list[tuple[Kind, list[Weight]]] = []
    filling: dict[Kind, tuple[list[Weight], int]] = {}
    held_as_bytes = set(plan.frozen)
    for weight in reversed(weights):
        kind = Kind(weight.name in plan.cast, roles[weight.name], weight.param.dtype, weight.name in held_as_bytes)
        chosen, size = filling.pop(kind, ([], 0))
        chosen.append(weight)
        if (size := size + weight.param.numel()) >= bucket_size:
            members.append((kind, chosen))
        else:
            filling[kind] = chosen, size
    members += [(kind, chosen) for kind, (chosen, _) in filling.items()]
    return [Bucket(chosen, kind, comm) for kind, chosen in members]
