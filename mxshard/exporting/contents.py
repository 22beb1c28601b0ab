"""What an export holds: which of the cast weights its layout can store quantized, and each tensor's entries."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from mxshard.exporting.layouts import LAYOUTS
from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.gpt_oss import GptOssLayout
from mxshard.exporting.layouts.layout import DEFAULT_FORMAT, LayoutOptions, Unpacked, why_the_recipe_does_not_fit
from mxshard.exporting.models.architecture import WRAPPER, Architecture, Route, Tensors
from mxshard.exporting.models.stacks import GPT_OSS, LLAMA_4, permuted_by_engines, quantizable_stacks
from mxshard.exporting.report import ExportReport
from mxshard.formats.recipe import Recipe
from mxshard.policy.fused_layers import fused_layer_of
from mxshard.tensors.planes import Plane

_FUSED_WITH_UNCAST = "engines fuse it with a weight that is not stored in {} bits"
_NOT_ALL_CONVERTED = (
    "transformers loads experts in four bits only if all the weights that it converts have them; "
    'experts="{}" stores them for engines'
)
_OTHER_GLOBAL_SCALE = "engines fuse it with a weight that has another global scale"
_OTHER_BLOCKS = "its blocks lie along its outputs, and engines need them along the inputs"
_PERMUTED = "engines permute its rows, and not its scales"
_ONLY_EXPERTS = "gpt-oss's layout holds only experts"
_NOT_ALL_STACKS = "engines load such experts quantized only if all of them are"
_ONLY_ON_REQUEST = (
    'transformers cannot load these experts quantized; experts="{}" stores them for engines and mxshard.from_pretrained'
)
_EXPERT = re.compile(r"(?<=\bexperts)\.\d+\.[^.]+\.weight$")  # engines make one layer of all the experts of a block
_HEADS = "lm_head", "score", "classifier", "qa_outputs"
_LOADED_AS_LLAMA_BY_SGLANG = "llama", "mistral", "ministral3", "phi3", "internlm3", "iquestcoder", "TeleFLM"
# Engines or checkpoints hold these in FP32, whatever a model declares: the decay of a state, and what ranks experts.
_NEEDS_FP32 = re.compile(r"\b(A_log|dt_bias|D|e_score_correction_bias|(expert|router)_bias|gate\.wg\.weight)$")
_IN_THE_LANGUAGE_MODEL = re.compile(r"\blanguage_model\.(?:model\.)?(.*)")


class Contents:
    """Turns a source's whole tensors into entries.

    Args:
        dtypes: For each of the source's tensors, the dtype in which the model computes with it.
        cast: Those that come as planes.
        buffers: Those that are no parameters. They keep their dtypes.
        scale_groups: Those with the same value here come with the same global scale.
        as_they_are: For those whose planes are what training or a checkpoint made of them: whether each is transposed.
            None for a square one, which can be turned.

    Attributes:
        dtypes: The stored dtype of each tensor that is not cast.
        outside: The entries of a module around the model, which are for no loader.
        is_only_for_engines: Whether transformers would misread a folder.
        cast: Those that are to come as planes. It leaves out any that the layout has no use for.
        stacks: Those that checkpoints hold as stacks, and that are stored in another form.
        transposed: Those of `cast` that are to be cast transposed, unless they come as they are.
    """

    def __init__(
        self,
        architecture: Architecture,
        dtypes: Mapping[str, torch.dtype],
        cast: Collection[str],
        buffers: Collection[str],
        recipe: Recipe,
        options: LayoutOptions,
        scale_groups: Mapping[str, Hashable],
        as_they_are: Mapping[str, bool | None] = {},
    ) -> None:
        self.layout = LAYOUTS[options.format](options, recipe)
        if architecture.text_model_type in _LOADED_AS_LLAMA_BY_SGLANG:
            self.layout = self.layout.for_sglangs_llama()
        self._as_they_are = as_they_are
        # transformers then builds a module for each expert.
        self._has_linear_experts = architecture.text_model_type == LLAMA_4 and isinstance(self.layout, CompressedLayout)
        architecture = architecture.with_obstacle(permuted_by_engines(architecture), _PERMUTED)
        architecture, stacks = self._with_quantizable_stacks(architecture, cast)
        if stacks and architecture.text_model_type == GPT_OSS:
            self.layout = GptOssLayout(options, recipe)
            architecture = architecture.with_obstacle(dtypes.keys() - stacks, _ONLY_EXPERTS)
            cast = [name for name in cast if name in stacks or name in as_they_are]
        self.architecture, self.cast, self.stacks = architecture, cast, stacks
        self._buffers = buffers
        self.outside = {name for name in dtypes if name.startswith(WRAPPER) and architecture.base_prefix is not None}
        kept_in_fp32 = architecture.kept_in_fp32 | set(filter(_NEEDS_FP32.search, dtypes)) | self.outside
        self.dtypes = _stored_dtypes(dtypes, cast, buffers, kept_in_fp32)
        self._routes = {name: route for route in architecture.routes for name in route.inputs}
        self._decoded = {name: reason for name in cast if (reason := self._obstacle(self._routes[name]))}
        self._packed = dict.fromkeys(name for name in cast if name not in self._decoded)
        if recipe.format.has_global_scale:
            self._decode_what_is_fused_across(scale_groups)
        self._decode_what_is_fused_with_others()
        self._converted = {name for route in architecture.routes if route.is_converted_on_load for name in route.inputs}
        self._converted -= stacks
        if recipe.format.has_four_bits and options.experts is None and not self._converted <= self._packed.keys():
            self._decode(self._converted, _NOT_ALL_CONVERTED.format(options.format))
        split = {name for name in self._packed if self._routes[name].holds_experts and not self._has_linear_experts}
        self.is_only_for_engines = bool(split and (stacks or self.layout.why_experts_are_decoded))
        self.transposed = {name for name in cast if self._routes[name].is_transposed and recipe.planes == ("rowwise",)}
        self._waiting: Tensors = {}  # for the other inputs of their routes
        # It stays on the device until the end, so that the host never waits for it.
        self._changed: Tensor | None = None
        self.report = ExportReport(
            tuple(self._packed),
            self._decoded,
            tuple(self.dtypes),
            sum(map(self._bytes_of, architecture.routes)),
            self.layout.config(self._unpacked()),
            options.format,
            None if self.layout.changes_values else 0,
        )

    def _with_quantizable_stacks(
        self, architecture: Architecture, cast: Collection[str]
    ) -> tuple[Architecture, set[str]]:
        """Also the stacks that are then stored in another form. Engines lose experts if only some are."""
        stacks, options = quantizable_stacks(architecture), self.layout.options
        is_gpt_oss = architecture.text_model_type == GPT_OSS
        if is_gpt_oss and options.format != "mxfp4":
            return architecture, set()
        reasons = {name: self._obstacle(route) for name, route in stacks.items() if name in cast}
        if options.experts is None and not (is_gpt_oss or self._has_linear_experts):
            reasons = dict.fromkeys(reasons, _ONLY_ON_REQUEST.format(self.layout.default_recipe.format.name.lower()))
        if self._has_linear_experts or (len(reasons) == len(stacks) and not any(reasons.values())):
            routes = [stacks.get(route.inputs[0], route) for route in architecture.routes]
            return architecture._replace(routes=routes), set(stacks)
        routes = [
            route._replace(obstacle=reasons[name] or _NOT_ALL_STACKS) if (name := route.inputs[0]) in reasons else route
            for route in architecture.routes
        ]
        return architecture._replace(routes=routes), set()

    def entries(self, name: str, whole: Plane | Tensor) -> Iterator[tuple[str, Tensor]]:
        """What is stored for one tensor. It may have to wait for others, and come with theirs."""
        route = self._routes[name]
        if name in self._packed:
            assert isinstance(whole, Plane)
            yield from self._packed_entries(route, whole.transposed() if route.is_transposed else whole)
            return
        self._waiting[name] = whole.dequantize(torch.bfloat16) if isinstance(whole, Plane) else whole
        if all(each in self._waiting for each in route.inputs):
            inputs = {each: self._waiting.pop(each) for each in route.inputs}
            outputs = route.convert(inputs) if route.convert else dict.fromkeys(route.outputs, inputs[name])
            yield from ((key, tensor.contiguous()) for key, tensor in outputs.items())

    def scale_names(self) -> dict[str, tuple[int, ...]]:
        """The entries that follow the codes of a weight, each with that weight's shape."""
        outputs = (output for name in self._packed for output in self._routes[name].outputs.items())
        return {key + suffix: shape for key, shape in outputs for suffix in self.layout.suffixes[1:]}

    def final_report(self) -> ExportReport:
        """Once all the entries have been made."""
        return dataclasses.replace(self.report, changed_values=0 if self._changed is None else int(self._changed))

    def _packed_entries(self, route: Route, plane: Plane) -> Iterator[tuple[str, Tensor]]:
        assert not plane.is_transposed
        if self._changed is None:
            self._changed = torch.zeros((), dtype=torch.int64, device=plane.data.device)
        codes, scales, *global_scales = (each.contiguous() for each in self.layout.encode(plane, self._changed))
        parts: list[Sequence[Tensor]] = [[codes], [scales]]
        if route.holds_experts:
            heights = [shape[0] for shape in route.outputs.values()]
            grid_heights = [height // self.layout.block[0] for height in heights]
            parts = [codes.flatten(0, -2).split(heights), scales.flatten(0, -2).split(grid_heights)]
        # An expert's gate and up are halves of one matrix.
        parts += [
            each.view(-1).repeat_interleave(len(route.outputs) // each.numel()).split(1) for each in global_scales
        ]
        names = [key + suffix for key in route.outputs for suffix in self.layout.suffixes]
        return zip(names, itertools.chain.from_iterable(zip(*parts, strict=True)), strict=True)

    def _obstacle(self, route: Route) -> str | None:
        if reason := route.obstacle or why_the_recipe_does_not_fit(self.layout.recipe):
            return reason
        has_own_scales = not route.holds_experts and route.inputs[0] in self.layout.options.with_float_scales
        for shape in set(route.outputs.values()):
            if reason := self.layout.why_the_shape_does_not_fit(shape, has_own_scales):
                return reason
        if self._as_they_are.get(route.inputs[0]) not in (None, route.is_transposed):
            return _OTHER_BLOCKS
        if not (route.holds_experts or route.is_transposed) or self.layout.options.experts not in (None, "decoded"):
            return None
        if self.layout.options.experts:
            return 'experts is "decoded"'
        return None if self._has_linear_experts else self.layout.why_experts_are_decoded

    def _decode_what_is_fused_across(self, scale_groups: Mapping[str, Hashable]) -> None:
        layers: defaultdict[str, set[str]] = defaultdict(set)
        for name in self._packed:
            if layer := fused_layer_of(next(iter(self._routes[name].outputs))):
                layers[layer].add(name)
        for names in layers.values():
            if len({scale_groups.get(name, name) for name in names}) > 1:
                self._decode(names, _OTHER_GLOBAL_SCALE)

    def _decode_what_is_fused_with_others(self) -> None:
        layers: defaultdict[str, set[str]] = defaultdict(set)
        for route in self.architecture.routes:
            for key in itertools.islice(route.outputs, 1 if route.holds_experts else None):
                if layer := _EXPERT.sub("", key) if _EXPERT.search(key) else fused_layer_of(key):
                    layers[layer].update(route.inputs)
        for names in layers.values():
            if not names <= self._packed.keys():
                self._decode(names, _FUSED_WITH_UNCAST.format("four" if self.layout.recipe.format.has_four_bits else 8))

    def _decode(self, names: set[str], reason: str) -> None:
        for name in sorted(names & self._packed.keys()):
            del self._packed[name]
            self._decoded[name] = reason

    def _bytes_of(self, route: Route) -> int:
        name, shapes = route.inputs[0], Counter(route.outputs.values())
        if name in self._packed:
            return sum(self.layout.nbytes(shape) * count for shape, count in shapes.items())
        return sum(map(math.prod, shapes.elements())) * self.dtypes.get(name, torch.bfloat16).itemsize

    def _unpacked(self) -> Unpacked:
        """transformers looks for its own names here. Engines look for the stored ones, and have more linear layers."""
        packed: set[str] = set()
        stored: list[str] = []
        stacks: list[str] = []
        for route in self.architecture.routes:
            if route.inputs[0] in self._packed:
                packed.update(route.modules)
                continue
            for key, shape in route.outputs.items():
                if len(shape) == 2 and key.endswith(".weight") and key not in self.outside:
                    stored.append(key.removesuffix(".weight"))
                elif len(shape) == 3 and (match := re.match(r"(.*)\.experts\.|(.*moe)\.", key)):
                    block = match[1] or match[2]
                    stacks.append(f"{block}.experts")
                    if block[-1].isdigit():  # Gemma 4 has them right in the layer, where SGLang puts a block between
                        stacks.append(f"{block}.moe.experts")
        modules = self.architecture.linear_modules
        prefix = self.architecture.base_prefix
        names = [*(name for name in modules if name not in packed), *stored]
        if prefix:  # a loader adds it or takes it away, for a class with a head or without
            has_prefix = any(name.startswith(f"{prefix}.") for name in [*modules, *stored])
            others = (name.removeprefix(f"{prefix}.") if has_prefix else f"{prefix}.{name}" for name in names)
            names += [name for name in others if name not in packed]
        return Unpacked(
            _with_names_in_the_language_model(names),
            _with_names_in_the_language_model(stacks) + self._names_of_towers(),
            None if prefix is None else [head for head in _HEADS if head not in modules],
            any(name.endswith(".weight") for name in self._buffers),
            bool(self._converted) and self._converted.isdisjoint(self._packed),
            not any(_EXPERT.search(next(iter(self._routes[name].outputs))) for name in self._packed),
        )

    def _names_of_towers(self) -> list[str]:
        """Engines put a tower under other parents, and vLLM looks for a listed name anywhere in a layer's."""
        towers = self.architecture.towers
        names = dict.fromkeys([*towers, *(tower.rpartition(".")[2] for tower in towers)])
        packed = " ".join(f"{name} {next(iter(self._routes[name].outputs))}" for name in self._packed)
        return [name for name in names if name not in packed and not name.isdigit()]


def _with_names_in_the_language_model(names: list[str]) -> list[str]:
    """Each loader puts a multimodal model's language model under another name, or loads it alone."""
    inner = [match[1] for match in map(_IN_THE_LANGUAGE_MODEL.search, names) if match]
    return list(dict.fromkeys([*names, *inner, *(f"model.{name}" for name in inner)]))


def check_loadable(architecture: Architecture, format: str, packed: Collection[str], dequantizes: bool) -> None:
    """Refuses a folder that the model's own library would not read, or would misread. A stream is for other readers.

    `packed` names the source's tensors that are stored quantized.
    """
    if architecture.why_unloadable:
        raise ValueError(f"{architecture.why_unloadable}; use its save_pretrained, or mxshard.export_weights")
    if LAYOUTS[format].default_recipe.format.has_four_bits:
        modules = {module for route in architecture.routes if route.inputs[0] in packed for module in route.modules}
        if cause := architecture.why_unloadable_packed(modules, dequantizes):
            raise ValueError(f"{cause}; upgrade it, use a format of 8 bits, or use mxshard.export_weights")
    if misread := [name for part in LAYOUTS[format].misread for name in architecture.renamed if part in name]:
        raise ValueError(
            f'in format "{format}", transformers would take {misread[0]} for the scales of a weight, and drop it; '
            f'use format "{DEFAULT_FORMAT}", or mxshard.export_weights'
        )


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
