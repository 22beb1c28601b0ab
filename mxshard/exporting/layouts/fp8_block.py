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
from mxshard.formats.format import E4M3, E8M0
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import INPUTS, Recipe
from mxshard.tensors.block_fp8 import SIDE, from_blocks, to_blocks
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
        check_scales(entries, 1, [(*codes.shape[:-2], *(ceil_div(side, SIDE) for side in codes.shape[-2:]))])
        return from_blocks(codes, (scales.view(E8M0) if scales.itemsize == 1 else scales).float())

    def why_the_shape_does_not_fit(self, shape: tuple[int, ...]) -> str | None:
        """transformers infers the block from the shapes, and would misread a ragged one in silence."""
        if shape[-2] % SIDE or shape[-1] % SIDE:
            return f'its sides are not multiples of {SIDE}; format "mxfp8" needs only rows that are multiples of 32'
        return None

    def for_sglangs_llama(self) -> Layout:
        return CompressedBlockLayout(self.options._replace(dynamic_activations=False), self.recipe)

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        config = fp8_config("fp8", self.block, unpacked)
        if self.options.has_float_scales:  # engines would read only their exponents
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
        self._scale_dtype = torch.float32 if options.has_float_scales else torch.bfloat16
        self.scale_bytes = self._scale_dtype.itemsize

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = super().encode(plane, changed)
        return codes, scales.to(self._scale_dtype)

    def activations(self) -> dict[str, Any]:
        """Without them, engines have no FP8 kernel for blocks."""
        return FLOATS | {"num_bits": 8, "strategy": "group", "group_size": SIDE, "dynamic": True}
