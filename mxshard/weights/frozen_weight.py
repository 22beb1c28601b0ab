"""A frozen weight, or one rank's shard of it, of which only the MXFP8 bytes are kept."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from mxshard.compute.fp8_weight import PlaneWeight
from mxshard.formats.recipe import BLOCKS
from mxshard.runtime.dispatch import is_traced, operator
from mxshard.tensors import ops
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import READ_NO_VALUES, ByteBacked

aten = torch.ops.aten

THAW = (
    "To change it, as merging an adapter does, first call remove() on the handle of enable_fsdp or on the "
    "ZeroOptimizer. Load other weights before either is built."
)


class Encoding(NamedTuple):
    plane: str
    element: torch.dtype
    rows_above: int = 0  # rows of a shard's first blocks that earlier ranks hold


class Geometry(NamedTuple):
    """A view of the contiguous decoded values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def contiguous(cls, shape: tuple[int, ...]) -> Geometry:
        return cls(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((side - 1) * stride for side, stride in zip(self.shape, self.strides, strict=True))


class FrozenWeight(ByteBacked):
    """Every operator that reads it decodes it anew.

    Its views, and the copies that autocast makes, are FrozenWeights too. So autograd saves the bytes and no decoded
    copy, and a write through a view is refused and not lost. `copy_` accepts the values that it already has, which
    lets a checkpoint of the same weights load.
    """

    encoding: Encoding
    geometry: Geometry

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, codes: Tensor, scales: Tensor, encoding: Encoding, dtype: torch.dtype, geometry: Geometry | None = None
    ) -> FrozenWeight:
        geometry = geometry or Geometry.contiguous(tuple(codes.shape))
        weight = Tensor._make_wrapper_subclass(cls, *geometry, dtype=dtype, device=codes.device)
        weight.codes, weight.scales, weight.encoding, weight.geometry = codes, scales, encoding, geometry
        return weight

    def decoded(self) -> Tensor:
        if not self.numel():
            return self.codes.new_empty(self.shape, dtype=self.dtype)
        (plane, element, rows_above), (shape, strides, offset) = self.encoding, self.geometry
        codes, scales = self.codes, self.scales
        if codes.dim() > 2:  # one expert of a stack needs no other decoded
            size = math.prod(codes.shape[-2:])
            reached = slice(offset // size, (self.geometry.end - 1) // size + 1)
            codes, scales, offset = codes.flatten(0, -3)[reached], scales.flatten(0, -3)[reached], offset % size
        if rows_above:
            codes = F.pad(codes, (0, 0, rows_above, 0))
        is_for_backward = is_traced(codes) and torch._C._current_graph_task_id() != -1
        decode = _dequantize_again if is_for_backward else ops.dequantize
        values = decode(codes.contiguous(), scales.contiguous(), plane, element, self.dtype)
        if rows_above:
            values = values[..., rows_above:, :].clone(memory_format=torch.contiguous_format)
        return values.as_strided(shape, strides, offset)

    def holds(self, values: Tensor) -> bool:
        """Whether copying `values` into it would change nothing."""
        if isinstance(values, FrozenWeight) and values.codes is self.codes and values.geometry == self.geometry:
            return True
        ours, theirs = self.decoded(), values.to(self.device, self.dtype)
        return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())

    @staticmethod
    def refuse_write(what: str) -> NoReturn:
        raise RuntimeError(f'{what} would change a weight that frozen="mxfp8" holds as MXFP8 bytes. {THAW}')

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, FrozenWeight):
            if func.is_view and func is not aten.view.dtype:
                return first._viewed(func, args[1:], kwargs)
            if func is aten._to_copy.default and first._is_only_narrowed(**kwargs):
                return FrozenWeight(first.codes, first.scales, first.encoding, kwargs["dtype"], first.geometry)
            if func is aten.new_empty.default and first._is_staged_by(args[1], **kwargs):
                codes, scales = (torch.empty_like(each, device="cpu") for each in (first.codes, first.scales))
                return FrozenWeight(codes, scales, first.encoding, first.dtype, first.geometry)
            if func.overloadpacket in READ_NO_VALUES:
                return func(first.codes.new_empty(first.shape, dtype=first.dtype), *args[1:], **kwargs)
            if func is aten.copy_.default and first.holds(args[1]):
                return first
        if func._schema.is_mutable:
            cls.check_not_written(func, args, kwargs)
        args, kwargs = tree_map_only(FrozenWeight, FrozenWeight.decoded, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # In inference mode, operators that may or may not copy, such as `reshape` and `to`, arrive whole.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, self, *args, **kwargs)
        with _disable_current_modes():
            blank = torch.empty(self.codes.numel(), dtype=self.dtype, device="meta")
            views = func(blank.as_strided(*self.geometry), *args, **kwargs)

        def wrap(view: Tensor) -> FrozenWeight:
            return FrozenWeight(self.codes, self.scales, self.encoding, self.dtype, Geometry.of(view))

        if self.is_inference() == torch.is_inference_mode_enabled():
            return tree_map_only(Tensor, wrap, views)
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter, or its lack of one
            return tree_map_only(Tensor, wrap, views)

    def _is_only_narrowed(self, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> bool:
        """Whether `_to_copy` with these options does what autocast asks of it."""
        is_kept = device in (None, self.device) and memory_format in (None, torch.preserve_format)
        return is_kept and self.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16)

    def _is_staged_by(self, shape: Any, dtype: Any = None, device: Any = None, **_: Any) -> bool:
        """Whether `new_empty` is called as by `async_save`, which then copies the attributes and no values."""
        return tuple(shape) == self.shape and dtype in (None, self.dtype) and device == torch.device("cpu")

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Encoding, torch.dtype, Geometry]]:
        return ["codes", "scales"], (self.encoding, self.dtype, self.geometry)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], options: Any, *_: Any) -> FrozenWeight:
        return FrozenWeight(inner["codes"], inner["scales"], *options)


@operator(lambda data, scales, plane, element, dtype: data.new_empty(data.shape, dtype=dtype))
def _dequantize_again(data: Tensor, scales: Tensor, plane: str, element: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The compiler would merge two equal operators, and keep the forward pass's result for the backward pass."""
    return ops.dequantize(data, scales, plane, element, dtype)


def stored_plane(weight: Tensor) -> Plane | None:
    """The exact bytes of a whole parameter that is held as bytes, or None for any other.

    Casting its decoded values again may give other bytes. For a sharded parameter of FSDP2, or its entry in a state
    dict, this is collective over its mesh.
    """
    local = weight._local_tensor if isinstance(weight, DTensor) else weight
    if not isinstance(local, (FrozenWeight, PlaneWeight)):
        return None
    encoding = local.encoding if isinstance(local, FrozenWeight) else Encoding("square", torch.float8_e4m3fn)
    codes, scales = local.codes, local.scales
    if isinstance(weight, DTensor):
        # With a scale for each element, the scales are cut as the weight is, whatever its placements.
        (height, width), (rows, cols), top = BLOCKS[encoding.plane], codes.shape[-2:], encoding.rows_above
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., top : top + rows, :cols]
        codes, scales = _whole(codes, weight), _whole(spread, weight)[..., ::height, ::width].contiguous()
    return Plane(codes.view(encoding.element), scales.view(torch.float8_e8m0fnu), encoding.plane)


def _whole(local: Tensor, like: DTensor) -> Tensor:
    mesh, placements = like.device_mesh, like.placements
    local = local.to(mesh.device_type).contiguous()
    return (
        DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride()).full_tensor().contiguous()
    )
