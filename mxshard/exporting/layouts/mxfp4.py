"""compressed-tensors' MXFP4 layout.

`NAME.weight_packed` is [N, K / 2] pairs of E2M1, and `NAME.weight_scale` [N, K / 32] E8M0 bytes, both as uint8.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.layout import Unpacked, scales_of_each_row
from mxshard.formats.recipe import MXFP4
from mxshard.tensors.planes import Plane


class MXFP4Layout(CompressedLayout):
    version = 1
    default_recipe = MXFP4
    suffixes = "_packed", "_scale"
    compression = "mxfp4-pack-quantized"
    scheme = CompressedLayout.scheme | {"num_bits": 4}
    why_experts_are_decoded = None

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        return plane.bytes()[0], scales_of_each_row(plane)

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        config = super().config(unpacked)
        if not unpacked.has_all_experts:
            # SGLang would skip the experts' `weight_packed`, and serve zeros. Only its layer has this class, and it
            # raises for this scheme.
            config["config_groups"]["sglang_cannot_load_these_experts"] = CompressedLayout.group("FusedMoE")
        return config
