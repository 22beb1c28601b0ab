"""The one view of a model's masters, its ranks and its policy, which FSDP2, ZeRO and DeepSpeed each offer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from mxshard.formats.format import Format
from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import Recipe, recipe_for
from mxshard.policy.options import Policy
from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.comm import Comm
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.loaded import is_loaded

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
        is_transposed: Whether training casts the transpose of this master.
    """

    values: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    policy: Policy | None = None
    cut: FlatCut | None = None
    is_transposed: bool = False

    @property
    def is_cast_transposed(self) -> bool:
        local = local_part(self.values)
        return local.encoding.is_transposed if isinstance(local, ByteBacked) else self.is_transposed

    @property
    def is_held_as_bytes(self) -> bool:
        return isinstance(local_part(self.values), ByteBacked)

    @property
    def recipe(self) -> Recipe | None:
        """That with which training casts it."""
        if format := loaded_format(self.values):
            return recipe_for(format)
        if self.policy is None:
            return None
        return self.policy.frozen_recipe if self.is_held_as_bytes else self.policy.recipe

    def comms(self) -> list[Comm]:
        """The groups whose ranks together hold all of it."""
        if isinstance(self.values, DTensor):
            return [Comm(group) for group in self.values.device_mesh.get_all_groups()]
        return [self.cut.comm] if self.cut else []

    def local_indices(self, indices: Tensor) -> Tensor:
        """Where this rank's flattened part has these elements of the flattened tensor; -1 for those of other ranks."""
        if not isinstance(self.values, DTensor):
            own = self.own_range()
            return (indices - own.start).masked_fill((indices < own.start) | (indices >= own.stop), -1)
        local, is_held = torch.zeros_like(indices), torch.ones_like(indices, dtype=torch.bool)
        for dim, index in enumerate(torch.unravel_index(indices, self.shape)):
            held = own_indices(self.values, dim).cpu()
            place = indices.new_full((self.shape[dim],), -1).index_copy_(0, held, torch.arange(len(held), device="cpu"))
            local, is_held = local * len(held) + place[index], is_held & (place[index] >= 0)
        return local.masked_fill(~is_held, -1)

    def own_range(self) -> slice:
        return self.cut.of_rank(self.cut.comm.rank) if self.cut else slice(0, self.values.numel())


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

    def on_any_rank(self, names: set[str]) -> set[str]:
        """Collective. The union of every rank's."""
        for comm in self.comms:
            names = names.union(*comm.share(names, self.device))
        return names


def local_part(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def loaded_format(tensor: Tensor) -> Format | None:
    """None unless it was loaded as bytes."""
    return local_part(tensor).encoding.format if is_loaded(tensor) else None  # type: ignore[attr-defined]


def own_indices(tensor: DTensor, dim: int) -> Tensor:
    """Which indices of a dimension this rank holds. torch cuts a row of numbers as it cut the tensor."""
    numbers = torch.arange(tensor.shape[dim]).view([-1 if each == dim else 1 for each in range(tensor.dim())])
    placements = [each if getattr(each, "dim", None) == dim else Replicate() for each in tensor.placements]
    return distribute_tensor(numbers, tensor.device_mesh, placements, src_data_rank=None).to_local().flatten()


def whole_indices(tensor: DTensor) -> Callable[[Tensor], Tensor]:
    """From indices in the flattened local tensor, to those in the flattened whole."""
    held = [own_indices(tensor, dim) for dim in range(tensor.dim())]

    def convert(indices: Tensor) -> Tensor:
        whole = torch.zeros_like(indices)
        for side, own, index in zip(tensor.shape, held, torch.unravel_index(indices, [*map(len, held)]), strict=True):
            whole = whole * side + own.to(indices.device)[index]
        return whole

    return convert


def assemble(local: Tensor, like: DTensor) -> Tensor:
    """The whole of a tensor that is cut as `like` is. Collective over its mesh."""
    mesh = like.device_mesh
    strides = torch.empty(like.shape, device="meta").stride()
    local = local.to(mesh.device_type).contiguous()
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=strides).full_tensor().contiguous()


def among_all_matrices(local: Tensor, like: DTensor) -> Tensor:
    """From a number for each matrix that this rank has a part of: one for each of the whole stack, or else zero."""
    whole = local.new_zeros(like.shape[:-2])
    stacked = range(like.dim() - 2)
    indices = [own_indices(like, dim).to(local.device) for dim in stacked]
    whole[torch.meshgrid(indices, indexing="ij") if indices else ()] = local
    return whole


def max_over_ranks(values: Mapping[str, Tensor], masters: Mapping[str, Master]) -> dict[str, Tensor]:
    """Collective. Each master's flat integers, as their maximum over the ranks that hold it."""
    by_ranks: dict[tuple[Any, ...], list[str]] = {}
    for name in values:
        by_ranks.setdefault(tuple(comm.group for comm in masters[name].comms()), []).append(name)
    result = dict(values)
    for groups, names in by_ranks.items():
        joined = torch.cat([values[name] for name in names])
        for group in groups:
            Comm(group).max(joined)
        result.update(zip(names, joined.split([len(values[name]) for name in names]), strict=True))
    return result
