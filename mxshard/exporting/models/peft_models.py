"""A model with PEFT's adapters, as the model that it would be once they were merged. It is left as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from mxshard.exporting.models.architecture import shallow_copy
from mxshard.weights.masters import Master


class Adapter(NamedTuple):
    """LoRA's update, `scaling * b @ a`. For a stack, PEFT puts the factors of all its matrices side by side."""

    a: Master
    b: Master
    scaling: float
    is_transposed: bool

    def factors(self, a: Any, b: Any, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """From the whole `a` and `b`: two stacks in FP64, whose product is the update to a weight of `shape`."""
        matrices = shape[0] if len(shape) == 3 else 1
        left = b.double().view(len(b), -1, matrices).permute(2, 0, 1) * self.scaling
        right = a.double().view(matrices, -1, a.shape[1])
        return (right.mT, left.mT) if self.is_transposed else (left, right)


Adapters = dict[int, list[Adapter]]  # by the identity of the weight that they change


def without_adapters(model: nn.Module, master_of: Callable[[str, Tensor], Master]) -> tuple[nn.Module, Adapters]:
    """A model that shares the tensors of this one, and has no module of PEFT's; and the adapters that are active."""
    adapters: Adapters = defaultdict(list)

    def bare(module: Any, name: str) -> Any:
        if module is None:
            return None
        kinds = {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("peft.")}
        if "LoraLayer" in kinds:
            for weight, a, b, scaling, is_transposed in _updates_of(module, name, kinds):
                factors = master_of(f"{name}.lora_A", a), master_of(f"{name}.lora_B", b)
                adapters[id(weight)].append(Adapter(*factors, scaling, is_transposed))
        if kinds:
            return bare(_module_inside(module, name, kinds), name)
        children = {key: bare(child, f"{name}.{key}".lstrip(".")) for key, child in module._modules.items()}
        return module if children == module._modules else shallow_copy(module, _modules=children)

    return bare(model, ""), dict(adapters)


def _module_inside(module: Any, name: str, kinds: set[str]) -> nn.Module:
    if "PeftModel" in kinds and not module.active_peft_config.is_prompt_learning:
        return module.base_model
    if "LoraModel" in kinds:
        return module.model
    if "LoraLayer" in kinds:
        return module.base_layer
    if "ModulesToSaveWrapper" in kinds:
        copies = [module.modules_to_save[key] for key in module.active_adapters if key in module.modules_to_save]
        return copies[0] if copies and not module.disable_adapters else module.original_module
    _refuse(f"PEFT's {type(module).__name__}", name)


def _updates_of(layer: Any, name: str, kinds: set[str]) -> list[tuple[Tensor, Tensor, Tensor, float, bool]]:
    """Those that the layer's forward pass adds."""
    if layer.disable_adapters or layer.merged:
        return []
    updates = []
    for key in filter(layer.scaling.__contains__, layer.active_adapters):
        if key in layer.lora_variant or layer.lora_bias.get(key):
            _refuse("a variant of LoRA, such as DoRA or lora_bias", name)
        if "Embedding" in kinds:
            weight, a, b, is_transposed = layer.weight, layer.lora_embedding_A[key], layer.lora_embedding_B[key], True
        elif "Linear" in kinds or "ParamWrapper" in kinds:
            weight = layer.get_param() if "ParamWrapper" in kinds else layer.weight
            a, b = layer.lora_A[key].weight, layer.lora_B[key].weight
            is_transposed = layer.fan_in_fan_out or (weight.dim() == 3 and not layer._did_swap_in_out_features)
        else:
            _refuse(f"LoRA on a {type(layer.get_base_layer()).__name__}", name)
        updates.append((weight, a, b, layer.scaling[key], is_transposed))
    return updates


def _refuse(what: str, name: str) -> NoReturn:
    raise ValueError(
        f"source has {what} (in {name or 'its root'}), and an export merges only plain LoRA. Save the adapters, load "
        "them onto an unsharded copy of the original base model, and export that copy's merge_and_unload()."
    )
