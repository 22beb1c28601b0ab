"""What every layout of a checkpoint answers, to an export and to a load."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mxshard.formats.format import E4M3, E8M0, ROW_BLOCK, ROW_FORMAT, SQUARE_FORMAT, Format
from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.tensors.planes import Plane
from mxshard.tensors.scale_layouts import repeat_square

DEFAULT_FORMAT = "compressed-tensors"
EXPERTS = "decoded", "mxfp8", "nvfp4", "mxfp4"
MISREAD_UNDER_FP8_CONFIG = ".scale", ".qscale_weight"


class LayoutOptions(NamedTuple):
    dynamic_activations: bool = False
    experts: str | None = None
    format: str = DEFAULT_FORMAT
    with_float_scales: tuple[str, ...] = ()  # the weights that a checkpoint gave scales that are no powers of two


class Unpacked(NamedTuple):
    """What is not stored quantized. A loader takes any other linear layer to be."""

    linear_layers: list[str]
    whole_modules: list[str]  # stacks of experts, and towers: engines have their own names for what is inside
    absent_heads: list[str] | None  # which another Auto class may put on the same weights; None outside transformers
    has_weights_in_buffers: bool
    has_all_converted_weights: bool  # there are some that transformers converts as it loads, and none is quantized
    has_all_experts: bool  # none is quantized


class Layout(abc.ABC):
    """How a linear weight [N, K] is stored quantized: as codes, and scales. Here they are MXFP8's.

    Attributes:
        version: That of a folder in this layout.
        default_recipe: For a source that trains with none that fits. Any other must have its element and its scale.
        block: The rows and columns that share a stored scale.
        suffixes: What follows `NAME.weight` in the name of each tensor that `encode` gives.
        dtypes: For each of those, the dtypes that `decode` takes.
        why_activations_stay: If `dynamic_activations` is refused.
        why_experts_are_decoded: If they are by default.
        changes_values: Whether `encode` may.
        misread: Parts of a name that make transformers take a tensor for scales, unless the model has that very name.
    """

    version: ClassVar[int] = 1
    default_recipe: ClassVar[Recipe] = SQUARE
    block: ClassVar[tuple[int, int]] = (1, ROW_BLOCK)
    scale_bytes: int = 1
    suffixes: ClassVar[tuple[str, ...]] = "", "_scale"
    dtypes: ClassVar[tuple[tuple[torch.dtype, ...], ...]] = (E4M3,), (torch.uint8, E8M0)
    why_activations_stay: ClassVar[str | None] = None
    why_experts_are_decoded: ClassVar[str | None] = None
    changes_values: ClassVar[bool] = False
    misread: ClassVar[tuple[str, ...]] = ()

    def __init__(self, options: LayoutOptions, recipe: Recipe) -> None:
        self.options, self.recipe = options, recipe

    def encode(self, plane: Plane, changed: Tensor) -> tuple[Tensor, ...]:
        """The codes, the scales, and any global scales. The count of values that change is added to `changed`."""
        return plane.data, scales_of_each_row(plane)

    @classmethod
    def decode(cls, entries: Mapping[str, Tensor]) -> Plane:
        """The inverse of `encode`, for a matrix or a stack. The entries are in the order of `suffixes`."""
        codes, scales = entries.values()
        is_square = scales.shape == SQUARE_FORMAT.scale_shape(codes.shape)  # as transformers' own copy may be
        return checked_plane(entries, SQUARE_FORMAT if is_square else ROW_FORMAT)

    def why_the_shape_does_not_fit(self, shape: tuple[int, ...], has_own_scales: bool) -> str | None:
        """`has_own_scales` if it is one matrix of `with_float_scales`."""
        return f"its rows are not a multiple of {self.block[1]} long" if shape[-1] % self.block[1] else None

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Of the entries of one weight."""
        format, rows, cols = self.recipe.format, math.prod(shape[:-1]), shape[-1]
        scales = ceil_div(rows, self.block[0]) * ceil_div(cols, self.block[1]) * self.scale_bytes
        return rows * format.row_bytes(cols) + scales + 4 * format.has_global_scale

    def for_sglangs_llama(self) -> Layout:
        """The layout of a model that SGLang loads as a Llama. That loader skips every `weight_scale_inv` in silence."""
        return self

    def scales_for_transformers(self, name: str, scales: Tensor, shape: tuple[int, ...]) -> tuple[str, Tensor] | None:
        """The entry that transformers needs in place of this one, if it cannot read what engines read.

        `shape` is the weight's.
        """
        return None

    @abc.abstractmethod
    def config(self, unpacked: Unpacked) -> dict[str, Any]:
        """The `quantization_config`."""

    def for_transformers_alone(self, config: dict[str, Any]) -> dict[str, Any]:
        """A `quantization_config` that means the same to transformers, and that engines refuse."""
        return without_activation_scheme(config) | {"quant_method": "fp8"}


def check_scales(entries: Mapping[str, Tensor], index: int, shapes: Sequence[tuple[int, ...]]) -> None:
    """Refuses an entry that has none of `shapes`. The first entry is the codes."""
    (of_codes, codes), (name, scales) = (list(entries.items())[each] for each in (0, index))
    if scales.shape not in shapes:
        raise ValueError(
            f"{name} has shape {tuple(scales.shape)}, and {of_codes} of shape {tuple(codes.shape)} needs {shapes[0]}; "
            "get a sound copy of the checkpoint"
        )


def checked_plane(entries: Mapping[str, Tensor], format: Format) -> Plane:
    """From the codes, compact scales and any global scales."""
    codes, scales, *global_scales = entries.values()
    check_scales(entries, 1, [format.scale_shape(format.value_shape(codes.shape, False))])
    global_scale = None
    if global_scales:
        stack = tuple(codes.shape[:-2])
        check_scales(entries, 2, [stack, (*stack, 1)])
        global_scale = global_scales[0].float().view(stack)
        if (global_scale < 0).any():  # a plane would take it for a factor
            raise ValueError(f"{list(entries)[2]} is negative; get a sound copy of the checkpoint")
    return Plane.of_bytes(codes, scales, format, global_scale)


def scales_of_each_row(plane: Plane) -> Tensor:
    """As bytes. Those of square blocks are repeated."""
    scales, height = plane.bytes()[1], plane.format.block[0]
    return scales if height == 1 else repeat_square(scales, "rowwise", plane.shape[-2], height)


def why_the_recipe_does_not_fit(recipe: Recipe) -> str | None:
    """Of several planes, the first is that of the forward pass, and the one that is exported."""
    if recipe.planes[0] == "colwise":
        return "the layout has no colwise blocks"
    return "the layout has no E5M2" if recipe.element == torch.float8_e5m2 else None


def without_activation_scheme(config: dict[str, Any]) -> dict[str, Any]:
    """SGLang needs that key, as vLLM does under "fp8". transformers has a default for it."""
    return {key: value for key, value in config.items() if key != "activation_scheme"}


def fp8_config(method: str, block: tuple[int, int], unpacked: Unpacked) -> dict[str, Any]:
    """The form that block FP8 and MXFP8 share. transformers reads the first list, and engines the second."""
    left_out = [*unpacked.linear_layers, *unpacked.whole_modules]
    return {
        "quant_method": method,
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "scale_fmt": "ue8m0",
        "dequantize": True,  # for transformers, whose own FP8 layers need kernels from the hub and fit few models
        "modules_to_not_convert": left_out,
        "ignored_layers": left_out,
    }
