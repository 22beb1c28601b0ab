"""A flat piece of a tensor, in a form that torch.distributed.checkpoint saves as part of the whole tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

aten = torch.ops.aten


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Elements [start, stop) of a flattened tensor as consecutive boxes, each (offsets, sizes)."""
    if not shape:
        yield (), ()
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        offsets = tuple(start // stride % side for stride, side in zip(strides, shape, strict=True))
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[dim] - offsets[dim], (stop - start) // strides[dim])
        yield offsets, (*[1] * dim, count, *shape[dim + 1 :])
        start += count * strides[dim]


class FlatSlice(Tensor):
    """Has the whole tensor's shape, and holds only `flat`: its elements from `start` on."""

    flat: Tensor
    start: int

    def __new__(cls, flat: Tensor, shape: Sequence[int], start: int) -> FlatSlice:
        piece = Tensor._make_wrapper_subclass(cls, shape, dtype=flat.dtype, device=flat.device)
        piece.flat, piece.start = flat, start
        return piece

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatSlice([{self.start}, {self.start + len(self.flat)}) of {tuple(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return FlatSlice, (self.flat, tuple(self.shape), self.start)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        piece = args[0]
        blanks = aten.zeros_like.default, aten.empty_like.default  # how a storage writer's staging starts its copy
        if func in (aten.detach.default, aten.clone.default, aten._to_copy.default, *blanks):
            return FlatSlice(func(piece.flat, *args[1:], **(kwargs or {})), piece.shape, piece.start)
        if func is aten.copy_.default and isinstance(piece, FlatSlice) and piece.holds_the_same_range(args[1]):
            func(piece.flat, args[1].flat, *args[2:], **(kwargs or {}))
            return piece
        if func is aten.new_empty.default and tuple(args[1]) == piece.shape:  # how `async_save` starts its copy
            return FlatSlice(func(piece.flat, [0], **(kwargs or {})), piece.shape, piece.start)
        raise TypeError(f"{func} on one rank's piece of a tensor; use ZeroOptimizer.full_state_dict() for whole ones")

    def holds_the_same_range(self, other: Any) -> bool:
        if not isinstance(other, FlatSlice):
            return False
        return (self.shape, self.start, len(self.flat)) == (other.shape, other.start, len(other.flat))

    def _chunks(self) -> dict[tuple[int, ...], Tensor]:
        found = list(boxes(self.shape, self.start, self.start + len(self.flat)))
        parts = self.flat.split([math.prod(sizes) for _, sizes in found])
        return {offsets: part.view(sizes) for (offsets, sizes), part in zip(found, parts, strict=True)}

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(offsets), part.shape) for offsets, part in self._chunks().items()]

    def __create_write_items__(self, fqn: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self.flat)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self._chunks()[tuple(index.offset or ())]
