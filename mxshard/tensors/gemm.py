"""The product of two planes."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType, scaled_mm

from mxshard.formats.format import ROW_BLOCK
from mxshard.runtime.checks import check_dtype
from mxshard.tensors.planes import Plane


def _check_operand(name: str, plane: Any, orientation: str) -> tuple[int, int]:
    """The plane's outer dimension, and the one that is summed over."""
    if not isinstance(plane, Plane):
        raise TypeError(f"{name} must be a Plane, such as mxshard.quantize(x).rowwise; got {type(plane).__name__}")
    plane.check_fp8(name)
    if plane.data.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(plane.data.shape)}; quantize a matrix, such as x.flatten(0, -2)")
    if plane.kind not in (orientation, "square"):
        raise ValueError(
            f"{name} is a {plane.kind} plane, whose blocks do not lie along the dimension that is summed over; "
            f"pass a {orientation} or square plane, or change transpose_{name}"
        )
    rows, cols = plane.data.shape
    return (rows, cols) if orientation == "rowwise" else (cols, rows)


def _orientations(transpose_a: bool, transpose_b: bool) -> tuple[str, str]:
    return "colwise" if transpose_a else "rowwise", "rowwise" if transpose_b else "colwise"


def has_mxfp8_gemm(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 10
    return device.type == "meta"


def _row_major(matrix: Tensor) -> Tensor:
    """`contiguous` alone leaves a single row with any stride, and the GEMM reads the layout from the strides."""
    return matrix.contiguous().view(-1).view(matrix.shape)


def matmul_path(
    a: Plane, b: Plane, *, transpose_a: bool = False, transpose_b: bool = False
) -> Literal["native", "decode"]:
    """How `matmul` multiplies these planes.

    "native" is torch's scaled MXFP8 GEMM. For [M, K] × [K, N] it needs an NVIDIA GPU of SM100 or later (or meta
    tensors), E4M3 on both sides, no empty dimension, K a multiple of 32 and N a multiple of 16.
    """
    left, right = _orientations(transpose_a, transpose_b)
    (m, k), (n, depth) = _check_operand("a", a, left), _check_operand("b", b, right)
    if a.data.device != b.data.device:
        raise ValueError(f"a is on device {a.data.device} and b is on {b.data.device}; use one device")
    if k != depth:
        raise ValueError(f"a gives [{m}, {k}] and b gives [{depth}, {n}]; check transpose_a and transpose_b")
    fits = a.data.dtype == b.data.dtype == torch.float8_e4m3fn and m * n * k > 0 and k % ROW_BLOCK == 0 and n % 16 == 0
    return "native" if fits and has_mxfp8_gemm(a.data.device) else "decode"


def matmul(
    a: Plane, b: Plane, dtype: torch.dtype = torch.bfloat16, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """`a @ b` in `dtype`, either one transposed first. Blocks must be square, or lie along the summed dimension.

    The three products of a linear layer are `matmul(x.rowwise, w.rowwise, transpose_b=True)`,
    `matmul(dy.rowwise, w.colwise)` and `matmul(dy.colwise, x.colwise, transpose_a=True)`. The native GEMM reads along
    the summed dimension, so it takes a transposed FP8 copy of each operand that is used colwise.
    """
    check_dtype("the result", dtype)
    if matmul_path(a, b, transpose_a=transpose_a, transpose_b=transpose_b) == "decode":
        # FP16 lacks the range of the scales.
        x, y = (plane.dequantize(torch.float32 if dtype == torch.float16 else dtype) for plane in (a, b))
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return torch.mm(x.T if transpose_a else x, y.T if transpose_b else y).to(dtype)
    left, right = _orientations(transpose_a, transpose_b)
    return scaled_mm(
        _row_major(a.data.T if transpose_a else a.data),
        _row_major(b.data if transpose_b else b.data.T).T,
        a.swizzled_scales(left),
        ScalingType.BlockWise1x32,
        b.swizzled_scales(right),
        ScalingType.BlockWise1x32,
        SwizzleType.SWIZZLE_32_4_4,
        SwizzleType.SWIZZLE_32_4_4,
        output_dtype=dtype,
    )
