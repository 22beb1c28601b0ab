"""Parameters laid end to end in flat buckets, of which each rank keeps an equal share in FP32."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mxshard.formats.ranges import clip_range, round_up
from mxshard.runtime.comm import Comm
from mxshard.training.selection import Weight

# Parameters and shares start on multiples of this, so that the kernels use vectors and cuts miss rowwise blocks.
_ALIGNMENT = 32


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
    master: Tensor

    def piece_of(self, value: Tensor) -> Tensor:
        """This rank's piece of a tensor in the parameter's shape."""
        return value.detach().reshape(-1)[self.start : self.start + len(self.master)]

    def follow_parameter(self) -> None:
        """For a parameter that something else updates. Elements that are unchanged keep their FP32 precision."""
        piece = self.piece_of(self.param).to(self.master.device)
        self.master.copy_(torch.where(self.master.to(piece.dtype) == piece, self.master, piece))


class Bucket:
    """Parameters that agree in dtype, in whether they are cast, and in who updates them."""

    def __init__(self, weights: Sequence[Weight], cast: bool, role: Role, comm: Comm) -> None:
        self.cast, self.role = cast, role
        rooms = [round_up(weight.param.numel(), _ALIGNMENT) for weight in weights]
        self.size = round_up(sum(rooms), _ALIGNMENT * comm.size)
        share = self.size // comm.size
        self.masters = torch.zeros(share, dtype=torch.float32, device=weights[0].param.device)
        self.slots: list[Slot] = []
        at, first = 0, comm.rank * share
        for (name, param, _), room in zip(weights, rooms, strict=True):
            whole = slice(at, at + param.numel())
            own = clip_range(whole.start, whole.stop, first, share)
            start = clip_range(first, first + share, at, param.numel()).start
            slot = Slot(name, param, param.shape, whole, own, start, self.masters[own])
            self.slots.append(slot)
            slot.master.copy_(slot.piece_of(param))
            at += room

    def gather(self, dtype: torch.dtype, comm: Comm) -> list[Tensor]:
        """The whole masters, in their parameters' shapes."""
        flat = comm.gather(self.masters.to(dtype))
        return [flat[slot.whole].view(slot.shape) for slot in self.slots]


def make_buckets(
    weights: Sequence[Weight], skipped: Collection[str], roles: Mapping[str, Role], bucket_size: int, comm: Comm
) -> list[Bucket]:
    """Buckets of about `bucket_size` elements, in the order in which a backward pass is likely to fill them."""
    members: list[tuple[tuple[bool, Role, torch.dtype], list[Weight]]] = []
    filling: dict[tuple[bool, Role, torch.dtype], tuple[list[Weight], int]] = {}
    for weight in reversed(weights):
        kind = weight.name not in skipped, roles[weight.name], weight.param.dtype
        chosen, size = filling.pop(kind, ([], 0))
        chosen.append(weight)
        if (size := size + weight.param.numel()) >= bucket_size:
            members.append((kind, chosen))
        else:
            filling[kind] = chosen, size
    members += [(kind, chosen) for kind, (chosen, _) in filling.items()]
    return [Bucket(chosen, cast, role, comm) for (cast, role, _), chosen in members]
