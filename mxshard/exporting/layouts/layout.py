"""What every layout of an export answers."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT
from mxshard.formats.recipe import Recipe
from mxshard.tensors.planes import Plane
from mxshard.tensors.scale_layouts import repeat_square

DEFAULT_FORMAT = "compressed-tensors"
EXPERTS = "decoded", "mxfp8"
MISREAD_UNDER_FP8_CONFIG = ".scale", ".qscale_weight"


class LayoutOptions(NamedTuple):
    dynamic_activations: bool = False
    experts: str | None = None
    format: str = DEFAULT_FORMAT


class Unpacked(NamedTuple):
    """What is not stored in 8 bits. A loader takes any other linear layer to be."""

    linear_layers: list[str]
    stacks_of_experts: list[str]  # the modules in which engines keep them
    absent_heads: list[str] | None  # which another Auto class may put on the same weights; None outside transformers
    has_weights_in_buffers: bool


class Layout(abc.ABC):
    """How a linear weight [N, K] is stored in 8 bits: `NAME.weight` in E4M3, and scales. Here they are MXFP8's.

    Attributes:
        version: That of a folder in this layout.
        block: The rows and columns that share a stored scale.
        scale_suffix: What follows `NAME.weight` in the name of the scales.
        why_experts_are_decoded: If they are by default.
        changes_values: Whether `encode` may.
        misread: Parts of a name that make transformers take a tensor for scales, unless the model has that very name.
    """

    version: ClassVar[int]
    block: ClassVar[tuple[int, int]] = (1, ROW_BLOCK)
    scale_bytes: ClassVar[int] = 1
    scale_suffix: ClassVar[str] = "_scale"
    why_experts_are_decoded: ClassVar[str | None] = None
    changes_values: ClassVar[bool] = False
    misread: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: LayoutOptions, recipe: Recipe) -> None:
        self.options, self.recipe = options, recipe

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, as bytes, and the scales. The count of values that change is added to `changed`."""
        codes, scales = plane.bytes()
        return codes, repeat_square(scales, "rowwise", plane.shape[-2]) if plane.kind == "square" else scales

    def why_the_shape_does_not_fit(self, shape: tuple[int, ...]) -> str | None:
        return f"its rows are not a multiple of {ROW_BLOCK} long" if shape[-1] % ROW_BLOCK else None

    def scales_for_transformers(self, name: str, scales: Tensor) -> tuple[str, Tensor] | None:
        """The entry that transformers needs in place of this one, if it cannot read what engines read."""
        return None

    @abc.abstractmethod
    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        """The `quantization_config`."""


def why_the_recipe_does_not_fit(recipe: Recipe) -> str | None:
    """Of several planes, the first is that of the forward pass, and the one that is exported."""
    if recipe.planes[0] == "colwise":
        return "the layout has no colwise blocks"
    return None if recipe.element == ROW_FORMAT.element else "the layout has no E5M2"


def fp8_config(method: str, block: tuple[int, int], unpacked: Unpacked) -> dict[str, Any]:
    """The form that block FP8 and MXFP8 share. transformers reads the first list, and engines the second."""
    left_out = [*unpacked.linear_layers, *unpacked.stacks_of_experts]
    return {
        "quant_method": method,
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "scale_fmt": "ue8m0",
        "dequantize": True,  # for transformers, whose own FP8 layers need kernels from the hub and fit few models
        "modules_to_not_convert": left_out,
        "ignored_layers": left_out,
    }
