"""Which calls the FP8 nodes can take. Any other is left to torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from mxshard.compute.watching import WATCHED, version_of
from mxshard.formats.recipe import INPUTS
from mxshard.kernels.launcher import current_device
from mxshard.runtime.dispatch import is_eager, is_traced
from mxshard.weights.byte_backed import ByteBacked


def is_transformed() -> bool:
    """Under `vmap` and the other transforms of `torch.func`, tensors have no memory that a kernel could read."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_inference() -> bool:
    """Not in a reentrant checkpoint, which must match its recomputation. That turns forward derivatives off too."""
    return not torch.is_grad_enabled() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def context_of(x: Tensor, *params: Any) -> list[Any] | None:
    """All that a prepared product depends on, read in as few calls as possible. None if none may be kept."""
    if not is_eager(x) or x.is_nested or torch._C._are_functorch_transforms_active():
        return None
    device, dtype = x.get_device(), x.dtype
    context = [dtype, x.shape[-1:], x.layout, device, device < 0 or current_device(), result_dtype(x, dtype)]
    for param in params:
        if param is not None:
            context += id(param), version_of(param) if type(param) in WATCHED else param.dtype
    return context


def result_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """In which a product on the device of `x` computes with a tensor of `dtype`."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and not x.is_meta else dtype


def can_read(x: Any, *weights: Any) -> bool:
    """A subclass of another library's keeps its own product."""
    is_plain = type(x) in (Tensor, nn.Parameter, AsyncCollectiveTensor) or is_traced(x)
    if not is_plain or is_transformed() or x.is_nested or x.is_sparse:
        return False
    for weight in weights:
        if isinstance(weight, ByteBacked):
            if weight.largest is None or weight.is_transposed is not False:
                return False
        elif type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_traced(weight):
            return False
    return True


def can_join(weights: Sequence[Tensor], native: bool = False) -> bool:
    """Whether they can be one product: held alike, and with no padding between their rows."""
    kinds = {(isinstance(each, ByteBacked), each.dtype, each.device, each.shape[1]) for each in weights}
    return len(kinds) == 1 and all(each.shape[0] % (32 if native else 16) == 0 for each in weights)


def can_multiply(x: Tensor, weight: Tensor, bias: Tensor | None, summed_dim: int) -> bool:
    """False for what torch refuses, which it then does in its own words, and for an input with no tokens."""
    shape, dtype = weight.shape, result_dtype(x, weight.dtype)
    if not (x.dim() and x.shape[-1] == shape[summed_dim] and x.numel()) or weight.dtype not in INPUTS:
        return False
    if bias is not None and bias.shape != (shape[1 - summed_dim],):
        return False
    others = [x] if bias is None else [x, bias]
    return all(t.device == weight.device and t.dtype in INPUTS and result_dtype(x, t.dtype) == dtype for t in others)
