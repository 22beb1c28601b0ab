"""gpt-oss's own MXFP4, which holds only stacks of experts. Their blocks lie along the inputs.

For a stack [E, K, N], `NAME_blocks` is [E, N, K / 32, 16] pairs of E2M1 and `NAME_scales` is [E, N, K / 32] E8M0 bytes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mxshard.exporting.layouts.four_bits import MXFP4Layout
from mxshard.exporting.layouts.layout import Unpacked
from mxshard.formats.format import ROW_BLOCK
from mxshard.tensors.planes import Plane

_PAIRS = ROW_BLOCK // 2  # in a block


class GptOssLayout(MXFP4Layout):
    suffixes = "_blocks", "_scales"

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        """`plane` is that of the transpose."""
        pairs, scales = super().encode(plane, changed)
        return pairs.unflatten(-1, (-1, _PAIRS)), scales

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        """Otherwise transformers runs kernels from the hub, which cannot train."""
        return {"quant_method": "mxfp4", "modules_to_not_convert": unpacked.linear_layers, "dequantize": True}

    @classmethod
    def decode(cls, entries: Mapping[str, Tensor]) -> Plane:
        name, blocks = next(iter(entries.items()))
        if blocks.dim() != 4 or blocks.shape[-1] != _PAIRS:
            raise ValueError(
                f"{name} has shape {tuple(blocks.shape)}, and not [experts, outputs, blocks, {_PAIRS}]; get a sound "
                "copy of the checkpoint"
            )
        return super().decode({**entries, name: blocks.flatten(-2)}).transposed()
