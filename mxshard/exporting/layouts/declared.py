"""The layouts that a checkpoint's `quantization_config` declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from mxshard.exporting.layouts.compressed_tensors import FLOATS, CompressedLayout
from mxshard.exporting.layouts.four_bits import ModelOptLayout, MXFP4Layout, NVFP4Layout
from mxshard.exporting.layouts.fp8_block import BlockLayout, CompressedBlockLayout
from mxshard.exporting.layouts.gpt_oss import GptOssLayout
from mxshard.exporting.layouts.layout import Layout
from mxshard.exporting.layouts.mxfp8 import MXFP8ForTransformers, MXFP8Layout

_COMPRESSED = CompressedLayout, CompressedBlockLayout, MXFP4Layout, NVFP4Layout


def layouts_declared_by(config: Mapping[str, Any] | None) -> list[type[Layout]]:
    """Refuses any others."""
    if not config:  # ModelOpt may keep its config in a file of its own, and its names are like no other's
        return [ModelOptLayout]
    method = config.get("quant_method")
    method = getattr(method, "value", method)
    if method == "compressed-tensors":
        for key in ("transform_config", "sparsity_config"):
            if config.get(key):
                _refuse(f"compressed-tensors with a {key}")
        schemes = (group["weights"] for group in (config.get("config_groups") or {}).values() if group.get("weights"))
        return list(dict.fromkeys(map(_compressed_layout, schemes)))
    if method in ("fp8", "mxfp8"):
        block = tuple(config.get("weight_block_size") or (MXFP8Layout.block if method == "mxfp8" else ()))
        if block not in (BlockLayout.block, MXFP8Layout.block):
            _refuse(f"{method} with weight_block_size {config.get('weight_block_size')}")
        return [BlockLayout] if block == BlockLayout.block else [MXFP8Layout, MXFP8ForTransformers]
    if algorithm := config.get("quantization", config).get("quant_algo"):
        if algorithm not in ("NVFP4", "W4A16_NVFP4"):
            _refuse(f"ModelOpt's {algorithm}")
        return [ModelOptLayout]
    if method != "mxfp4":
        _refuse(str(method))
    return [GptOssLayout]


def _compressed_layout(weights: Mapping[str, Any]) -> type[Layout]:
    for layout in _COMPRESSED:
        needed = {key: value for key, value in (FLOATS | layout.scheme).items() if key != "scale_dtype"}
        if all(weights.get(key) == value for key, value in needed.items()):
            return layout
    _refuse(f"compressed-tensors' {weights.get('type')}{weights.get('num_bits')} by {weights.get('strategy')}")


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"the checkpoint is quantized as {what}, and mxshard keeps only MXFP8, block FP8, NVFP4 and MXFP4; load the "
        "16-bit model that it was made from"
    )
