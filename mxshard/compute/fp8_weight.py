"""A byte-backed matrix whose bytes a linear layer multiplies. Any other use decodes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxshard.compute.linear import linear, result_dtype
from mxshard.formats.recipe import INPUTS, SQUARE
from mxshard.tensors.gemm import has_mxfp8_gemm
from mxshard.tensors.operands import largest_scale
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked, Encoding, Geometry

(FORMAT,) = SQUARE.formats

_MATMULS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__


class FP8Weight(ByteBacked):
    """It only adds the routing of products, which costs a Python call for every use, and so is not in `ByteBacked`.

    Attributes:
        is_transposed: Whether it is the whole matrix's transpose. None if it is some other view, which is decoded.
        native: Whether its device has the MXFP8 GEMM.
    """

    is_transposed: bool | None
    native: bool

    def __init__(self, *_: Any, **__: Any) -> None:
        rows, cols = self.codes.shape
        views = {Geometry((cols, rows), (1, cols)): True, Geometry((rows, cols), (cols, 1)): False}
        self.is_transposed, self.native = views.get(self.geometry), has_mxfp8_gemm(self.codes.device)

    @classmethod
    def of(cls, plane: Plane, dtype: torch.dtype, *, is_frozen: bool = False) -> FP8Weight:
        """It shares the plane's memory."""
        codes, scales = plane.bytes()
        return cls(codes, scales, Encoding(plane.format, is_frozen), dtype, largest=largest_scale(scales))

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad or func is torch.autograd.backward:
            # These recompute checkpointed layers, which must find this method switched on.
            args, kwargs = tree_map_only(FP8Weight, torch.autograd.graph.get_gradient_edge, (args, kwargs or {}))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            operands = _as_linear(func, args, kwargs or {})
            if operands is not None and _fit(*operands):
                return linear(*operands, operands[1].is_transposed, operands[1].native)
            return func(*args, **(kwargs or {}))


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
    if not isinstance(weight, FP8Weight) or not isinstance(x, Tensor) or isinstance(x, FP8Weight):
        return False
    if weight.is_transposed is None or x.dim() == 0 or x.shape[-1] != weight.shape[summed_dim] or x.numel() == 0:
        return False
    if bias is not None and bias.shape != (weight.shape[1 - summed_dim],):
        return False
    dtype = result_dtype(weight)
    others = [x] if bias is None else [x, bias]
    return all(t.device == weight.device and t.dtype in INPUTS and result_dtype(t) == dtype for t in others)
