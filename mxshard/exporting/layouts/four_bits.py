"""compressed-tensors' layouts of four bits. `NAME.weight_packed` is [N, K / 2] pairs of E2M1, as uint8."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.layout import Unpacked, checked_plane, scales_of_each_row
from mxshard.formats.format import E4M3, E8M0
from mxshard.formats.recipe import MXFP4, NVFP4
from mxshard.tensors.planes import Plane
from mxshard.tensors.reference import as_divisor


class MXFP4Layout(CompressedLayout):
    """`NAME.weight_scale` is [N, K / 32] E8M0 bytes, as uint8."""

    default_recipe = MXFP4
    suffixes = "_packed", "_scale"
    dtypes = (torch.uint8,), (torch.uint8, E8M0)
    compression = "mxfp4-pack-quantized"
    scheme = CompressedLayout.scheme | {"num_bits": 4}
    why_experts_are_decoded = None

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        return plane.bytes()[0], scales_of_each_row(plane)

    @classmethod
    def decode(cls, entries: Mapping[str, Tensor]) -> Plane:
        return checked_plane(entries, MXFP4.format)

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        config = super().config(unpacked)
        if not unpacked.has_all_experts:
            # SGLang would skip the experts' `weight_packed`, and serve zeros. Only its layer has this class, and it
            # raises for this scheme.
            config["config_groups"]["sglang_cannot_load_these_experts"] = CompressedLayout.group("FusedMoE")
        return config


class NVFP4Layout(CompressedLayout):
    """`NAME.weight_scale` is [N, K / 16] in E4M3. `NAME.weight_global_scale` is one float32, which divides those."""

    default_recipe = NVFP4
    block = NVFP4.format.block
    suffixes = "_packed", "_scale", "_global_scale"
    dtypes = (torch.uint8,), (E4M3,), (torch.float32, torch.bfloat16)
    compression = "nvfp4-pack-quantized"
    scheme: ClassVar = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": str(NVFP4.scale)}
    why_activations_stay = "NVFP4 activations need global scales from a calibration"
    why_experts_are_decoded = (
        'transformers would load NVFP4 experts without their global scales; experts="nvfp4" stores them for engines, '
        'and format "mxfp4" for transformers and vLLM'
    )

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        assert plane.global_scale is not None
        return plane.bytes()[0], scales_of_each_row(plane).view(plane.scales.dtype), as_divisor(plane.global_scale)

    @classmethod
    def decode(cls, entries: Mapping[str, Tensor]) -> Plane:
        return checked_plane(entries, NVFP4.format)


class ModelOptLayout(NVFP4Layout):
    """It is only loaded. The pairs are `NAME.weight`, and `NAME.weight_scale_2` multiplies the scales."""

    suffixes = "", "_scale", "_scale_2"

    @classmethod
    def decode(cls, entries: Mapping[str, Tensor]) -> Plane:
        plane = super().decode(entries)
        assert plane.global_scale is not None
        # A factor of zero gives zeros, as a division by infinity does.
        return dataclasses.replace(plane, global_scale=(-plane.global_scale).where(plane.global_scale != 0, math.inf))
