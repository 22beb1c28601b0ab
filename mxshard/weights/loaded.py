"""A frozen weight that was loaded as bytes, before any handle. Its bytes go wherever torch moves or shards its model.

Under `fully_shard` a rank keeps the bytes of its chunk, and FSDP2 gathers those through its hooks for extensions. So
it needs no cast, and any format will do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.ranges import ceil_div
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked, Geometry, calling_module, with_bytes

aten = torch.ops.aten

UNTRAINABLE = "was loaded as bytes, and cannot be trained; freeze it, or first call the model's dequantize()"
_FSDP = "torch.distributed.fsdp"


def is_loaded(tensor: Tensor) -> bool:
    """Whether it is such a weight, or a DTensor of one, in whatever class a handle has put it."""
    local = getattr(tensor, "_local_tensor", tensor)
    return isinstance(local, ByteBacked) and local.encoding.is_loaded


class LoadedWeight(ByteBacked):
    """`Module.to` and FSDP2 get bytes when they copy it or make zeros like it. Other callers get plain tensors."""

    @classmethod
    def holding(cls, plane: Plane, dtype: torch.dtype) -> Any:
        return cls.of(plane, dtype, is_multiplied=plane.format == SQUARE_FORMAT, is_frozen=True, is_loaded=True)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten._to_copy.default, aten.new_zeros.default, aten.copy_.default) and isinstance(args[0], cls):
            weight, caller = args[0], calling_module()
            if weight.requires_grad and caller.startswith(_FSDP):
                raise ValueError(f"one of the weights {UNTRAINABLE}")
            if func is aten._to_copy.default and caller.startswith(_FSDP):
                return weight._moved(**(kwargs or {}))
            if func is aten.new_zeros.default and caller.startswith(_FSDP):
                return weight._padded(tuple(args[1]))
            if func is aten.copy_.default and caller.startswith(_FSDP) and weight._takes_chunk(args[1]):
                return weight
        return super().__torch_dispatch__(func, types, args, kwargs)

    def requires_grad_(self, mode: bool = True) -> Any:  # type: ignore[override]
        """`fully_shard` would unfreeze it by accident, as it moves it to the mesh's device."""
        return super().requires_grad_(mode and not calling_module().startswith(_FSDP))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """It takes its own values in another dtype, as `prepare_model_for_kbit_training` of PEFT assigns them."""
        if not (
            isinstance(self, nn.Parameter) and values.device == self.device and self.decoded().to(values).equal(values)
        ):
            self._refuse_write("an assignment to .data")
        torch.utils.swap_tensors(
            self, nn.Parameter(with_bytes(self, lambda inner: inner, values.dtype), requires_grad=False)
        )

    def data_ptr(self) -> int:
        """Accelerate tells parameters apart by it, and gives it to no kernel."""
        return self.codes.data_ptr() if calling_module().startswith("accelerate.") else super().data_ptr()

    def pin_memory(self, *_: Any, **__: Any) -> Any:
        return with_bytes(self, Tensor.pin_memory)

    def is_pinned(self, *_: Any, **__: Any) -> bool:
        return self.codes.is_pinned()

    def _padded(self, shape: tuple[int, ...]) -> Any:
        """FSDP2 makes zeros of a full chunk's shape, and copies this rank's chunk into them, unless that is empty."""
        if shape[1:] != self.shape[1:]:
            raise ValueError(
                "a weight that was loaded as bytes can be sharded only on its first dimension; use Shard(0)"
            )
        if self.encoding.uncut_length:  # it pads a short shard again after each conversion of the model
            return self._with(*Geometry.contiguous(shape))
        return self._shard(None, shape[0])

    def _takes_chunk(self, chunk: Tensor) -> bool:
        """Whether FSDP2 is copying a rank's chunk into what `_padded` returned, which then takes the chunk's bytes."""
        if not isinstance(chunk, LoadedWeight) or chunk.encoding.uncut_length or self._base is None:
            return False
        start = chunk.geometry.offset // chunk.geometry.strides[0]
        vars(self._base).update(vars(chunk._shard(start, len(self._base))))
        return True

    def _shard(self, start: int | None, length: int) -> LoadedWeight:
        """A copy of `length` rows, or matrices of a stack, with zeros for any beyond the end. None gives only zeros."""
        height = self._scale_height()

        def rows_of(tensor: Tensor, count: int, height: int = 1) -> Tensor:
            part = tensor[:0] if start is None else tensor[start // height :][:count]
            return torch.cat([part, part.new_zeros(count - len(part), *part.shape[1:])])

        scale_rows = length // height + (2 if length % height else 0)
        global_scale = self.global_scale
        if global_scale is not None and self.codes.dim() > 2:
            global_scale = rows_of(global_scale, length)
        encoding = self.encoding._replace(rows_above=(start or 0) % height, is_shard=True, uncut_length=len(self.codes))
        codes, scales = rows_of(self.codes, length), rows_of(self.scales, scale_rows, height)
        return LoadedWeight(codes, scales, encoding, self.dtype, None, self.largest, global_scale)

    def _scale_height(self) -> int:
        """How many indices of the first dimension share their scales."""
        return self.encoding.format.block[0] if self.codes.dim() == 2 else 1

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], dict[str, Tensor]]:
        return self.sent_among(mesh.size())

    def sent_among(self, ranks: int) -> tuple[list[Tensor], dict[str, Tensor]]:
        """What is gathered, and what every rank has whole. On one rank FSDP2 copies only the first of the former."""
        names = self._gathered_names(ranks)
        inner = {name: getattr(self, name) for name in self.__tensor_flatten__()[0]}
        return [inner.pop(name) for name in names], inner

    def _gathered_names(self, ranks: int) -> list[str]:
        has_global_scales = self.global_scale is not None and self.codes.dim() > 2
        return ["codes"] if ranks == 1 else ["codes", "scales", "global_scale"][: 2 + has_global_scales]

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], whole: dict[str, Tensor], dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """The whole weight, and what it holds beside `gathered` that FSDP2 may free. Later calls refill `out`."""
        length, height = self.encoding.uncut_length, self._scale_height()
        ranks = len(gathered[0]) // len(self.codes)
        has_seams = ranks > 1 and len(self.codes) % height != 0
        if out is not None:
            if has_seams:  # through `.data`, since a backward pass may have saved the scales
                out.scales.data.copy_(self._joined_scales(gathered[1]))
            return None
        inner = whole | {name: each[:length] for name, each in zip(self._gathered_names(ranks), gathered, strict=True)}
        inner["scales"] = (gathered[1] if ranks > 1 else whole["scales"])[: ceil_div(length, height)]
        if has_seams:
            inner["scales"] = self._joined_scales(gathered[1])
        encoding = self.encoding._replace(rows_above=0, is_shard=False, uncut_length=0, gathered_as=None)
        kind: Any = self.encoding.gathered_as or ByteBacked
        return kind.__tensor_unflatten__(inner, (encoding, dtype, None)), [inner["scales"]] if has_seams else []

    def _joined_scales(self, gathered: Tensor) -> Tensor:
        """Each row of blocks, from the rank that has its first row."""
        height, chunk = self._scale_height(), len(self.codes)
        rows = torch.arange(ceil_div(self.encoding.uncut_length, height), device=gathered.device)
        ranks = rows * height // chunk
        return gathered[ranks * len(self.scales) + rows - ranks * chunk // height]
