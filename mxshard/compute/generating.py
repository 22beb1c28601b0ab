"""The product of a step of `generate()`, whose time goes into launches and into reading the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from mxshard.compute.arguments import can_multiply, can_read, context_of, is_inference, result_dtype
from mxshard.formats.blocks import BAND
from mxshard.formats.recipe import SQUARE
from mxshard.kernels.launcher import allocator_on
from mxshard.kernels.products.few_tokens import TOKENS, few_tokens_launch
from mxshard.kernels.products.tokens import aligned
from mxshard.runtime.dispatch import is_eager, uses_triton
from mxshard.weights.byte_backed import ByteBacked

_MOST_TOKENS = 64  # each 16 decode the weights again, so more are faster with a decoded copy
_MOST_WEIGHTS = 3
_PRODUCT = torch.bfloat16


def cast_at(module: nn.Module, name: str) -> Any:
    """In a model that is not sharded, a parameter is a master, and its table knows how to cast it. Otherwise None."""
    return getattr(module._parameters, "casts", {}).get(name)


def takes_one_launch(weights: Sequence[Tensor], casts: Sequence[Any], x: Tensor, dtype: torch.dtype) -> bool:
    """Whether `times_encoded` fits these weights, and a product in `dtype`. `casts` are those of masters."""
    if not uses_triton(x.device) or dtype != _PRODUCT or len(weights) > _MOST_WEIGHTS:
        return False
    if any(side % BAND for weight in weights for side in weight.shape) or not can_read(x, *weights):
        return False
    if all(isinstance(weight, ByteBacked) for weight in weights):
        return True
    dtypes = {weight.dtype for weight in weights}
    return all(cast and cast.recipe == SQUARE for cast in casts) and dtypes in ({torch.float32}, {dtype})


def times_encoded(
    x: Tensor, weights: Sequence[Any], bias: Tensor | None, rows: tuple[int, ...], summed_dim: int = 1
) -> Tensor | None:
    """`x` times the decoded weights, with no copy of them. None for many tokens, or for memory that it cannot read."""
    *leading, cols = x.shape
    tokens = math.prod(leading)
    if tokens > _MOST_TOKENS:
        return None
    index = x.get_device()
    sources: list[Any] = []
    for weight in weights:
        data, grid = (weight.codes, weight.scales) if isinstance(weight, ByteBacked) else (weight, None)
        if not _can_be_loaded(data, index):
            return None
        sources += data, grid
    if bias is not None and not _can_be_loaded(bias, index):
        return None
    sources += sources[:2] * (_MOST_WEIGHTS - len(weights))
    device = x.device
    outputs = sum(rows)
    out = allocator_on(device)((*leading, outputs), (outputs,) * len(leading) + (1,), _PRODUCT)
    launch = few_tokens_launch(device, rows, cols, summed_dim, x.dtype, data.dtype, getattr(bias, "dtype", None))
    programs = (tokens + TOKENS.value - 1) // TOKENS.value
    launch.over(programs, aligned(x.contiguous()), out, bias, *sources, tokens=tokens)
    return out


def _can_be_loaded(tensor: Tensor, device_index: int) -> bool:
    address = tensor.data_ptr()  # which is 0 if it is freed
    return bool(address) and address % 16 == 0 and tensor.is_contiguous() and tensor.get_device() == device_index


class NewTokens:
    """The product of a layer that is not fused, where each sequence has one token and nothing is differentiated."""

    def __init__(self, layer: nn.Module, summed_dim: int) -> None:
        self._layer = layer
        self._summed_dim = summed_dim
        self._context: Any = None
        self._rows: tuple[int] | None = None  # None if the launch does not fit that context

    def product(self, x: Any) -> Tensor | None:
        """None leaves it to the layer's own code."""
        if not is_eager(x) or x.is_nested or x.shape[1:-1] != (1,) or not x.numel():
            return None
        if not is_inference() or torch._C._is_tracing() or forward_ad._current_level >= 0:
            return None
        if callable(torch._C._dynamo.eval_frame.get_eval_frame_callback()):  # the compiler waits for what this calls
            return None
        weight = self._layer._parameters.get("weight")
        bias: Any = self._layer.bias
        if weight is None or (context := context_of(x, weight, bias)) is None:
            return None
        context += type(weight), weight.shape, type(bias), getattr(bias, "shape", None)
        if context != self._context:
            self._context = context
            self._rows = (weight.shape[1 - self._summed_dim],) if self._fits(x, weight, bias) else None
        return self._rows and times_encoded(x, (weight,), bias, self._rows, self._summed_dim)

    def _fits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        if weight.dim() != 2 or not (bias is None or type(bias) is nn.Parameter):
            return False
        fits_the_kernel = takes_one_launch((weight,), [cast_at(self._layer, "weight")], x, result_dtype(x, x.dtype))
        return fits_the_kernel and can_multiply(x, weight, bias, self._summed_dim)
