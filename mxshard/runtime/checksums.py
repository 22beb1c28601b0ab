"""Noticing a write that changes no version counter."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32}


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """The sum of each tensor's bits, on their device. It wraps around, since a wider sum would copy the tensor."""
    bits = [tensor.detach().view(_INTEGERS[tensor.itemsize]) for tensor in tensors]
    return torch.stack([each.sum(dtype=each.dtype) for each in bits])
