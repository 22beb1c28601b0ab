"""compressed-tensors' MXFP8 layout. `NAME.weight_scale` is [N, K / 32] E8M0 bytes, as uint8."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from mxshard.exporting.layouts.layout import Layout, Unpacked


class CompressedLayout(Layout):
    """Those of four bits derive from it.

    Attributes:
        compression: compressed-tensors' name for the layout.
        scheme: The config's `num_bits`, `strategy` and `scale_dtype`.
    """

    version = 1
    compression: ClassVar[str] = "mxfp8-quantized"
    scheme: ClassVar[tuple[int, str, str]] = 8, "group", "torch.uint8"
    why_experts_are_decoded: ClassVar[str | None] = (
        'transformers cannot load experts in this format; "fp8-block" and "mxfp8" hold them'
    )

    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        groups = {"group_0": self._group("Linear", self.options.dynamic_activations)}
        if self.recipe.format.has_four_bits and unpacked.has_all_converted_weights:
            # transformers converts weights by the group whose pattern says "experts". If that has four bits it drops
            # those that are not packed, and if eight it passes them on. This one matches no layer.
            groups["group_1"] = CompressedLayout._group("re:^experts_are_in_bf16$", False)
        config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "format": self.compression,
            "quantization_status": "compressed",
            "ignore": [*unpacked.linear_layers, *map(_each_expert_in, unpacked.stacks_of_experts)],
            "config_groups": groups,
        }
        if unpacked.absent_heads is not None:
            config["ignore"] += unpacked.absent_heads
            # Otherwise only the model's `forward` decodes, and `generate` may call a part first. But decoding on load
            # leaves activations uncast, and raises for a buffer that is named "weight".
            config["dequantize"] = not (self.options.dynamic_activations or unpacked.has_weights_in_buffers)
        return config

    @classmethod
    def _group(cls, target: str, casts_activations: bool) -> dict[str, Any]:
        bits, strategy, scale_dtype = cls.scheme
        blocks = {
            "num_bits": bits,
            "type": "float",
            "strategy": strategy,
            "group_size": cls.block[1],
            "symmetric": True,
        }
        weights = blocks | {"dynamic": False, "scale_dtype": scale_dtype}
        activations = weights | {"dynamic": True} if casts_activations else None
        return {"targets": [target], "format": cls.compression, "weights": weights, "input_activations": activations}


def _each_expert_in(module: str) -> str:
    """Engines ask for one expert's layers by name, and rename what comes before the layer's number."""
    from_the_number = re.sub(r"^.*?\.(?=\d+\.)", "", module)
    return rf"re:(.*\.)?{re.escape(from_the_number)}(\..*)?$"
