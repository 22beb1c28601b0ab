"""compressed-tensors' MXFP8 layout. `NAME.weight_scale` is [N, K / 32] E8M0 bytes, as uint8."""

from __future__ import annotations

import re
from typing import Any

from mxshard.exporting.layouts.layout import Layout, Unpacked
from mxshard.formats.format import ROW_BLOCK

_FORMAT = "mxfp8-quantized"


class CompressedLayout(Layout):
    version = 1
    why_experts_are_decoded = 'transformers cannot load experts in this format; "fp8-block" and "mxfp8" hold them'

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        blocks = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": ROW_BLOCK, "symmetric": True}
        weights = blocks | {"dynamic": False, "scale_dtype": "torch.uint8"}
        activations = weights | {"dynamic": True} if self.options.dynamic_activations else None
        group = {"targets": ["Linear"], "format": _FORMAT, "weights": weights, "input_activations": activations}
        config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "format": _FORMAT,
            "quantization_status": "compressed",
            "ignore": [*unpacked.linear_layers, *map(_each_expert_in, unpacked.stacks_of_experts)],
            "config_groups": {"group_0": group},
        }
        if unpacked.absent_heads is not None:
            config["ignore"] += unpacked.absent_heads
            # Otherwise only the model's `forward` decodes, and `generate` may call a part first. But decoding on load
            # leaves activations uncast, and raises for a buffer that is named "weight".
            config["dequantize"] = not (self.options.dynamic_activations or unpacked.has_weights_in_buffers)
        return config


def _each_expert_in(module: str) -> str:
    """Engines ask for one expert's layers by name, and rename what comes before the layer's number."""
    from_the_number = re.sub(r"^.*?\.(?=\d+\.)", "", module)
    return rf"re:(.*\.)?{re.escape(from_the_number)}(\..*)?$"
