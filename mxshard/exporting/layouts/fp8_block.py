"""Block FP8. `NAME.weight_scale_inv` is [N / 128, K / 128] in float32, and multiplies the elements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import FLOATS, CompressedLayout
from mxshard.exporting.layouts.layout import (
    MISREAD_UNDER_FP8_CONFIG,
    Layout,
    LayoutOptions,
    Unpacked,
    check_scales,
    fp8_config,
)
from mxshard.formats.format import BLOCK_FP8, E4M3, E8M0
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import INPUTS, Recipe
from mxshard.tensors.block_fp8 import REPEATS, SIDE, from_blocks, repeated_scales, to_blocks
from mxshard.tensors.planes import Plane


class BlockLayout(Layout):
    misread = MISREAD_UNDER_FP8_CONFIG
    block = SIDE, SIDE
    scale_bytes = 4
    suffixes = "", "_scale_inv"
    dtypes: ClassVar[tuple[tuple[torch.dtype, ...], ...]] = (E4M3,), (*INPUTS, torch.uint8, E8M0)
    changes_values = True

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = to_blocks(plane, changed)
        return codes.view(plane.data.dtype), scales

    @classmethod
    def decode(cls, entries: Mapping[str, Tensor]) -> Plane:
        codes, scales = entries.values()
        wide = (scales.view(E8M0) if scales.itemsize == 1 else scales).float()
        if scales.shape == BLOCK_FP8.scale_shape(codes.shape):  # as transformers' own copy may be
            plane = from_blocks(codes, wide[..., ::REPEATS, ::REPEATS])
            if torch.equal(plane.scales, wide):
                return plane
        check_scales(entries, 1, [(*codes.shape[:-2], *(ceil_div(side, SIDE) for side in codes.shape[-2:]))])
        return from_blocks(codes, wide)

    def why_the_shape_does_not_fit(self, shape: tuple[int, ...], has_own_scales: bool) -> str | None:
        """Engines refuse many ragged weights, so only those of a checkpoint are kept."""
        multiple = SIDE // REPEATS if has_own_scales else SIDE
        if shape[-2] % multiple or shape[-1] % multiple:
            return f'its sides are not multiples of {SIDE}; format "mxfp8" needs only rows that are multiples of 32'
        return None

    def scales_for_transformers(self, name: str, scales: Tensor, shape: tuple[int, ...]) -> tuple[str, Tensor] | None:
        """It infers the block from the shapes, and would misread a ragged one. So it gets smaller blocks."""
        return (name, repeated_scales(scales, shape)) if shape[-2] % SIDE or shape[-1] % SIDE else None

    def for_sglangs_llama(self) -> Layout:
        return CompressedBlockLayout(self.options._replace(dynamic_activations=False), self.recipe)

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        config = fp8_config("fp8", self.block, unpacked)
        if self.options.with_float_scales:  # engines would read only their exponents
            del config["scale_fmt"]
        return config


class CompressedBlockLayout(CompressedLayout, BlockLayout):
    """The same blocks, as compressed-tensors declares them. The scales are `NAME.weight_scale`."""

    version = 2
    suffixes = "", "_scale"
    dtypes = (E4M3,), INPUTS
    compression = "float-quantized"
    scheme: ClassVar = {"num_bits": 8, "strategy": "block", "block_structure": [SIDE, SIDE]}

    def __init__(self, options: LayoutOptions, recipe: Recipe) -> None:
        """BF16 holds each power of two. transformers 5.17 may decode a weight to the dtype of its scales."""
        super().__init__(options, recipe)
        self._scale_dtype = torch.float32 if options.with_float_scales else torch.bfloat16
        self.scale_bytes = self._scale_dtype.itemsize

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = super().encode(plane, changed)
        return codes, scales.to(self._scale_dtype)

    def why_the_shape_does_not_fit(self, shape: tuple[int, ...], has_own_scales: bool) -> str | None:
        """Here transformers takes the block from the config, and may be given no other scales."""
        return super().why_the_shape_does_not_fit(shape, has_own_scales=False)

    def activations(self) -> dict[str, Any]:
        """Without them, engines have no FP8 kernel for blocks."""
        return FLOATS | {"num_bits": 8, "strategy": "group", "group_size": SIDE, "dynamic": True}
