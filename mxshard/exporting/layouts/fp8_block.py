"""Block FP8. `NAME.weight_scale_inv` is [N / 128, K / 128] powers of two in float32, which multiply the elements."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import FLOATS, CompressedLayout
from mxshard.exporting.layouts.layout import MISREAD_UNDER_FP8_CONFIG, Layout, Unpacked, fp8_config
from mxshard.tensors.block_fp8 import SIDE, to_blocks
from mxshard.tensors.planes import Plane


class BlockLayout(Layout):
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

    def for_sglangs_llama(self) -> Layout:
        return _CompressedBlockLayout(self.options._replace(dynamic_activations=False), self.recipe)

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        return fp8_config("fp8", self.block, unpacked)


class _CompressedBlockLayout(CompressedLayout, BlockLayout):
    """The same blocks, as compressed-tensors declares them. The scales are `NAME.weight_scale`, in BF16."""

    version = 2
    scale_bytes = 2
    suffixes = "", "_scale"
    compression = "float-quantized"
    scheme: ClassVar = {"num_bits": 8, "strategy": "block", "block_structure": [SIDE, SIDE]}

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
        """BF16 holds each power of two. transformers 5.17 may decode a weight to the dtype of its scales."""
        codes, scales = super().encode(plane, changed)
        return codes, scales.bfloat16()

    def activations(self) -> dict[str, Any]:
        """Without them, engines have no FP8 kernel for blocks."""
        return FLOATS | {"num_bits": 8, "strategy": "group", "group_size": SIDE, "dynamic": True}
