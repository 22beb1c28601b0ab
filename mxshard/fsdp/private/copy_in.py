"""The copy of a group's gradients into the input of its reduce-scatter.

FSDP2's own, `torch._chunk_cat`, fills and uploads a table with an entry for each block of its launch. That is a
millisecond or more of host time for each layer of a large model, and so pays for the host time of FP8 layers.

FSDP2 has no hook for the copy, but it asks the group's reduce-scatter for the buffer. It views that as one row for each
rank, and passes the view to its operator `chunk_cat`. The buffer and the view each have a class of ours for that one
call, and are then plain tensors again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.recipe import INPUTS
from mxshard.kernels.copy import SOURCES, prepare_packing
from mxshard.runtime.dispatch import is_eager, uses_triton


@functools.lru_cache(256)
def _launches(shapes: tuple[torch.Size, ...], ranks: int, device: torch.device, *dtypes: torch.dtype) -> Any:
    return prepare_packing(shapes, ranks, device)


def pack_gradients(grads: Sequence[Tensor], out: Tensor, ranks: int) -> bool:
    """Does nothing, and returns False, unless the gradients are plain, contiguous, aligned and of one dtype."""
    dtype = grads[0].dtype
    if dtype not in INPUTS or out.dtype not in INPUTS or out.data_ptr() % 16 or not out.is_contiguous():
        return False
    for grad in grads:
        if type(grad) is not Tensor or grad.dtype != dtype or grad.data_ptr() % 16 or not grad.is_contiguous():
            return False
    shapes = tuple([grad.shape for grad in grads])
    if not all(shapes):
        return False
    sources = SOURCES.value
    padded = [*grads, *[grads[0]] * (-len(grads) % sources)]
    for number, launch in enumerate(_launches(shapes, ranks, out.device, dtype, out.dtype)):
        launch(out, *padded[number * sources : (number + 1) * sources])
    return True


class _Rows(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Newer releases of torch call it `chunk_cat_mixed_dtype`.
        if func.__name__.startswith("chunk_cat") and type(rows := kwargs.get("out")) is cls:
            rows.__class__ = Tensor  # type: ignore[assignment]
            if pack_gradients(args[0], rows, kwargs["num_chunks"]):
                return None
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


class _Buffer(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def view(self, *shape: Any) -> Tensor:  # type: ignore[override]
        self.__class__ = Tensor  # type: ignore[assignment]
        rows = self.view(*shape)
        rows.__class__ = _Rows
        return rows


class _ReduceScatter:
    """Stands in for a group's reduce-scatter during one `post_backward`, whose first buffer is the input."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._has_input = False

    def allocate(self, *args: Any, **kwargs: Any) -> Tensor:
        buffer = self.inner.allocate(*args, **kwargs)
        if not self._has_input and uses_triton(buffer.device) and is_eager(buffer):
            buffer.__class__ = _Buffer
        self._has_input = True
        return buffer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


def with_own_copy_in(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    """Calls `post_backward` of FSDP2's parameter `group`."""
    stand_in = _ReduceScatter(group._reduce_scatter_comm)
    group._reduce_scatter_comm = stand_in
    try:
        post_backward(*args)
    finally:
        group._reduce_scatter_comm = stand_in.inner
