"""The one guard against what others do to tensors that mxshard relies on.

Kernels hold addresses, so they must learn of memory that was replaced, freed or reshaped. torch's version counters
show most writes, but not those of fused optimizers or through `.data`. Those show only in a checksum.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.kernels import checksums as checksum_kernel
from mxshard.kernels.checksums import CHUNK_SIZE, MIXER
from mxshard.runtime.dispatch import uses_triton

_LAYOUT = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous, operator.attrgetter("dtype")


class Guard:
    """What some tensors were like when it was made. It holds none of them, so each method is given them again.

    With `values`, it reads them all, and does not wait for the device.
    """

    def __init__(self, tensors: Sequence[Tensor], *, values: bool = False) -> None:
        self._layouts = _layouts_of(tensors)
        self._versions = versions_of(tensors)
        self._checksums = checksums(tensors) if values else None

    def have_moved(self, tensors: Sequence[Tensor]) -> bool:
        return _layouts_of(tensors) != self._layouts

    def were_touched(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one has moved, or torch has counted a write. The values may be the same."""
        return versions_of(tensors) != self._versions or self.have_moved(tensors)

    def values_differ(self, tensors: Sequence[Tensor], places: list[int] | slice = slice(None)) -> Tensor:
        """A boolean for each, on the device. If they are only some of the tensors, `places` says which."""
        assert self._checksums is not None
        return checksums(tensors).to(self._checksums.device) != self._checksums[places]


def _layouts_of(tensors: Sequence[Tensor]) -> list[list[Any]]:
    """It is read at every cast, so the loops are left to `map`."""
    sizes = list(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))
    return [sizes, *(list(map(reading, tensors)) for reading in _LAYOUT)]  # type: ignore[arg-type]


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """An int32 for the bits of each, on the first one's device. Strides and devices do not change it."""
    device = tensors[0].device
    tensors = [each if _can_be_read(each, device) else each.to(device, copy=True).contiguous() for each in tensors]
    if not uses_triton(device):
        return torch.stack(list(map(_checksum_in_torch, tensors)))
    sums = torch.zeros(len(tensors), dtype=torch.int32, device=device)
    lengths = tuple(each.nbytes // 2 for each in tensors)
    checksum_kernel.prepare(tuple(map(Tensor.data_ptr, tensors)), lengths, device)(sums)
    return sums


def _can_be_read(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device and tensor.is_contiguous() and tensor.data_ptr() % 2 == 0


def _checksum_in_torch(tensor: Tensor) -> Tensor:
    def weighted_sum(rows: Tensor) -> Tensor:
        factors = torch.arange(rows.shape[-1], dtype=torch.int32, device=rows.device) * MIXER.value | 1
        return (rows * factors).sum(-1, dtype=torch.int32)

    words = tensor.detach().view(-1).view(torch.uint8)[: tensor.nbytes // 2 * 2].view(torch.int16)
    chunks = pad(words, (0, -len(words) % CHUNK_SIZE)).view(-1, CHUNK_SIZE)
    return weighted_sum(torch.cat([weighted_sum(some) for some in chunks.split(64)]))
