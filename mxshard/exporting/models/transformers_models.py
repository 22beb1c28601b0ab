"""The architecture of one of transformers' models. transformers is imported only once there is such a model.

In memory a model may have other names than in its checkpoints, and stacks its experts. transformers' own conversion
says what is stored: it is tried on meta tensors first, and then applied to the real ones.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from mxshard.exporting.models.architecture import Architecture, Member, Route, Tensors, direct_route, linear_modules_of
from mxshard.policy.default_rule import DefaultRule
from mxshard.policy.selection import modules_of

_REARRANGED = "transformers rearranges it as it loads"
# Ever larger sets of tensors that may have to be converted together: each alone, a part of a layer, and all.
_GROUPINGS = r".*", r".*?\.\d+\.[^.]+|", r""


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f'this export needs transformers ({error}); run pip install "transformers>=5"') from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ValueError(f"an export needs transformers 5, and {transformers.__version__} is installed; upgrade it")
    return transformers


def model_without_weights(folder: Path) -> nn.Module:
    """The model that a folder's config describes, on the meta device."""
    transformers = _import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            if config.architectures:
                return getattr(transformers, config.architectures[0])(config)
            return transformers.AutoModelForCausalLM.from_config(config)
    except (AttributeError, OSError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"transformers cannot build the model of {folder / 'config.json'} ({cause}); upgrade transformers, or load "
            "the model yourself and pass it to mxshard.export"
        ) from error


def pretrained_architecture(model: Any, members: Mapping[str, Member]) -> Architecture:
    check_exportable(model)
    from transformers.core_model_loading import revert_weight_conversion

    convert = functools.partial(revert_weight_conversion, model)
    names = {name: _names_to_store(model, member) for name, member in members.items()}
    samples = {each: _sample(member.tensor.shape) for name, member in members.items() for each in names[name]}
    stored = convert(dict(samples))
    renamed = {id(sample): name for name, sample in stored.items()}
    routes, rearranged = [], {}
    for name, member in members.items():
        if all(id(samples[each]) in renamed for each in names[name]):
            routes.append(direct_route(name, member, [renamed[id(samples[each])] for each in names[name]]))
        else:
            rearranged[name] = samples[names[name][0]]
    direct = {name for route in routes for name in route.outputs}
    routes += _converting_routes(rearranged, _shapes({k: v for k, v in stored.items() if k not in direct}), convert)
    kept = set(filter(DefaultRule(members, modules_of(model)).keeps_in_fp32, members))
    return Architecture(routes, linear_modules_of(model), kept, functools.partial(_write_configs, model))


def check_exportable(model: Any) -> None:
    _import_transformers()
    if getattr(model.config, "quantization_config", None):
        raise ValueError("the model is already quantized; export the FP32, BF16 or FP16 model that it was made from")
    if (getattr(getattr(model.config, "distributed_config", None), "pp_size", None) or 1) > 1:
        raise ValueError("the model is one stage of a pipeline; load its checkpoint without pp_size, and export that")
    if any(type(module).__name__.endswith("Llama4TextExperts") for module in model.modules()):
        raise ValueError(
            "transformers builds other modules for Llama 4's experts when it loads a quantized folder, and the export "
            "cannot fill them; save this model with save_pretrained"
        )


def _names_to_store(model: Any, member: Member) -> list[str]:
    """A name is left out if `from_pretrained` ties it to one that is stored."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return [name for name in member.holders if ties.get(name) not in member.holders]


def _sample(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _converting_routes(
    samples: Tensors, expected: dict[str, tuple[int, ...]], convert: Callable[[Tensors], Tensors]
) -> list[Route]:
    """The smallest routes that together store what `expected` lists."""
    for grouping in _GROUPINGS:
        groups: defaultdict[str, Tensors] = defaultdict(dict)
        for name, sample in samples.items():
            groups[re.findall(grouping, name)[0]][name] = sample
        # A conversion that lacks some of its inputs may raise anything.
        with contextlib.suppress(Exception):
            routes = [_converting_route(group, convert) for group in groups.values()]
            if sorted(item for route in routes for item in route.outputs.items()) == sorted(expected.items()):
                return routes
    raise ValueError(
        f"transformers cannot convert {min(samples)} to its stored form; untie it, or upgrade transformers"
    )


def _converting_route(samples: Tensors, convert: Callable[[Tensors], Tensors]) -> Route:
    outputs = _shapes(convert(dict(samples)))
    if _splits_into_whole_rows(samples, outputs, convert):
        return Route(tuple(samples), outputs, convert=convert, holds_experts=True)
    return Route(tuple(samples), outputs, obstacle=_REARRANGED, convert=convert)


def _splits_into_whole_rows(
    samples: Tensors, outputs: dict[str, tuple[int, ...]], convert: Callable[[Tensors], Tensors]
) -> bool:
    """Whether one stack becomes linear weights of whole rows, so that its scales can be converted as it is."""
    (name, stack), *others = samples.items()
    if others or stack.dim() != 3 or not all(each.endswith(".weight") for each in outputs):
        return False
    if any(shape[1:] != stack.shape[2:] for shape in outputs.values()):
        return False
    narrow = _shapes(convert({name: _sample((*stack.shape[:2], 2))}))
    return narrow == {each: (shape[0], 2) for each, shape in outputs.items()}


def _write_configs(model: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    # `fully_shard` puts a class of its own, and FSDPModule, before the model's.
    kind = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    config = copy.deepcopy(model.config)
    config.architectures = [kind.__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if model._auto_class is not None:  # its code came with the checkpoint
        custom_object_save(kind, folder)
