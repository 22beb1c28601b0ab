"""Whole MXFP8 tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mxshard.formats.format import FORMATS, ROW_BLOCK, Format
from mxshard.formats.recipe import BLOCKS, DEFAULT, ELEMENTS, Recipe
from mxshard.runtime.checks import check_dtype, check_recipe, check_sides, check_tensor
from mxshard.tensors import ops
from mxshard.tensors.scale_layouts import arrange_scales, repeat_square


@dataclass(frozen=True, eq=False)
class Plane:
    """A tensor quantized with one block shape.

    Attributes:
        data: FP8, in the tensor's own shape and order.
        scales: `float8_e8m0fnu`, one for each block: (..., ceil(rows / h), ceil(cols / w)).
        kind: "rowwise", "colwise" or "square".
    """

    data: Tensor
    scales: Tensor
    kind: str

    @classmethod
    def of_bytes(cls, codes: Tensor, scale_bytes: Tensor, format: Format) -> Plane:
        """A plane that views two uint8 tensors."""
        return cls(codes.view(format.element), scale_bytes.view(format.scale), format.kind)

    @property
    def format(self) -> Format:
        return FORMATS[self.kind, self.data.dtype]

    @property
    def shape(self) -> torch.Size:
        """Of the tensor that was quantized."""
        return self.data.shape

    def bytes(self) -> tuple[Tensor, Tensor]:
        """`data` and `scales`, viewed as uint8."""
        return self.data.view(torch.uint8), self.scales.view(torch.uint8)

    # Plain pickle cannot restore FP8 tensors, so the state holds bytes.
    def __getstate__(self) -> tuple[Tensor, torch.dtype, Tensor, str]:
        codes, scale_bytes = self.bytes()
        return codes, self.data.dtype, scale_bytes, self.kind

    def __setstate__(self, state: tuple[Tensor, torch.dtype, Tensor, str]) -> None:
        data, element, scales, kind = state
        vars(self).update(vars(self.of_bytes(data, scales, Format(kind, element))))

    def _check(self) -> None:
        if self.kind not in BLOCKS:
            raise ValueError(f"kind must be one of {tuple(BLOCKS)}; got {self.kind!r}")
        check_tensor("data", self.data, ELEMENTS, meta=True)
        format, sides = self.format, tuple(self.data.shape)
        check_sides("data", sides)
        check_tensor("scales", self.scales, (format.scale,), self.data.device, meta=True)
        if self.scales.shape != (shape := format.scale_shape(sides)):
            raise ValueError(f"scales has shape {tuple(self.scales.shape)}; pass the compact scales, of shape {shape}")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each element times its scale, rounded once to `dtype`."""
        self._check()
        check_dtype("the result", dtype)
        return ops.dequantize(*self.bytes(), self.kind, self.data.dtype, dtype)

    def decode_into(self, out: Tensor) -> None:
        """As `dequantize`, into a contiguous tensor of the plane's shape. Nothing is checked."""
        ops.decode_into(*self.bytes(), out, self.kind, self.data.dtype)

    def _orient(self, orientation: str | None) -> tuple[str, int]:
        """The orientation that is meant, and the number of rows (if rowwise) or columns (if colwise)."""
        self._check()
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
        rowwise, shape = orientation == "rowwise", tuple(self.data.shape)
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
        return {name: plane for name in BLOCKS if (plane := getattr(self, name)) is not None}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decodes the square plane, or else the rowwise one, or else the colwise one."""
        plane = self.square or self.rowwise or self.colwise
        if plane is None:
            raise ValueError("this MXTensor holds no plane; make one with mxshard.quantize")
        return plane.dequantize(dtype)


torch.serialization.add_safe_globals([Plane, MXTensor, Recipe])


def quantize(x: Tensor, recipe: Recipe = DEFAULT) -> MXTensor:
    """Casts a contiguous FP32, BF16 or FP16 matrix, or a stack of matrices, to MXFP8 in one pass."""
    check_tensor("x", x, meta=True)
    check_sides("x", x.shape)
    check_recipe(recipe)
    outputs = ops.quantize(x, ",".join(recipe.planes), recipe.element, recipe.rounding, recipe.round_through)
    planes = {}
    for index, kind in enumerate(recipe.planes):
        planes[kind] = Plane.of_bytes(outputs[2 * index], outputs[2 * index + 1], FORMATS[kind, recipe.element])
    return MXTensor(**planes)
