"""A quantized weight on its way through transformers' conversions, which stack, join, split and transpose weights.

Its bytes follow those wherever no block is cut. Any other operation decodes it, so its values are right either way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.format import BLOCK_FP8, ROW_FORMAT, SQUARE_FORMAT
from mxshard.tensors.block_fp8 import SIDE
from mxshard.tensors.planes import Plane
from mxshard.tensors.scale_layouts import repeat_square
from mxshard.weights.byte_backed import ByteBacked, Geometry, with_bytes

aten = torch.ops.aten


class StoredWeight(ByteBacked):
    @classmethod
    def holding(cls, plane: Plane, dtype: torch.dtype) -> Any:
        return cls.of(plane, dtype, is_multiplied=False, is_frozen=True, is_loaded=True)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten._to_copy.default:
            return with_bytes(args[0], lambda inner: inner.to(kwargs.get("device")), kwargs.get("dtype"))
        if func is aten.clone.default and (plane := plane_in(args[0])):
            return cls.holding(plane, args[0].dtype)
        if func in (aten.stack.default, aten.cat.default):
            weights, dim = args[0], args[1] if len(args) > 1 else 0
            planes = [plane for plane in map(plane_in, weights) if plane]
            is_alike = len({(plane.format, plane.is_transposed) for plane in planes}) == 1
            join = _stacked if func is aten.stack.default else _joined
            if len(planes) == len(weights) and is_alike and (plane := join(planes, dim)):
                return cls.holding(plane, weights[0].dtype)
        return super().__torch_dispatch__(func, types, args, kwargs)


def plane_in(weight: Tensor) -> Plane | None:
    """That of a view of all of a weight, of its transpose, or of some of a matrix's rows of blocks."""
    if not isinstance(weight, StoredWeight):
        return None
    plane, (shape, _, offset) = weight.plane(), weight.geometry
    if weight.is_transposed is not None:
        return plane.transposed() if weight.is_transposed else plane
    if plane.is_transposed or len(plane.shape) != 2 or len(shape) != 2 or shape[1] != plane.shape[1]:
        return None
    height, top = plane.format.block[0], offset // shape[1]
    are_whole_rows = weight.geometry == Geometry.contiguous(shape)._replace(offset=top * shape[1])
    if not (are_whole_rows and _fill_blocks(plane, top, shape[0])):
        return None
    codes, scales = weight.codes[top:][: shape[0]], weight.scales[top // height :][: shape[0] // height]
    return Plane.of_bytes(codes.clone(), scales.clone(), plane.format, plane.global_scale)


def _fill_blocks(plane: Plane, *rows: int) -> bool:
    """Whether so many rows are whole blocks of the checkpoint."""
    height = SIDE if plane.format == BLOCK_FP8 else plane.format.block[0]
    return not any(count % height for count in rows)


def _stacked(planes: Sequence[Plane], dim: int) -> Plane | None:
    if dim != 0 or any(plane.data.dim() != 2 for plane in planes):
        return None
    codes, scales, *global_scales = map(torch.stack, zip(*(plane.tensors() for plane in planes), strict=True))
    stack = Plane.of_bytes(codes, scales, planes[0].format, next(iter(global_scales), None))
    return dataclasses.replace(stack, is_transposed=planes[0].is_transposed)


def _joined(planes: Sequence[Plane], dim: int) -> Plane | None:
    """One below the other. The equal parts of a stack may keep global scales of their own."""
    first = planes[0]
    dims = first.data.dim()
    heights = [plane.shape[-2] for plane in planes[:-1]]
    if dim % dims != dims - 2 or first.is_transposed or not _fill_blocks(first, *heights):
        return None
    global_scale = None
    if first.global_scale is not None:
        global_scales = [plane.tensors()[2] for plane in planes]
        if all(torch.equal(each, first.global_scale) for each in global_scales):
            global_scale = first.global_scale
        elif dims == 3 and len({plane.shape for plane in planes}) == 1:
            global_scale = torch.stack(global_scales, -1)
        if global_scale is None or any(each.dim() != dims - 2 for each in global_scales):
            return None
    codes, scales = (torch.cat(parts, dim) for parts in zip(*(plane.bytes() for plane in planes), strict=True))
    return Plane.of_bytes(codes, scales, first.format, global_scale)


def square_if_exact(plane: Plane) -> Plane:
    """The same codes and values as a square MXFP8 plane, which FP8 products read, if its scales allow that."""
    codes, scales = plane.bytes()
    if plane.format == BLOCK_FP8:
        exponents = (scales.view(torch.int32) >> 23).clamp(1, 254)
        grid, is_exact = exponents.to(torch.uint8), torch.equal(exponents << 23, scales.view(torch.int32))
    elif plane.format == ROW_FORMAT:
        grid = scales[..., :: SQUARE_FORMAT.block[0], :].contiguous()
        is_exact = torch.equal(repeat_square(grid, "rowwise", codes.shape[-2]), scales)
    else:
        return plane
    if not is_exact:
        return plane
    square = Plane.of_bytes(codes, grid, SQUARE_FORMAT)
    return square.transposed() if plane.is_transposed else square
