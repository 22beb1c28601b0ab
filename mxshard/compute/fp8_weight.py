"""A byte-backed weight whose bytes a linear layer, or a grouped product, multiplies. Any other use decodes them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxshard.compute.arguments import can_multiply, can_read, is_transformed, result_dtype
from mxshard.compute.experts import GroupedLinear
from mxshard.compute.nodes import Linear
from mxshard.compute.products import prepare
from mxshard.tensors.gemm import has_mxfp8_gemm
from mxshard.weights.byte_backed import ByteBacked, Encoding

_MATMULS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__
_PRODUCTS = {*_MATMULS, F.linear, torch.addmm, Tensor.addmm}
_GROUPED_PRODUCTS = torch._grouped_mm, F.grouped_mm, torch.ops.aten._grouped_mm, torch.ops.aten._grouped_mm.default
_LOW_LEVEL_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")}
_DECODED_STACK = (
    "A stack of experts is decoded for a product, which is slow: only torch._grouped_mm of a whole stack is in FP8. "
    'Make the model call that, or use compute="decoded".'
)
_DECODE = 'Use compute="auto" or "decoded" in place of compute="fp8", or leave the layer out with exclude.'


class FP8Weight(ByteBacked):
    """It only adds the routing of products that a model's own code makes, outside `nn.Linear`.

    That costs a Python call for every use, and so is not in `ByteBacked`. The attributes that never change are kept in
    the instance, where reading them costs none.
    """

    shape: Any = None
    dtype: Any = None
    device: Any = None

    def __init__(
        self, codes: Tensor, scales: Tensor, encoding: Encoding, dtype: torch.dtype, *_: Any, **__: Any
    ) -> None:
        self.shape, self.dtype, self.device = torch.Size(self.geometry.shape), dtype, codes.device

    @property
    def grad(self) -> Any:
        """FSDP2 and ZeRO read it several times in a step."""
        with torch._C.DisableTorchFunctionSubclass():
            return Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.grad.__set__(self, grad)  # type: ignore[union-attr]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad or func is torch.autograd.backward:
            # These recompute checkpointed layers, which must find this method switched on.
            args, kwargs = tree_map_only(FP8Weight, torch.autograd.graph.get_gradient_edge, (args, kwargs or {}))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func in _PRODUCTS and (operands := _as_linear(func, args, kwargs or {})) and _fit(*operands):
                if is_transformed():
                    raise RuntimeError(
                        f"an FP8 layer cannot run under vmap or another transform of torch.func. {_DECODE}"
                    )
                x, weight, bias, summed_dim = operands
                in_dim = 1 - summed_dim if weight.is_transposed else summed_dim
                product = prepare(x, (weight,), result_dtype(x, x.dtype), in_dim, has_mxfp8_gemm(x.device))
                return Linear.apply(x, weight, bias, product, weight.is_transposed)
            if _is_grouped(func) and (y := _grouped_product(*args, **(kwargs or {}))) is not None:
                return y
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A DTensor hands its local stack single products, below autograd."""
        if func.overloadpacket in _LOW_LEVEL_PRODUCTS:
            if _is_grouped(func) and (y := _grouped_product(*args, **(kwargs or {}))) is not None:
                return y
            if any(isinstance(each, FP8Weight) and each.codes.dim() > 2 for each in args):
                warnings.warn(_DECODED_STACK, stacklevel=1)
        return super().__torch_dispatch__(func, types, args, kwargs)


def _is_grouped(func: Any) -> bool:
    """transformers has an operator of its own, for what torch's cannot compile."""
    return func in _GROUPED_PRODUCTS or getattr(func, "__name__", None) == "grouped_mm_fallback"


def _grouped_product(
    x: Any = None, stack: Any = None, offs: Any = None, bias: Any = None, out_dtype: Any = None, **others: Any
) -> Tensor | None:
    """None for a view that is not the whole stack, and for what torch refuses, which it then does in its own words."""
    if others or bias is not None or not (isinstance(stack, FP8Weight) and stack.is_transposed is not None):
        return None
    count, *sides = stack.shape
    if len(sides) != 2 or not can_read(x) or out_dtype not in (None, x.dtype):
        return None
    if (x.dtype, x.device, x.shape[-1:]) != (stack.dtype, stack.device, (sides[0],)):
        return None
    if offs is None and x.dim() == 3 and x.shape[0] == count:
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=x.device) * x.shape[1]
        return GroupedLinear.apply(x.flatten(0, 1), stack, ends, int(stack.is_transposed)).unflatten(0, x.shape[:2])
    if offs is None or x.dim() != 2 or (offs.shape, offs.dtype, offs.device) != ((count,), torch.int32, x.device):
        return None
    return GroupedLinear.apply(x, stack, offs, int(stack.is_transposed))


def _as_linear(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, int] | None:
    """A call as (input, weight, bias, the weight's dimension that is summed over), if it is a linear layer's."""
    if func is F.linear:
        given = {"bias": None, **dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
        return (given["input"], given["weight"], given["bias"], 1) if len(given) == 3 else None
    if kwargs:
        return None
    if func is torch.addmm or func is Tensor.addmm:
        return (args[1], args[2], args[0], 0) if len(args) == 3 else None
    return (args[0], args[1], None, 0)


def _fit(x: Any, weight: Any, bias: Any, summed_dim: int) -> bool:
    """A view that is neither the whole matrix nor its transpose is decoded."""
    is_whole = isinstance(weight, FP8Weight) and weight.is_transposed is not None and weight.largest is not None
    return (
        is_whole
        and isinstance(x, Tensor)
        and not isinstance(x, ByteBacked)
        and can_multiply(x, weight, bias, summed_dim)
    )
