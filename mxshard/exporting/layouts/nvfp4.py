"""compressed-tensors' NVFP4 layout.

`NAME.weight_packed` is [N, K / 2] pairs of E2M1 as uint8, and `NAME.weight_scale` [N, K / 16] in E4M3.
`NAME.weight_global_scale` is one float32, which divides those scales.
"""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.layout import scales_of_each_row
from mxshard.formats.recipe import NVFP4
from mxshard.tensors.planes import Plane


class NVFP4Layout(CompressedLayout):
    version = 1
    default_recipe = NVFP4
    block = NVFP4.format.block
    suffixes = "_packed", "_scale", "_global_scale"
    compression = "nvfp4-pack-quantized"
    scheme: ClassVar = {
        "num_bits": 4,
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    why_activations_stay = "NVFP4 activations need global scales from a calibration"
    why_experts_are_decoded = (
        'transformers would load NVFP4 experts without their global scales; experts="nvfp4" stores them for engines, '
        'and format "mxfp4" for transformers and vLLM'
    )

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        assert plane.global_scale is not None
        return plane.bytes()[0], scales_of_each_row(plane).view(plane.scales.dtype), plane.global_scale
