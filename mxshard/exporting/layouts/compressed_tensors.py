"""compressed-tensors' MXFP8 layout: which weights it can hold, their entries, and the config that declares them.

A linear weight [N, K] is `NAME.weight` in E4M3, and `NAME.weight_scale`: [N, K / 32] E8M0 bytes as uint8.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.exporting.models.architecture import Architecture, Route, Tensors
from mxshard.exporting.report import ExportReport
from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT
from mxshard.formats.recipe import Recipe
from mxshard.tensors.planes import Plane
from mxshard.tensors.scale_layouts import repeat_square

FORMAT = "mxfp8-quantized"
EXPERTS = "decoded", "mxfp8"

_EXPERTS_DECODED = 'transformers cannot load experts as MXFP8; for an engine that can, ask for experts as "mxfp8"'
_FUSED_WITH_UNCAST = "engines fuse it with a weight that is not stored as MXFP8"
# Engines make one layer of the weights whose names agree once such a part is taken out.
_FUSED = {
    "experts": re.compile(r"(?<=\bexperts)\.\d+\.[^.]+\.weight$"),
    "qkv": re.compile(r"\b[qkv]_proj\.weight$"),
    "gate_up": re.compile(r"\b(gate_proj|up_proj|w1|w3)\.weight$"),
    "latents": re.compile(r"\b(q_a_proj|kv_a_proj_with_mqa)\.weight$"),
}


class LayoutOptions(NamedTuple):
    dynamic_activations: bool = False
    experts: str = "decoded"

    def check(self) -> None:
        if not isinstance(self.dynamic_activations, bool):
            raise TypeError(f"dynamic_activations must be True or False; got {self.dynamic_activations!r}")
        if self.experts not in EXPERTS:
            raise ValueError(f"experts must be 'decoded' or 'mxfp8'; got {self.experts!r}")


def why_the_recipe_does_not_fit(recipe: Recipe) -> str | None:
    """Of several planes, the first is that of the forward pass, and the one that is exported."""
    if recipe.planes[0] == "colwise":
        return "the layout has no colwise blocks"
    return None if recipe.element == ROW_FORMAT.element else "the layout has no E5M2"


class CompressedLayout:
    """Turns a source's whole tensors into entries.

    Args:
        dtypes: For each of the source's tensors, the dtype in which the model computes with it.
        cast: Those that come as planes.
        buffers: Those that are no parameters. They keep their dtypes.

    Attributes:
        dtypes: The stored dtype of each tensor that is not cast.
    """

    def __init__(
        self,
        architecture: Architecture,
        dtypes: Mapping[str, torch.dtype],
        cast: Collection[str],
        buffers: Collection[str],
        recipe: Recipe,
        options: LayoutOptions,
    ) -> None:
        self.architecture, self._options = architecture, options
        self.dtypes = _stored_dtypes(dtypes, cast, buffers, architecture.kept_in_fp32)
        self._routes = {name: route for route in architecture.routes for name in route.inputs}
        self._decoded = {name: reason for name in cast if (reason := self._obstacle(self._routes[name], recipe))}
        self._mxfp8 = dict.fromkeys(name for name in cast if name not in self._decoded)
        self._decode_what_is_fused_with_others()
        self._waiting: Tensors = {}  # for the other inputs of their routes

    def report(self) -> ExportReport:
        total = sum(map(self._bytes_of, self.architecture.routes))
        return ExportReport(tuple(self._mxfp8), dict(self._decoded), tuple(self.dtypes), total, self._config())

    def entries(self, name: str, whole: Plane | Tensor) -> Iterator[tuple[str, Tensor]]:
        """What is stored for one tensor. It may have to wait for others, and come with theirs."""
        route = self._routes[name]
        if name in self._mxfp8:
            assert isinstance(whole, Plane)
            codes, scales = whole.bytes()
            if whole.kind == "square":
                scales = repeat_square(scales, "rowwise", whole.shape[-2])
            stored_scales = _follow(route, {name: scales})
            for key, data in _follow(route, {name: codes}).items():
                yield key, data.view(ROW_FORMAT.element)
                # A conversion may have squeezed out a single column.
                yield f"{key}_scale", stored_scales[key].view(*data.shape[:-1], -1)
            return
        self._waiting[name] = whole.dequantize(torch.bfloat16) if isinstance(whole, Plane) else whole
        if all(each in self._waiting for each in route.inputs):
            yield from _follow(route, {each: self._waiting.pop(each) for each in route.inputs}).items()

    def _obstacle(self, route: Route, recipe: Recipe) -> str | None:
        if reason := route.obstacle or why_the_recipe_does_not_fit(recipe):
            return reason
        if any(shape[-1] % ROW_BLOCK for shape in route.outputs.values()):
            return f"its rows are not a multiple of {ROW_BLOCK} long"
        return _EXPERTS_DECODED if route.holds_experts and self._options.experts == "decoded" else None

    def _decode_what_is_fused_with_others(self) -> None:
        layers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for route in self.architecture.routes:
            for key in route.outputs:
                if kind := next((kind for kind, part in _FUSED.items() if part.search(key)), None):
                    layers[kind, _FUSED[kind].sub("", key)] += route.inputs
        for names in layers.values():
            if not all(name in self._mxfp8 for name in names):
                for name in filter(self._mxfp8.__contains__, names):
                    del self._mxfp8[name]
                    self._decoded[name] = _FUSED_WITH_UNCAST

    def _bytes_of(self, route: Route) -> int:
        name, elements = route.inputs[0], sum(map(math.prod, route.outputs.values()))
        if name in self._mxfp8:
            return sum(map(ROW_FORMAT.nbytes, route.outputs.values()))
        return elements * self.dtypes.get(name, torch.bfloat16).itemsize

    def _ignored_modules(self) -> list[str]:
        """transformers looks for its own names here. Engines look for the stored ones, and have more linear layers."""
        packed: set[str] = set()
        stored: list[str] = []
        for route in self.architecture.routes:
            if route.inputs[0] in self._mxfp8:
                packed.update(route.modules)
            else:
                matrices = (key for key, shape in route.outputs.items() if len(shape) == 2)
                stored += [key.removesuffix(".weight") for key in matrices if key.endswith(".weight")]
        unpacked = [name for name in self.architecture.linear_modules if name not in packed]
        return list(dict.fromkeys([*unpacked, *stored]))

    def _config(self) -> dict[str, Any]:
        blocks = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": ROW_BLOCK, "symmetric": True}
        weights = blocks | {"dynamic": False, "scale_dtype": "torch.uint8"}
        activations = weights | {"dynamic": True} if self._options.dynamic_activations else None
        group = {"targets": ["Linear"], "format": FORMAT, "weights": weights, "input_activations": activations}
        return {
            "quant_method": "compressed-tensors",
            "format": FORMAT,
            "quantization_status": "compressed",
            "ignore": self._ignored_modules(),
            "config_groups": {"group_0": group},
        }


def _stored_dtypes(
    dtypes: Mapping[str, torch.dtype], cast: Collection[str], buffers: Collection[str], kept_in_fp32: Collection[str]
) -> dict[str, torch.dtype]:
    """A model keeps a parameter in FP32 by declaring so, or by computing with it in FP32 and with others in 16 bits."""
    is_mixed = any(dtype in (torch.bfloat16, torch.float16) for name, dtype in dtypes.items() if name not in buffers)

    def stored(name: str, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_floating_point and name in kept_in_fp32:
            return torch.float32
        if name in buffers or not dtype.is_floating_point or (is_mixed and dtype == torch.float32):
            return dtype
        return torch.bfloat16

    return {name: stored(name, dtype) for name, dtype in dtypes.items() if name not in cast}


def _follow(route: Route, inputs: Tensors) -> Tensors:
    outputs = route.convert(inputs) if route.convert else dict.fromkeys(route.outputs, inputs[route.inputs[0]])
    return {key: tensor.contiguous() for key, tensor in outputs.items()}
