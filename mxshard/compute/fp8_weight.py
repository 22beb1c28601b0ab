"""A weight that is backed by its square plane: a linear layer multiplies the bytes, and any other use decodes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxshard.compute.linear import linear, result_dtype
from mxshard.compute.products import WeightBytes
from mxshard.formats.recipe import INPUTS
from mxshard.runtime.checks import check_tensor
from mxshard.tensors import ops
from mxshard.tensors.gemm import has_mxfp8_gemm
from mxshard.weights.byte_backed import READ_NO_VALUES, ByteBacked

aten = torch.ops.aten

_MATMULS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__


class PlaneWeight(ByteBacked):
    """Stands for the decoded matrix, in `dtype`, and takes a byte for each element. Its gradient is a plain tensor.

    Attributes:
        codes, scales: The E4M3 and E8M0 bytes of the plane.
        largest: The largest of `scales`, as a float32 number.
        is_transposed: Whether it stands for the plane's transpose.
        native: Whether its device has the MXFP8 GEMM.
    """

    largest: Tensor
    is_transposed: bool
    native: bool

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        largest: Tensor,
        dtype: torch.dtype,
        is_transposed: bool = False,
        native: bool | None = None,
    ) -> PlaneWeight:
        rows, cols = codes.shape
        shape, strides = ((cols, rows), (1, cols)) if is_transposed else ((rows, cols), (cols, 1))
        weight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=codes.device)
        weight.codes, weight.scales, weight.largest, weight.is_transposed = codes, scales, largest, is_transposed
        weight.native = has_mxfp8_gemm(codes.device) if native is None else native
        return weight

    def bytes(self) -> WeightBytes:
        return WeightBytes(self.codes, self.scales, self.largest)

    def decoded(self) -> Tensor:
        if type(self.codes) is Tensor:  # and not a tracer's
            check_tensor("the weight", self.codes, (torch.uint8,), meta=True)
        values = ops.dequantize(self.codes, self.scales, "square", torch.float8_e4m3fn, self.dtype)
        return values.t() if self.is_transposed else values

    def _alias(self, transpose: bool = False) -> PlaneWeight:
        return PlaneWeight(*self.bytes(), self.dtype, self.is_transposed != transpose, self.native)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad or func is torch.autograd.backward:
            # These recompute checkpointed layers, which must find this method switched on.
            args, kwargs = tree_map_only(PlaneWeight, torch.autograd.graph.get_gradient_edge, (args, kwargs or {}))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            operands = _as_linear(func, args, kwargs or {})
            if operands is not None and _fit(*operands):
                return linear(*operands)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, PlaneWeight):
            if func.is_view and first.is_inference() != torch.is_inference_mode_enabled():
                # A view shares its base's version counter, or its lack of one.
                with torch.inference_mode(first.is_inference()):
                    return cls.__torch_dispatch__(func, types, args, kwargs)
            if (transposes := _transposes(func, first, args[1:])) is not None:
                return first._alias(transposes)
            if func.overloadpacket in READ_NO_VALUES:  # these work on a resharded weight too
                return func(first.codes.new_empty(first.shape, dtype=first.dtype), *args[1:], **kwargs)
        if func._schema.is_mutable:
            cls.check_not_written(func, args, kwargs)
        args, kwargs = tree_map_only(PlaneWeight, PlaneWeight.decoded, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, bool, bool]]:
        return ["codes", "scales", "largest"], (self.dtype, self.is_transposed, self.native)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], options: Any, *_: Any) -> PlaneWeight:
        return PlaneWeight(inner["codes"], inner["scales"], inner["largest"], *options)

    @staticmethod
    def refuse_write(what: str) -> NoReturn:
        raise RuntimeError(
            f'{what} writes to a weight that compute="fp8" holds as MXFP8 bytes. Change its master: the sharded '
            "parameter under FSDP2, or through load_full_state_dict of a ZeroOptimizer. To merge an adapter or to "
            "use model.to(), first call remove() on the handle of enable_fsdp or on the ZeroOptimizer."
        )


def _as_linear(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, int] | None:
    """A call as (input, weight, bias, the weight's dimension that is summed over), if it is a linear layer's."""
    if func is F.linear:
        given = {"bias": None, **dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
        return (given["input"], given["weight"], given["bias"], 1) if len(given) == 3 else None
    if kwargs:
        return None
    if func is torch.addmm or func is Tensor.addmm:
        return (args[1], args[2], args[0], 0) if len(args) == 3 else None
    return (args[0], args[1], None, 0) if func in _MATMULS else None


def _fit(x: Any, weight: Any, bias: Any, summed_dim: int) -> bool:
    """False for what torch refuses, which it then does in its own words, and for an input with no tokens."""
    if not isinstance(weight, PlaneWeight) or not isinstance(x, Tensor) or isinstance(x, PlaneWeight):
        return False
    if x.dim() == 0 or x.shape[-1] != weight.shape[summed_dim] or x.numel() == 0:
        return False
    if bias is not None and bias.shape != (weight.shape[1 - summed_dim],):
        return False
    dtype = result_dtype(weight)
    others = [x] if bias is None else [x, bias]
    return all(t.device == weight.device and t.dtype in INPUTS and result_dtype(t) == dtype for t in others)


def _transposes(func: Any, weight: PlaneWeight, args: Any) -> bool | None:
    """For an operator that only views the whole weight: whether it transposes it. None for any other."""
    if func in (aten.detach.default, aten.alias.default):
        return False
    if func is aten.t.default:
        return True
    if func is aten.transpose.int:
        return args[0] % 2 != args[1] % 2
    if func is aten.permute.default:
        return args[0][0] % 2 == 1
    same_shape = func in (aten.view.default, aten.as_strided.default) and tuple(args[0]) == weight.shape
    if same_shape and (func is aten.view.default or (tuple(args[1]) == weight.stride() and not any(args[2:]))):
        return False
    return None
