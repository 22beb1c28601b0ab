"""What `mxshard run` does for a script that does not know that its base is held as bytes."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from mxshard.core.handle import handles_of
from mxshard.fsdp.private.groups import groups_of
from mxshard.loading.pretrained import from_pretrained
from mxshard.plain.handle import PlainHandle
from mxshard.runtime.step_hooks import parameter_ids
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.loaded import is_loaded


def load_the_base_frozen(module: Any, options: dict[str, Any]) -> None:
    """The base is the first model that is loaded. A reference of the same name is loaded alike."""
    load, base = module.PreTrainedModel.from_pretrained.__func__, None
    frozen = options.get("frozen")
    unchecked: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    @functools.wraps(load)
    def from_pretrained_frozen(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal base
        name = pretrained_model_name_or_path
        base = base or str(name)
        if str(name) != base or getattr(kwargs.get("quantization_config"), "quant_method", None) == "mxshard":
            return load(cls, name, *args, **kwargs)
        if args:
            raise TypeError(f"with --load-frozen, pass {cls.__name__}.from_pretrained its options as keywords")
        model = from_pretrained(name, frozen, exclude=options.get("exclude", ()), model_class=cls, **kwargs)
        unchecked[model] = len(_beside_bytes(model))
        return model

    def check_before_a_step(optimizer: Optimizer, *_: Any) -> None:
        while unchecked:
            _refuse_a_full_fine_tune(*unchecked.popitem(), optimizer)

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained_frozen)
    register_optimizer_step_pre_hook(check_before_a_step)


def _beside_bytes(model: nn.Module) -> list[nn.Parameter]:
    """The plain parameters of the layers that hold bytes: their norms and biases, and any adapters."""
    layers = (layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack)
    with_bytes = (layer for layer in layers if any(map(is_loaded, layer.parameters())))
    return [param for layer in with_bytes for param in layer.parameters() if not is_loaded(param)]


def _refuse_a_full_fine_tune(model: nn.Module, count_when_loaded: int, optimizer: Optimizer) -> None:
    """A script means to train the bytes too if it has frozen nothing, or trains their layers and added no adapters."""
    stepped = set(parameter_ids(optimizer))

    def is_trained(param: nn.Parameter) -> bool:
        return param.requires_grad and id(param) in stepped

    if not any(map(is_loaded, model.parameters())):  # a merge has decoded them
        return
    others = [param for param in model.parameters() if not is_loaded(param)]
    trains_everything = all(param.requires_grad for param in others) and any(map(is_trained, others))
    in_layers = _beside_bytes(model)
    has_adapters = hasattr(model, "peft_config") or len(in_layers) != count_when_loaded
    trains_bare_layers = not has_adapters and any(map(is_trained, in_layers))
    if trains_everything or trains_bare_layers:
        raise ValueError(
            "with --load-frozen, this script would train only the embeddings, heads and norms; add adapters, as "
            "TRL's --use_peft does, or leave the flag out"
        )


def decode_before_merging(module: Any) -> None:
    """PEFT's `merge_and_unload` writes to the base, and the script has no handle to remove first."""
    if (merge := getattr(module.BaseTuner, "merge_and_unload", None)) is None:  # up to PEFT 0.17; the write then raises
        return

    @functools.wraps(merge)
    def decode_and_merge(self: Any, *args: Any, **kwargs: Any) -> Any:
        handles = handles_of(self)
        # Any other handle is removed collectively, and a script may merge on one rank.
        is_whole = all(isinstance(handle, PlainHandle) for handle in handles) and not groups_of(self)
        if is_whole and any(isinstance(param, ByteBacked) for param in self.parameters()):
            for handle in handles:
                handle.remove()
            for base in self.modules():
                if "dequantize" in vars(base):  # as `from_pretrained` leaves it
                    base.dequantize()
        return merge(self, *args, **kwargs)

    module.BaseTuner.merge_and_unload = decode_and_merge
