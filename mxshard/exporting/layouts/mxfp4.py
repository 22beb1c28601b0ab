"""compressed-tensors' MXFP4 layout.

`NAME.weight_packed` is [N, K / 2] pairs of E2M1, and `NAME.weight_scale` [N, K / 32] E8M0 bytes, both as uint8.
"""

from __future__ import annotations

from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.layout import scales_of_each_row
from mxshard.formats.recipe import MXFP4
from mxshard.tensors.planes import Plane


class MXFP4Layout(CompressedLayout):
    version = 1
    default_recipe = MXFP4
    suffixes = "_packed", "_scale"
    compression = "mxfp4-pack-quantized"
    scheme = 4, "group", "torch.uint8"
    why_experts_are_decoded = None

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        return plane.bytes()[0], scales_of_each_row(plane)
