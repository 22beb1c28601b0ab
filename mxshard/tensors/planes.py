"""Whole quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.format import BLOCKS, E2M1, ELEMENTS, FORMATS, ROW_BLOCK, Format, PlanePart, format_with
from mxshard.formats.recipe import DEFAULT, Recipe
from mxshard.runtime.checks import check_dtype, check_recipe, check_sides, check_tensor
from mxshard.tensors import ops
from mxshard.tensors.reference import pack_pairs, unpack_pairs
from mxshard.tensors.scale_layouts import arrange_scales, repeat_square


@dataclass(frozen=True, eq=False)
class Plane:
    """A tensor quantized with one block shape.

    Attributes:
        data: FP8, in the tensor's own shape and order; or `float4_e2m1fn_x2`, with ceil(cols / 2) pairs in a row.
        scales: One for each block: (..., ceil(rows / h), ceil(cols / w)). `float8_e8m0fnu`, or E4M3 for NVFP4.
        kind: "rowwise", "colwise" or "square".
        global_scale: For NVFP4, the float32 that divides the scales of each matrix: of shape (...).
        has_odd_cols: For four bits, whether the last pair of each row holds only one element.
        is_transposed: Whether the other attributes are those of the tensor's transpose.

    A plane from a checkpoint may have float32 `scales`, or a global scale for each of a matrix's equal runs of rows.
    """

    data: Tensor
    scales: Tensor
    kind: str
    global_scale: Tensor | None = None
    has_odd_cols: bool = False
    is_transposed: bool = False

    @classmethod
    def of_bytes(
        cls, codes: Tensor, scale_bytes: Tensor, format: Format, global_scale: Tensor | None = None, cols: int = 0
    ) -> Plane:
        """A plane that views two uint8 tensors. Four bits need `cols` if that is odd."""
        has_odd_cols = bool(format.leaves_half_a_byte(cols))
        return cls(codes.view(format.element), scale_bytes.view(format.scale), format.kind, global_scale, has_odd_cols)

    @property
    def format(self) -> Format:
        return format_with(self.kind, self.data.dtype, self.scales, self.global_scale)

    @property
    def shape(self) -> torch.Size:
        """Of the tensor that was quantized."""
        *stack, rows, cols = self.format.value_shape(self.data.shape, self.has_odd_cols)
        return torch.Size((*stack, cols, rows) if self.is_transposed else (*stack, rows, cols))

    def bytes(self) -> tuple[Tensor, Tensor]:
        """`data` and `scales`, viewed as uint8. Scales in float32 stay so."""
        scales = self.scales
        return self.data.view(torch.uint8), scales if scales.dtype == torch.float32 else scales.view(torch.uint8)

    def transposed(self) -> Plane:
        """That of the tensor's transpose. Only square blocks are moved for it."""
        if self.is_transposed or self.kind != "square":
            return replace(self, is_transposed=not self.is_transposed)
        codes, scales = self.bytes()
        rows, cols = self.shape[-2:]
        codes = pack_pairs(unpack_pairs(codes, cols).mT) if self.format.has_four_bits else codes.mT
        return self.of_bytes(codes.contiguous(), scales.mT.contiguous(), self.format, self.global_scale, rows)

    def tensors(self) -> tuple[Tensor, ...]:
        """`bytes()`, and the global scale if there is one."""
        return self.bytes() if self.global_scale is None else (*self.bytes(), self.global_scale)

    def as_part(self) -> PlanePart:
        """The whole plane, in the form of a shard's part of one."""
        codes, scales = self.bytes()
        global_scale = None if self.global_scale is None else self.global_scale.view(-1)
        return PlanePart(self.format, codes, scales.flatten(0, -2), 0, global_scale)

    # Plain pickle cannot restore FP8 tensors, so the state holds bytes. Version 1 is four fields, and serves MXFP8.
    # Version 2 adds its number and two more, and version 3 whether it is transposed.
    def __getstate__(self) -> tuple[Any, ...]:
        codes, scale_bytes = self.bytes()
        state = codes, self.data.dtype, scale_bytes, self.kind
        if self.is_transposed:
            return *state, 3, self.global_scale, self.shape[-2], True
        return (*state, 2, self.global_scale, self.shape[-1]) if self.data.dtype == E2M1 else state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, element, scales, kind = state[:4]
        global_scale, cols = state[5:7] or (None, 0)
        plane = self.of_bytes(data, scales, format_with(kind, element, scales, global_scale), global_scale, cols)
        vars(self).update(vars(plane), is_transposed=any(state[7:]))

    def _check(self) -> None:
        if self.kind not in BLOCKS:
            raise ValueError(f"kind must be one of {tuple(BLOCKS)}; got {self.kind!r}")
        check_tensor("data", self.data, (*ELEMENTS, E2M1), meta=True)
        check_sides("data", tuple(self.data.shape))
        if (self.kind, self.data.dtype, self.global_scale is not None) not in FORMATS:
            raise ValueError("four bits have no colwise plane, and FP8 has no global_scale; use mxshard.quantize")
        format, sides = self.format, tuple(self.shape)
        check_tensor("scales", self.scales, (format.scale,), self.data.device, meta=True)
        if self.scales.shape != (shape := format.scale_shape(sides)):
            raise ValueError(f"scales has shape {tuple(self.scales.shape)}; pass the compact scales, of shape {shape}")
        if (global_scale := self.global_scale) is not None:
            has_parts = isinstance(global_scale, Tensor) and global_scale.dim() == self.data.dim() - 1 > 1
            parts = global_scale.shape[-1] if has_parts else 0
            matrices = self.data.unflatten(-2, (parts, -1)) if parts and not sides[-2] % parts else self.data
            _check_one_for_each_matrix("global_scale", global_scale, matrices)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each element times its scale, rounded to `dtype`."""
        if self.is_transposed:
            return self.transposed().dequantize(dtype).mT.contiguous()
        self._check()
        check_dtype("the result", dtype)
        return ops.dequantize(*self.bytes(), self.kind, self.data.dtype, dtype, self.shape[-1], self.global_scale)

    def decode_into(self, out: Tensor) -> None:
        """As `dequantize`, into a contiguous tensor of the plane's shape. Nothing is checked."""
        ops.decode_into(*self.bytes(), self.global_scale, out, self.format)

    def check_fp8(self, name: str) -> None:
        if self.is_transposed:
            raise ValueError(f"{name} holds the bytes of its transpose; use its transposed(), or its dequantize()")
        self._check()
        if self.format.name != "MXFP8":
            raise ValueError(f"{name} is {self.format.name}, and this call is for MXFP8; use its dequantize()")

    def _orient(self, orientation: str | None) -> tuple[str, int]:
        """The orientation that is meant, and the number of rows (if rowwise) or columns (if colwise)."""
        self.check_fp8("the plane")
        offered = ("rowwise", "colwise") if self.kind == "square" else (self.kind,)
        if orientation is None:
            orientation = offered[0]
        if orientation not in offered:
            raise ValueError(
                f"orientation must be one of {offered} for a {self.kind} plane; got {orientation!r}. "
                "Only a square plane has both."
            )
        return orientation, self.data.shape[-2 if orientation == "rowwise" else -1]

    def _arranged(self, orientation: str | None, swizzled: bool) -> Tensor:
        orientation, length = self._orient(orientation)
        grid = arrange_scales(self.scales.view(torch.uint8), self.kind, orientation, length, swizzled)
        return grid.view(self.scales.dtype)

    def padded_scales(self, orientation: str | None = None) -> Tensor:
        """Each matrix's scales, padded with zeros to multiples of (128, 4) if rowwise and of (4, 128) if colwise.

        A square plane repeats its scales as those of "rowwise" blocks (the default) or of "colwise" ones.
        """
        return self._arranged(orientation, swizzled=False)

    def swizzled_scales(self, orientation: str | None = None) -> Tensor:
        """The padded scales in the order that a GEMM reads, flat for each matrix.

        Colwise scales come as the 1×32 scales of the transposed matrix. `orientation` is as for `padded_scales`.
        """
        return self._arranged(orientation, swizzled=True)

    def to_torchao(
        self, orientation: str | None = None, dtype: torch.dtype = torch.bfloat16, kernel_preference: Any = None
    ) -> Tensor:
        """The plane as torchao's `MXTensor`, of the same shape and standing for `dtype`.

        Rowwise, the two share their data. Colwise, torchao needs a column-major copy. `orientation` is as for
        `padded_scales`, and `kernel_preference` is torchao's, by default `KernelPreference.EMULATED`.
        """
        orientation, length = self._orient(orientation)
        check_dtype("the result", dtype)
        rowwise = orientation == "rowwise"
        shape = tuple(self.data.shape)
        if shape[-1 if rowwise else -2] % ROW_BLOCK:
            raise ValueError(
                f"data has shape {shape}, and torchao has no ragged blocks; pad it to a multiple of {ROW_BLOCK}"
            )
        if not rowwise and len(shape) > 2:
            raise ValueError(f"data has shape {shape}, and torchao has no colwise stacks; convert each matrix")
        from torchao.prototype.mx_formats.mx_tensor import MXTensor as TorchaoTensor
        from torchao.quantization.quantize_.common import KernelPreference

        grid = self.scales.view(torch.uint8)
        if self.kind == "square":
            grid = repeat_square(grid, orientation, length)
        data, grid = (self.data, grid) if rowwise else (self.data.T.contiguous(), grid.T)
        tensor = TorchaoTensor.from_qdata_and_scales(
            data,
            grid.contiguous().view(self.scales.dtype),
            dtype,
            kernel_preference=KernelPreference.EMULATED if kernel_preference is None else kernel_preference,
        )
        return tensor if rowwise else tensor.t()


@dataclass(frozen=True, eq=False)
class MXTensor:
    """The planes of one tensor; those that the recipe left out are None."""

    rowwise: Plane | None = None
    colwise: Plane | None = None
    square: Plane | None = None

    @property
    def planes(self) -> dict[str, Plane]:
        """The planes that are present, by name."""
        return {name: getattr(self, name) for name in BLOCKS if getattr(self, name) is not None}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decodes the square plane, or else the rowwise one, or else the colwise one."""
        plane = self.square or self.rowwise or self.colwise
        if plane is None:
            raise ValueError("this MXTensor holds no plane; make one with mxshard.quantize")
        return plane.dequantize(dtype)


def _check_one_for_each_matrix(name: str, values: Any, stack: Tensor) -> None:
    check_tensor(name, values, (torch.float32,), stack.device, meta=True)
    if values.shape != stack.shape[:-2]:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; pass one for each matrix, of shape {tuple(stack.shape[:-2])}"
        )


def quantize(x: Tensor, recipe: Recipe = DEFAULT, *, amax: Tensor | None = None) -> MXTensor:
    """Casts a contiguous FP32, BF16 or FP16 matrix, or a stack of matrices.

    For NVFP4, `amax` replaces each matrix's own in its global scale, so that several weights can share one. With
    A that amax and a the block's, it computes in FP32, in Transformer Engine's order:

        global scale    g = 2688 / A, or 1 if A is 0
        block's scale   s = E4M3(a * (g * (1 / 6)))
        element         q = E2M1(x * (1 / (s * (1 / g)))), which decodes to q * (s / g)

    Both g and the factor of x stop at the largest float32. NaN or Inf makes g NaN, the scales 0x7F and the elements 0.
    In MXFP4 it makes its block's scale 0xFF, and the elements 0.
    """
    check_tensor("x", x, meta=True)
    check_sides("x", x.shape)
    check_recipe(recipe)
    formats = recipe.formats
    global_scale = None
    if amax is not None:
        if not formats[0].has_global_scale:
            raise ValueError(f"amax sets NVFP4's global scale, and recipe is {formats[0].name}; leave amax out")
        _check_one_for_each_matrix("amax", amax, x)
    if formats[0].has_global_scale:
        global_scale = ops.global_scales(ops.matrix_amax(x, recipe.round_through) if amax is None else amax)
    options = recipe.element, recipe.rounding, recipe.round_through, global_scale
    outputs = ops.quantize(x, ",".join(recipe.planes), *options)
    planes = {}
    for format, codes, scales in zip(formats, outputs[::2], outputs[1::2], strict=True):
        planes[format.kind] = Plane.of_bytes(codes, scales, format, global_scale, x.shape[-1])
    return MXTensor(**planes)


def plane_of(x: Tensor, recipe: Recipe, amax: Tensor | None = None, is_transposed: bool = False) -> Plane:
    """The first plane of a cast of `x`, which may have any strides."""
    if is_transposed:
        return plane_of(x.mT, recipe, amax).transposed()
    return quantize(x.contiguous(), recipe, amax=amax).planes[recipe.planes[0]]


def shared_amax(tensors: Sequence[Tensor], recipe: Recipe) -> Tensor | None:
    """The `amax` under which `quantize` gives contiguous tensors one global scale; None if the recipe has none."""
    if not recipe.format.has_global_scale:
        return None
    return torch.stack([ops.matrix_amax(x, recipe.round_through) for x in tensors]).amax(0)
