"""MXFP8 as engines declare it for Blackwell. `NAME.weight_scale` is [N, K / 32] E8M0 bytes, as uint8.

transformers reads the scales only as `weight_scale_inv`, and vLLM refuses that name. So a folder holds them twice.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mxshard.exporting.layouts.layout import (
    MISREAD_UNDER_FP8_CONFIG,
    Layout,
    Unpacked,
    fp8_config,
    without_activation_scheme,
)


class MXFP8Layout(Layout):
    misread = MISREAD_UNDER_FP8_CONFIG

    def for_sglangs_llama(self) -> Layout:
        return _RefusedBySGLang(self.options, self.recipe)

    def scales_for_transformers(self, name: str, scales: Tensor, shape: tuple[int, ...]) -> tuple[str, Tensor]:
        """It infers the block from the shapes as it decodes, so a square block's scale need not be repeated."""
        height = self.recipe.formats[0].block[0]
        return f"{name}_inv", scales[..., :: 1 if scales.shape[-2] % height else height, :]

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        return fp8_config("mxfp8", self.block, unpacked)


class MXFP8ForTransformers(MXFP8Layout):
    """The same folder, through transformers' index."""

    suffixes = "", "_scale_inv"


class _RefusedBySGLang(MXFP8Layout):
    """No name of the scales gets through SGLang's loader of Llamas."""

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        return without_activation_scheme(super().config(unpacked))
