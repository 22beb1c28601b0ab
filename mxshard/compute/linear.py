"""A linear layer on FP8 tensor cores, with its derivative."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mxshard.compute.products import Casts, Operand, Products, WeightBytes, products_for
from mxshard.runtime.dispatch import is_traced
from mxshard.tensors.operands import unpadded
from mxshard.weights.byte_backed import ByteBacked

_unsafe_view = torch.ops.aten._unsafe_view.default


class _LatestInput:
    """Lets layers that read one input in turn, as q, k and v do, share its cast. It is dropped with the input."""

    def __init__(self) -> None:
        self._entry: tuple[weakref.ref[Tensor], tuple[Any, ...], set[int], Casts] | None = None

    def cast(self, x: Tensor, weight: ByteBacked, products: Products, over_tokens: bool) -> Casts:
        base = x if x._base is None else x._base
        # Only an activation is shared: any other tensor may be a buffer that is refilled with no change of version.
        # Under a dispatch mode, as in selective checkpointing, a recomputation must run the same operators.
        if type(x) is not Tensor or base.grad_fn is None or x.is_meta or is_in_torch_dispatch_mode():
            return products.cast(x.contiguous(), False, True, over_tokens)
        entry, reader = self._entry, id(weight.codes)
        stream = torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else None
        for_inference = torch.is_inference_mode_enabled()  # such a cast cannot be saved for a backward pass
        key = x._version, x.data_ptr(), x.shape, x.stride(), x.dtype, stream, products, over_tokens, for_inference
        # A weight that comes again starts a new pass, such as the capture of a CUDA graph, which needs its own cast.
        if entry is not None and entry[0]() is base and entry[1] == key and reader not in entry[2]:
            entry[2].add(reader)
            return entry[3]
        self._entry = entry = None
        casts = products.cast(x.contiguous(), False, True, over_tokens)
        self._entry = weakref.ref(base, self._drop), key, {reader}, casts
        return casts

    def _drop(self, _: object) -> None:
        self._entry = None


_latest_input = _LatestInput()


class _Linear(torch.autograd.Function):
    """Of the input, only its FP8 cast is kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: ByteBacked,
        bias: Tensor | None,
        data: Tensor,
        scales: Tensor,
        data_over_tokens: Tensor,
        scales_over_tokens: Tensor,
        in_dim: int,
        dtype: torch.dtype,
        is_transposed: bool,
        native: bool,
    ) -> Tensor:
        weight_bytes = WeightBytes(weight.codes, weight.scales, weight.largest)
        ctx.save_for_backward(data_over_tokens, scales_over_tokens, *weight_bytes)
        ctx.in_dim, ctx.native, ctx.is_transposed = in_dim, native, is_transposed
        ctx.x_shape, ctx.dtypes = x.shape, (x.dtype, weight.dtype)
        y = products_for(native).times_weight(Operand(data, scales), weight_bytes, in_dim, bias, dtype)
        # As in torch's own linear, the result is not a view: a write in place would drop the hooks of one.
        return y if x.dim() == 2 else _unsafe_view(y, (*x.shape[:-1], y.shape[1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError('an FP8 layer has no second derivative; for create_graph=True, use compute="decoded"')
        data, scales, *weight_bytes = ctx.saved_tensors
        weight, products = WeightBytes(*weight_bytes), products_for(ctx.native)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = None
        if wants_x or wants_weight:
            casts = products.cast(grad.contiguous(), True, wants_x, wants_weight)
        if wants_x:
            grad_x = products.times_weight(casts.over_features, weight, 1 - ctx.in_dim, None, ctx.dtypes[0]).view(
                ctx.x_shape
            )
        if wants_weight:
            left, right = (casts.over_tokens, Operand(data, scales))[:: 1 if ctx.in_dim == 1 else -1]
            grad_weight = unpadded(products.outer(left, right, ctx.dtypes[1]), *weight.data.shape)
            grad_weight = grad_weight.t() if ctx.is_transposed else grad_weight
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
        return grad_x, grad_weight, grad_bias, *[None] * 8


def result_dtype(x: Tensor) -> torch.dtype:
    autocasts = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if autocasts else x.dtype


def linear(
    x: Tensor, weight: ByteBacked, bias: Tensor | None, summed_dim: int, is_transposed: bool, native: bool
) -> Tensor:
    """`x` times `weight`, summed over the weight's dimension `summed_dim`. The caller has checked the arguments."""
    dtype, products = result_dtype(x), products_for(native)
    over_tokens = weight.requires_grad and torch.is_grad_enabled()
    if is_traced(x):  # the compiler merges equal casts itself
        casts = products.cast(x.contiguous(), False, True, over_tokens)
    else:
        casts = _latest_input.cast(x, weight, products, over_tokens)
    in_dim = 1 - summed_dim if is_transposed else summed_dim  # of the plane as it is stored
    bias = None if bias is None else bias.to(dtype)
    return _Linear.apply(
        x, weight, bias, *casts.over_features, *casts.over_tokens, in_dim, dtype, is_transposed, native
    )
