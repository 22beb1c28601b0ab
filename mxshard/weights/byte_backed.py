"""A weight, or one rank's shard of it, that holds only quantized bytes and stands for their decoded values."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from mxshard.formats.format import Format
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.dispatch import is_traced
from mxshard.tensors import ops
from mxshard.tensors.operands import largest_scale
from mxshard.tensors.planes import Plane

aten = torch.ops.aten

THAW = (
    "To change it, as merging an adapter does, first call remove() on mxshard's handle or on the ZeroOptimizer. "
    "Load other weights before mxshard is turned on. Under `mxshard run`, leave --frozen out."
)
DEQUANTIZE = (
    "To change it, as merging an adapter does, first call the model's dequantize(), with mxshard off. "
    "Under `mxshard run`, leave --load-frozen out."
)
UNFROZEN = (
    "cannot be unfrozen: only its quantized bytes were kept. Load the original weights into a new model; or, to "
    "train on from the decoded values, call remove() first."
)
_MODULES = nn.Module.__module__
_READ_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


class Encoding(NamedTuple):
    format: Format
    is_frozen: bool = False  # the bytes are all that is kept, and there is no master
    rows_above: int = 0  # rows of a shard's first blocks that earlier ranks hold
    is_shard: bool = False
    has_odd_cols: bool = False  # as in a `Plane`
    is_transposed: bool = False  # the bytes are those of the weight's transpose
    is_loaded: bool = False  # `from_pretrained` made it, and no handle owns it
    uncut_length: int = 0  # of the first dimension, for a shard of such a weight
    gathered_as: type | None = None  # the class of the weight that those shards make up

    def shape_of(self, codes: Tensor) -> tuple[int, ...]:
        """Of the values."""
        shape = self.format.value_shape(codes.shape, self.has_odd_cols)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape


class Geometry(NamedTuple):
    """A view of the contiguous decoded values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def contiguous(cls, shape: tuple[int, ...]) -> Geometry:
        return cls(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))

    def transposed(self) -> Geometry:
        shape, strides = ((*each[:-2], *each[:-3:-1]) for each in (self.shape, self.strides))
        return Geometry(shape, strides, self.offset)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((side - 1) * stride for side, stride in zip(self.shape, self.strides, strict=True))


class ByteBacked(Tensor):
    """Every operator that reads it decodes it anew. Its gradient, its copies and its pickles are plain tensors.

    Its views are byte-backed too. So autograd saves the bytes and no decoded copy, and a write through a view is
    refused and not lost. `copy_` accepts the values that it already has, so a checkpoint of the same weights loads.

    Attributes:
        codes, scales: The bytes of the plane.
        global_scale: NVFP4's, for each matrix; otherwise None.
        largest: The largest of `scales`, as a float32 number. Only a matrix that is multiplied in FP8 has it.
        is_transposed: Whether it is the transpose of the whole matrix, or of each matrix of the whole stack. None for
            any other view. To a product, a stack of four dimensions is one of joined matrices, such as gates and ups.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Any
    largest: Any
    encoding: Encoding
    geometry: Geometry
    is_transposed: bool | None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        encoding: Encoding,
        dtype: torch.dtype,
        geometry: Geometry | None = None,
        largest: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> Any:
        sides = encoding.shape_of(codes)
        geometry = geometry or Geometry.contiguous(sides)
        weight = Tensor._make_wrapper_subclass(cls, *geometry, dtype=dtype, device=codes.device)
        vars(weight).update(codes=codes, scales=scales, largest=largest, encoding=encoding, geometry=geometry)
        vars(weight)["global_scale"] = global_scale
        whole = Geometry.contiguous(sides if len(sides) < 4 else (sides[0], math.prod(sides[1:-1]), sides[-1]))
        weight.is_transposed = {whole.transposed(): True, whole: False}.get(geometry)
        return weight

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def of(cls, plane: Plane, dtype: torch.dtype, *, is_multiplied: bool = True, **encoded: Any) -> Any:
        """It shares the plane's memory. `encoded` are fields of its `Encoding`."""
        codes, scales = plane.bytes()
        largest = largest_scale(scales) if is_multiplied and codes.dim() == 2 else None
        encoding = Encoding(plane.format, has_odd_cols=plane.has_odd_cols, is_transposed=plane.is_transposed, **encoded)
        return cls(codes, scales, encoding, dtype, largest=largest, global_scale=plane.global_scale)

    def plane(self) -> Plane:
        """That of a whole weight, in the same memory."""
        encoding, format = self.encoding, self.encoding.format
        tensors = self.codes.view(format.element), self.scales.view(format.scale)
        return Plane(*tensors, format.kind, self.global_scale, encoding.has_odd_cols, encoding.is_transposed)

    def decoded(self) -> Tensor:
        """A plain copy, with no gradient."""
        if not self.numel():
            return self.codes.new_empty(self.shape, dtype=self.dtype)
        format, rows_above = self.encoding.format, self.encoding.rows_above
        shape, strides, offset = self.geometry
        codes, scales, global_scale = self.codes, self.scales, self.global_scale
        *_, rows, cols = format.value_shape(codes.shape, self.encoding.has_odd_cols)
        if type(codes) is Tensor:  # and not a tracer's
            check_tensor("the weight", codes, (torch.uint8,), contiguous=False, meta=True)
        if codes.dim() > 2:  # one expert of a stack needs no other decoded
            size = rows * cols
            reached = slice(offset // size, (self.geometry.end - 1) // size + 1)
            global_scale = None if global_scale is None else global_scale.flatten(0, codes.dim() - 3)[reached]
            codes, scales = codes.flatten(0, -3)[reached], scales.flatten(0, -3)[reached]
            offset %= size
        elif self.encoding.uncut_length:  # all ranks have room for as many scales
            scales = scales[: format.scale_shape((rows_above + rows, cols))[0]]
        if rows_above:
            codes = F.pad(codes, (0, 0, rows_above, 0))
        is_for_backward = is_traced(codes) and torch._C._current_graph_task_id() != -1
        decode = ops.dequantize_again if is_for_backward else ops.dequantize
        codes, scales = codes.contiguous(), scales.contiguous()
        values = decode(codes, scales, format.kind, format.element, self.dtype, cols, global_scale)
        if rows_above:
            values = values[..., rows_above:, :].clone(memory_format=torch.contiguous_format)
        if self.encoding.is_transposed:
            values = values.mT.contiguous()
        return values.as_strided(shape, strides, offset)

    def data_ptr(self) -> int:
        """Another library's kernel would otherwise be given a null pointer. Checkpoints ask a shard for it too."""
        if is_traced(self.codes) or self.encoding.is_shard:
            return 0
        fix = 'frozen="masters"' if self.encoding.is_frozen else 'compute="decoded"'
        fix = "the model's dequantize()" if self.encoding.is_loaded else f"{fix}, or leave the layer out with exclude"
        raise RuntimeError(
            f"data_ptr(), as for a kernel, needs this weight's memory, which holds only quantized bytes. Use {fix}."
        )

    def fill(self, plane: Plane) -> None:
        """The one way to change its values. It is for whoever holds the master."""
        for ours, theirs in zip((self.codes, self.scales, self.global_scale), plane.tensors(), strict=False):
            ours.copy_(theirs)
        if self.largest is not None:
            self.largest.copy_(largest_scale(self.scales))

    def holds(self, values: Tensor) -> bool:
        """Whether copying `values` into it would change nothing."""
        if isinstance(values, ByteBacked) and values.codes is self.codes and values.geometry == self.geometry:
            return True
        ours, theirs = self.decoded(), values.to(self.device, self.dtype)
        return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, ByteBacked):
            if func.is_view and func is not aten.view.dtype:
                return first._viewed(func, args[1:], kwargs)
            if func is aten._to_copy.default and first._follows_its_module() and calling_module() == _MODULES:
                return first._moved(**kwargs)
            if func is aten._to_copy.default and first._is_only_narrowed(**kwargs):
                return first._narrowed(kwargs["dtype"])
            if func is aten.new_empty.default and first._is_staged_by(args[1], **kwargs):
                inner = first.codes, first.scales, first.global_scale
                codes, scales, global_scale = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="cpu"), inner)
                return ByteBacked(codes, scales, first.encoding, first.dtype, first.geometry, None, global_scale)
            if func.overloadpacket in _READ_NO_VALUES:  # these work on a resharded weight too
                return func(first.codes.new_empty(first.shape, dtype=first.dtype), *args[1:], **kwargs)
            if func is aten.copy_.default and first.holds(args[1]):
                return first
        for written in _written_by(func, args, kwargs) if func._schema.is_mutable else ():
            if isinstance(written, ByteBacked):
                written._refuse_write(str(func))
        args, kwargs = tree_map_only(ByteBacked, ByteBacked.decoded, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # In inference mode, operators that may or may not copy, such as `reshape` and `to`, arrive whole.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, self, *args, **kwargs)
        if self.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter, or lack of one
                return self._viewed(func, args, kwargs)
        shape, strides, offset = self.geometry
        if func in (aten.detach.default, aten.t.default):  # layers do these at every call
            order = -1 if func is aten.t.default else 1
            return self._with(shape[::order], strides[::order], offset)
        with _disable_current_modes():
            blank = torch.empty(math.prod(self.encoding.shape_of(self.codes)), dtype=self.dtype, device="meta")
            views = func(blank.as_strided(shape, strides, offset), *args, **kwargs)
        return tree_map_only(Tensor, lambda x: self._with(tuple(x.shape), x.stride(), x.storage_offset()), views)

    def _with(self, *geometry: Any) -> ByteBacked:
        fields = self.codes, self.scales, self.encoding, self.dtype
        return type(self)(*fields, Geometry(*geometry), self.largest, self.global_scale)

    def _follows_its_module(self) -> bool:
        """Through `model.to()`. Any other bytes are a part of their handle's buffers, or are refilled by it."""
        return self.encoding.is_loaded or (self.encoding.is_frozen and not self.encoding.is_shard)

    def _moved(self, dtype: Any = None, device: Any = None, non_blocking: bool = False, **_: Any) -> Any:
        if device is not None and device.type == "meta":
            raise ValueError(
                "a weight that is held as bytes would lose them on the meta device; under Accelerate's FSDP2, set "
                "cpu_ram_efficient_loading to false"
            )
        return with_bytes(self, lambda inner: inner.to(device, non_blocking=non_blocking), dtype)

    def _is_only_narrowed(self, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> bool:
        """Whether `_to_copy` only converts to 16 bits, so that the result can stay in bytes.

        Autocast does that to a frozen weight, whose copy autograd would save, and models to a stack for `_grouped_mm`.
        """
        is_kept = device in (None, self.device) and memory_format in (None, torch.preserve_format)
        is_narrowed = self.dtype != dtype and dtype in (torch.bfloat16, torch.float16)
        if self.encoding.is_frozen:
            return is_kept and is_narrowed and self.dtype == torch.float32
        return is_kept and is_narrowed and self.codes.dim() > 2 and self.requires_grad

    def _narrowed(self, dtype: torch.dtype) -> ByteBacked:
        """It shares frozen bytes. It copies any others, since a step refills them."""
        codes, scales = (each if self.encoding.is_frozen else each.clone() for each in (self.codes, self.scales))
        kind = type(self) if codes.dim() > 2 else ByteBacked
        return kind(codes, scales, self.encoding, dtype, self.geometry, None, self.global_scale)

    def _is_staged_by(self, shape: Any, dtype: Any = None, device: Any = None, **_: Any) -> bool:
        """Whether `new_empty` is called as by `async_save`, which then copies the attributes and no values."""
        is_alike = tuple(shape) == self.shape and dtype in (None, self.dtype)
        return self.encoding.is_frozen and is_alike and device == torch.device("cpu")

    def _refuse_write(self, what: str) -> NoReturn:
        name = self.encoding.format.name
        if self.encoding.is_loaded:
            raise RuntimeError(f"{what} would change a weight that was loaded as {name} bytes. {DEQUANTIZE}")
        if self.encoding.is_frozen:
            raise RuntimeError(
                f'{what} would change a weight that frozen="{name.lower()}" holds as {name} bytes. {THAW}'
            )
        raise RuntimeError(
            f"{what} writes to a weight that is held as MXFP8 bytes for FP8 products. Change its master: the sharded "
            "parameter under FSDP2, or through load_full_state_dict of a ZeroOptimizer. To merge an adapter or to "
            "use model.to(), first call remove() on mxshard's handle or on the ZeroOptimizer."
        )

    def __setitem__(self, *_: Any) -> NoReturn:
        self._refuse_write("an assignment to elements")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        self._refuse_write("an assignment to .data")

    def share_memory_(self) -> NoReturn:
        self._refuse_write("share_memory_()")

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.decoded().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain_copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_traced(self.codes):  # the compiler is making a cache key, which would not cover this class's code
            from torch._inductor.codecache import BypassFxGraphCache

            raise BypassFxGraphCache(f"a {type(self).__name__} is among the inputs")
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> Tensor:
        return nn.Parameter(self.decoded(), self.requires_grad) if isinstance(self, nn.Parameter) else self.decoded()

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Encoding, torch.dtype, Geometry]]:
        inner = [name for name in ("codes", "scales", "largest", "global_scale") if getattr(self, name) is not None]
        return inner, (self.encoding, self.dtype, self.geometry)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], options: Any, *_: Any) -> ByteBacked:
        encoding, dtype, geometry = options
        largest, global_scale = inner.get("largest"), inner.get("global_scale")
        return cls(inner["codes"], inner["scales"], encoding, dtype, geometry, largest, global_scale)


def with_bytes(weight: ByteBacked, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Any:
    """The same weight, after `change` has moved each tensor that it holds."""
    names, (encoding, own_dtype, geometry) = weight.__tensor_flatten__()
    inner = {name: change(getattr(weight, name)) for name in names}
    return weight.__tensor_unflatten__(inner, (encoding, dtype or own_dtype, geometry))


def calling_module() -> str:
    """The module that has called the function which asks, through `nn.Parameter` and any modes."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__", "__new__"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])
