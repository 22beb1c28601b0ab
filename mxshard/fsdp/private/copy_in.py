"""The copy of a group's gradients into the input of its reduce-scatter.

FSDP2's own, `torch._chunk_cat`, fills and uploads a table with an entry for each block of its launch. That is a
millisecond or more of host time for each layer of a large model, and so pays for the host time of FP8 layers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

from mxshard.formats.recipe import INPUTS
from mxshard.kernels.copy import SOURCES, prepare_packing
from mxshard.runtime.dispatch import is_eager, uses_triton

_COPY_IN = "foreach_reduce_scatter_copy_in"


@functools.lru_cache(256)
def _launches(shapes: tuple[torch.Size, ...], ranks: int, device: torch.device, *dtypes: torch.dtype) -> Any:
    return prepare_packing(shapes, ranks, device)


def pack_gradients(torchs_own: Callable[..., Any], grads: Sequence[Tensor], out: Tensor, ranks: int) -> None:
    """Anything but plain, contiguous gradients of one dtype is left to `torchs_own`, which gives the same result."""
    dtype, sources = grads[0].dtype, SOURCES.value
    is_plain = uses_triton(out.device) and is_eager(out) and dtype in INPUTS and out.dtype in INPUTS
    if not is_plain or any(type(each) is not Tensor or each.dtype != dtype for each in grads):
        return torchs_own(grads, out, ranks)
    if not all(each.is_contiguous() and each.data_ptr() % 16 == 0 and each.dim() for each in (out, *grads)):
        return torchs_own(grads, out, ranks)
    padded = [*grads, *[grads[0]] * (-len(grads) % sources)]
    for number, launch in enumerate(
        _launches(tuple(each.shape for each in grads), ranks, out.device, dtype, out.dtype)
    ):
        launch(out, *padded[number * sources : (number + 1) * sources])


def with_own_copy_in(post_backward: Callable[..., None], *args: Any) -> None:
    """FSDP2 has no hook for it, so its function is replaced for the length of this call."""
    torchs_own = getattr(collectives, _COPY_IN)
    setattr(collectives, _COPY_IN, functools.partial(pack_gradients, torchs_own))
    try:
        post_backward(*args)
    finally:
        setattr(collectives, _COPY_IN, torchs_own)
