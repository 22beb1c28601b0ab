"""compressed-tensors' MXFP8 layout. `NAME.weight_scale` is [N, K / 32] E8M0 bytes, as uint8."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from mxshard.exporting.layouts.layout import Layout, Unpacked

FLOATS = {"type": "float", "symmetric": True}
UINT8 = "torch.uint8"


class CompressedLayout(Layout):
    """Those of four bits derive from it, and one of block FP8.

    Attributes:
        compression: compressed-tensors' name for the layout.
        scheme: What the config says of a weight.
    """

    compression: ClassVar[str] = "mxfp8-quantized"
    scheme: ClassVar[dict[str, Any]] = {"num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": UINT8}
    why_experts_are_decoded: ClassVar[str | None] = (
        'transformers cannot load experts in this format; "fp8-block" and "mxfp8" hold them'
    )

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        groups = {"group_0": self.group("Linear", self.activations())}
        if self.recipe.format.has_four_bits and unpacked.has_all_converted_weights:
            # transformers converts weights by the group whose pattern says "experts". If that has four bits it drops
            # those that are not packed, and if eight it passes them on. This one matches no layer.
            groups["group_1"] = CompressedLayout.group("re:^experts_are_in_bf16$")
        config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "format": self.compression,
            "quantization_status": "compressed",
            "ignore": [*unpacked.linear_layers, *map(_everything_in, unpacked.whole_modules)],
            "config_groups": groups,
        }
        if unpacked.absent_heads is not None:
            config["ignore"] += unpacked.absent_heads
            # Otherwise only the model's `forward` decodes, and `generate` may call a part first. But decoding on load
            # leaves activations uncast, and raises for a buffer that is named "weight".
            config["dequantize"] = not (self.options.dynamic_activations or unpacked.has_weights_in_buffers)
        return config

    def for_transformers_alone(self, config: dict[str, Any]) -> dict[str, Any]:
        """Engines need `weights` in every group."""
        groups = config["config_groups"] | {"only_for_transformers": {"targets": ["re:^no_layer$"]}}
        return config | {"config_groups": groups}

    def activations(self) -> dict[str, Any] | None:
        return FLOATS | self.scheme | {"dynamic": True} if self.options.dynamic_activations else None

    @classmethod
    def group(cls, target: str, activations: dict[str, Any] | None = None) -> dict[str, Any]:
        weights = FLOATS | cls.scheme | {"dynamic": False}
        return {"targets": [target], "format": cls.compression, "weights": weights, "input_activations": activations}


def _everything_in(module: str) -> str:
    """Engines ask for each layer inside it by name, and rename what comes before the layer's number."""
    from_the_number = re.sub(r"^.*?\.(?=\d+\.)", "", module)
    return rf"re:(.*\.)?{re.escape(from_the_number)}(\..*)?$"
