"""Whole MXFP8 tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from mxshard import ops
from mxshard.checks import check_dtype, check_recipe, check_sides, check_tensor
from mxshard.layout import scale_shape
from mxshard.recipe import BLOCKS, DEFAULT, ELEMENTS, Recipe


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

    def _check(self) -> None:
        if self.kind not in BLOCKS:
            raise ValueError(f"kind must be one of {tuple(BLOCKS)}; got {self.kind!r}")
        check_tensor("data", self.data, ELEMENTS, meta=True)
        check_sides("data", self.data.shape)
        check_tensor("scales", self.scales, (torch.float8_e8m0fnu,), self.data.device, meta=True)
        if self.scales.shape != (shape := scale_shape(self.data.shape, BLOCKS[self.kind])):
            raise ValueError(f"scales has shape {tuple(self.scales.shape)}; pass the compact scales, of shape {shape}")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each element times its scale, rounded once to `dtype`."""
        self._check()
        check_dtype("the result", dtype)
        return ops.dequantize(
            self.data.view(torch.uint8), self.scales.view(torch.uint8), self.kind, self.data.dtype, dtype
        )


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
        """Decodes the plane of the forward pass: square, or else rowwise, or else colwise."""
        plane = self.square or self.rowwise or self.colwise
        if plane is None:
            raise ValueError("this MXTensor holds no plane; make one with mxshard.quantize")
        return plane.dequantize(dtype)


def quantize(x: Tensor, recipe: Recipe = DEFAULT) -> MXTensor:
    """Casts a contiguous FP32, BF16 or FP16 matrix, or a stack of matrices, to MXFP8 in one pass."""
    check_tensor("x", x, meta=True)
    check_sides("x", x.shape)
    check_recipe(recipe)
    outputs = ops.quantize(x, ",".join(recipe.planes), recipe.element, recipe.rounding, recipe.round_through)
    planes = {
        name: Plane(outputs[2 * i].view(recipe.element), outputs[2 * i + 1].view(torch.float8_e8m0fnu), name)
        for i, name in enumerate(recipe.planes)
    }
    return MXTensor(**planes)
