"""What transformers calls as it loads a model for `from_pretrained`. Importing this module registers it."""

from __future__ import annotations

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, ConversionOps, MergeModulelist, Transpose, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxshard.core.held_bytes import become, cast_together
from mxshard.exporting.layouts.declared import layouts_declared_by
from mxshard.exporting.models.transformers_models import splits_experts
from mxshard.formats.recipe import SQUARE
from mxshard.loading.files import QuantizedEntry, Reader, entries_of
from mxshard.loading.methods import add_methods
from mxshard.loading.stored import StoredWeight, plane_in, square_if_exact
from mxshard.policy.fused_layers import scale_groups
from mxshard.policy.options import FOUR_BITS
from mxshard.policy.selection import choose, is_cast_transposed, is_inputs_first, weights_of
from mxshard.weights.loaded import LoadedWeight

_METHOD = "mxshard"


@register_quantization_config(_METHOD)
class Request(QuantizationConfigMixin):
    """`declared` is the checkpoint's own `quantization_config`, if it has one.

    `is_for_engines` says that the files are those of an export for engines, in place of those for transformers.
    """

    def __init__(
        self, frozen: str | None, exclude: Sequence[str], declared: dict[str, Any] | None, is_for_engines: bool
    ) -> None:
        self.quant_method = _METHOD
        self.is_for_engines = is_for_engines
        self.frozen, self.exclude, self.declared = frozen, exclude, declared


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    """To transformers every checkpoint has 16 bits, and is quantized on the fly. So it reads one weight at a time."""

    is_trainable = True

    def __init__(self, quantization_config: Request, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._layouts = layouts_declared_by(quantization_config.declared)
        self._recipe = FOUR_BITS.get(quantization_config.frozen or "", SQUARE)
        self._entries: dict[str, Any] | None = None  # None for files of another kind, and after the load
        self._reader = Reader()
        self._is_quantized = self._has_loaded = False

    def preprocess_model(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        request, weights = self.quantization_config, weights_of(model)
        if all(file.endswith(".safetensors") for file in checkpoint_files):
            self._entries = entries_of(map(Path, checkpoint_files), self._layouts, bool(request.declared), self._reader)
            self._keep_the_format_of([each for each in self._entries.values() if isinstance(each, QuantizedEntry)])
        elif request.declared:
            raise ValueError(f"{checkpoint_files[0]} is quantized, and is not in safetensors; convert it to that")
        skipped = choose(model, weights, None, request.exclude)
        held = [weight for weight in weights if weight.name not in skipped]
        self._held = {name: tuple(param.shape) for name, param, _ in held}
        self._transposed = {weight.name for weight in held if is_cast_transposed(weight, self._recipe)}
        self._stacks = [weight for weight in weights if weight.name.endswith(".experts.gate_up_proj")]
        self._groups = scale_groups(self._held, self._recipe)
        self._waiting: dict[str, dict[str, nn.Parameter]] = {}  # for the rest of those that share their global scale

    def _keep_the_format_of(self, entries: Sequence[QuantizedEntry]) -> None:
        if not entries:
            if self.quantization_config.declared and self._layouts:  # as in an export of GPT-2
                raise ValueError(
                    "this checkpoint declares a quantization but stores every weight decoded, and a cast would round "
                    "them a second time; load it with transformers' own from_pretrained, or leave --load-frozen out"
                )
            return
        recipes = [layout.default_recipe for layout in dict.fromkeys(entry.layout for entry in entries)]
        frozen = self.quantization_config.frozen
        if frozen is not None and any(recipe != self._recipe for recipe in recipes):
            raise ValueError(f'frozen="{frozen}" would round a quantized checkpoint a second time; leave it out')
        self._is_quantized, self._recipe = True, recipes[0]

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """Quantized, the experts of some models are stored apart, though transformers knows only their stacks."""
        self._joins: list[WeightConverter] = []
        are_apart = any(".experts.0.gate_proj.weight" in name for name in self._entries or ())
        if self._stacks and are_apart and not any(map(splits_experts, conversions)):
            last = [Transpose(1, 2)] if is_inputs_first(self._stacks[0].uses) else []
            gate, up, down = (f".experts.*.{part}_proj.weight" for part in ("gate", "up", "down"))
            self._joins = [
                WeightConverter([gate, up], ".experts.gate_up_proj", [MergeModulelist(0), Concatenate(1), *last]),
                WeightConverter(down, ".experts.down_proj", [MergeModulelist(0), *last]),
            ]
        for conversion in conversions if self.quantization_config.is_for_engines else ():
            for operation in getattr(conversion, "operations", ()):
                if isinstance(operation, Transpose):  # it would take a square stack for one that is not transposed
                    operation.check_dims = False
        return [*conversions, *self._joins]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if shape := self._held.get(param_name):
            return self._recipe.format.nbytes(shape) / math.prod(shape)
        return param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._held and not self._is_quantized

    def get_quantize_ops(self) -> ConversionOps:
        return _Cast(self.cast)

    def cast(self, name: str, values: Tensor) -> Tensor:
        """A weight that shares its global scale is plain until the last of those has come."""
        if self._held.get(name) != values.shape:  # one that does not fit is reported after the load
            return values
        param, group = nn.Parameter(values.contiguous(), requires_grad=False), self._groups.get(name, name)
        self._waiting.setdefault(group, {})[name] = param
        if len(self._waiting[group]) >= sum(each == group for each in self._groups.values()):
            self._cast_group(self._waiting.pop(group))
        return param

    def _cast_group(self, params: dict[str, nn.Parameter]) -> None:
        planes = cast_together({name: each.detach() for name, each in params.items()}, self._recipe, self._transposed)
        for name, param in params.items():
            become(param, LoadedWeight.holding(planes[name], param.dtype))

    def load(self, load: Callable[..., Any], model: Any, checkpoint_files: list[str], load_config: Any) -> Any:
        """`load` is transformers' own."""
        devices = set((load_config.device_map or {}).values())
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise ValueError("device_map offloads some modules, which cannot then hold bytes; put them all on GPUs")
        blanks, entries = model.state_dict(keep_vars=True), self._entries
        self._entries, self._has_loaded = None, True
        with self._reader.reading_to(_sole_gpu(devices)):
            findings, offloaded = load(model, entries, checkpoint_files, load_config)
        for name, error in findings.conversion_errors.items():
            cause = error.rpartition("\nError")[0].rpartition("\n")[2]
            raise ValueError(f"{name} cannot be made from its parts in the checkpoint ({cause})")
        _check_shapes(model, blanks, findings, load_config.ignore_mismatched_sizes)
        _check_no_layer_lacks(model, findings.missing_keys & self._held.keys())
        while self._waiting:  # the checkpoint lacks some of their group, or has them in another shape
            self._cast_group(self._waiting.popitem()[1])
        self._settle(model)
        model._weight_conversions = [each for each in model._weight_conversions if each not in self._joins]
        return findings, offloaded

    def _settle(self, model: nn.Module) -> None:
        """What is stored quantized keeps its bytes, but for an embedding or the like, whose use would decode it all."""
        decoded = []
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, StoredWeight):
                continue
            if not isinstance(tensor, nn.Parameter):
                owner, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(owner), leaf, tensor.decoded())
            elif name in self._held and (plane := plane_in(tensor)):
                become(tensor.requires_grad_(False), LoadedWeight.holding(square_if_exact(plane), tensor.dtype))
            else:
                become(tensor, tensor.decoded().contiguous())
                decoded += [name] if name in self._held else []
        if decoded:
            warnings.warn(f"{decoded[0]} and its like are decoded, since transformers rearranges them.", stacklevel=1)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """The model is left like one of 16 bits, so that no library takes its modules for another kind."""
        if not self._has_loaded:
            raise ValueError("transformers loaded this checkpoint in a way of its own; save it with save_pretrained")
        del model.config.quantization_config, model.hf_quantizer
        add_methods(model)

    def is_serializable(self) -> bool:
        return True


class _Cast(ConversionOps):
    def __init__(self, cast: Callable[[str, Tensor], Tensor]) -> None:
        self._cast = cast

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        return {name: self._cast(name, each[0] if isinstance(each, list) else each) for name, each in tensors.items()}


def _sole_gpu(devices: set[Any]) -> torch.device:
    """Or else the CPU: only transformers knows where each entry belongs."""
    first, *others = map(torch.device, devices or ["cpu"])
    if first.type != "cuda" or others:
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device()) if first.index is None else first


def _check_shapes(model: nn.Module, blanks: dict[str, Any], findings: Any, are_ignored: bool) -> None:
    """transformers leaves that to a quantizer. If they `are_ignored`, it initializes those that do not fit."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and name in blanks and tensor.shape != blanks[name].shape:
            findings.mismatched_keys.add((name, tensor.shape, blanks[name].shape))
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, blanks[name])
    if findings.mismatched_keys and not are_ignored:
        name, found, expected = min(findings.mismatched_keys)
        raise ValueError(
            f"{name} has shape {tuple(found)} in the checkpoint, and {tuple(expected)} by its config; get a sound "
            "copy, or for a new head pass ignore_mismatched_sizes=True"
        )


def _check_no_layer_lacks(model: Any, missing: set[str]) -> None:
    """transformers would initialize them at random, as it does a new head."""
    ties = model.all_tied_weights_keys
    optional = model._keys_to_ignore_on_load_missing or ()
    for name in sorted(missing - {*ties, *ties.values()}):
        if re.search(r"\.\d+\.", name) and not any(re.search(pattern, name) for pattern in optional):
            raise ValueError(f"the checkpoint lacks {name}, or holds it under an unknown name; get a sound copy")


@contextlib.contextmanager
def supplying_entries() -> Iterator[None]:
    """A quantizer has no other way to supply the state dict. Any other load, as of an adapter, goes on as it was."""
    original = vars(PreTrainedModel)["_load_pretrained_model"]

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        quantizer = load_config.hf_quantizer
        if isinstance(quantizer, Quantizer) and not quantizer._has_loaded:
            return quantizer.load(original, model, checkpoint_files, load_config)
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    PreTrainedModel._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        PreTrainedModel._load_pretrained_model = original
