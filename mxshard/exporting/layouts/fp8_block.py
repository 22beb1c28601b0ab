"""Block FP8. `NAME.weight_scale_inv` is [N / 128, K / 128] powers of two in float32, which multiply the elements."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mxshard.exporting.layouts.layout import MISREAD_UNDER_FP8_CONFIG, Layout, Unpacked, fp8_config
from mxshard.tensors.block_fp8 import SIDE, to_blocks
from mxshard.tensors.planes import Plane


class BlockLayout(Layout):
    version = 1
    misread = MISREAD_UNDER_FP8_CONFIG
    block = SIDE, SIDE
    scale_bytes = 4
    suffixes = "", "_scale_inv"
    changes_values = True

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = to_blocks(plane, changed)
        return codes.view(plane.data.dtype), scales

    def why_the_shape_does_not_fit(self, shape: tuple[int, ...]) -> str | None:
        """transformers infers the block from the shapes, and would misread a ragged one in silence."""
        if shape[-2] % SIDE or shape[-1] % SIDE:
            return f'its sides are not multiples of {SIDE}; format "mxfp8" needs only rows that are multiples of 32'
        return None

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        return fp8_config("fp8", self.block, unpacked)
