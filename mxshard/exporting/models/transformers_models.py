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
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from mxshard.exporting.models.architecture import (
    REARRANGED,
    WRAPPER,
    Architecture,
    Member,
    Route,
    Tensors,
    direct_route,
    linear_modules_of,
    members_of,
    shallow_copy,
    transposing_route,
)
from mxshard.exporting.models.towers import with_towers
from mxshard.policy.default_rule import DefaultRule
from mxshard.policy.patterns import plain_name
from mxshard.policy.selection import modules_of
from mxshard.storage.model_config import read_fields, why_it_does_not_build

_OUTSIDE = "it is outside the model that loaders build"
# Ever larger sets of tensors that may have to be converted together: each alone, a part of a layer, and all.
_GROUPINGS = r".*", r".*?\.\d+\.[^.]+|", r""
# Planning takes 10 ms for a layer of 128 experts, and a weight sync repeats it at every step. The routes are kept
# without their conversion, which holds the model.
_last_plan: dict[tuple[Any, ...], tuple[list[tuple[Route, bool]], tuple[str, ...]]] = {}


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f'this call needs transformers ({error}); run pip install "transformers>=5"') from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ValueError(f"this call needs transformers 5, and {transformers.__version__} is installed; upgrade it")
    return transformers


def unsharded_name(class_name: str) -> str:
    """`fully_shard` renames a model's class, and some trainers save that name."""
    return class_name.removeprefix("FSDP")


def model_without_weights(folder: Path) -> nn.Module:
    """The model that a folder's config describes, on the meta device."""
    transformers = import_transformers()
    fields = read_fields(folder / "config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            if config.architectures:
                return getattr(transformers, unsharded_name(config.architectures[0]))(config)
            return transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # a model's own code raises errors of every kind
        cause = why_it_does_not_build(error, fields)
        raise ValueError(
            f"transformers cannot build the model of {folder / 'config.json'} ({cause}); fix that, upgrade "
            "transformers, or load the model yourself and pass it to mxshard.export"
        ) from error


def model_to_load(model: nn.Module) -> tuple[nn.Module, dict[str, Member]]:
    """The model of transformers' inside `model`, if there is just one; and all tensors, by their names in it."""
    inner = next(filter(is_pretrained, model.modules()), model)
    own = set(map(id, inner.parameters()))
    if not all(own.issuperset(map(id, each.parameters())) for each in filter(is_pretrained, model.modules())):
        inner = model
    members = members_of(inner)
    if inner is not model:
        inside = {id(member.tensor) for member in members.values()}
        members |= {WRAPPER + name: each for name, each in members_of(model).items() if id(each.tensor) not in inside}
    return inner, members


def pretrained_architecture(model: Any, members: Mapping[str, Member]) -> Architecture:
    import_transformers()
    if getattr(model.config, "quantization_config", None):
        raise ValueError("the model is already quantized; export the FP32, BF16 or FP16 model that it was made from")
    if (getattr(getattr(model.config, "distributed_config", None), "pp_size", None) or 1) > 1:
        raise ValueError("the model is one stage of a pipeline; load its checkpoint without pp_size, and export that")
    from transformers.core_model_loading import revert_weight_conversion

    outside = {name: member.tensor for name, member in members.items() if name.startswith(WRAPPER)}
    members = {name: member for name, member in members.items() if name not in outside}
    on_load = _conversions_on_load(model)
    model = _with_experts_stored_apart(model, on_load)
    convert = functools.partial(revert_weight_conversion, model)
    ties = _ties_of(model) or {}
    if (key := _all_that_routes_depend_on(model, members, ties, on_load)) not in _last_plan:
        routes, renamed = _plan_routes(members, ties, convert)
        _last_plan.clear()
        _last_plan[key] = [(route._replace(convert=None), route.convert is not None) for route in routes], renamed
    planned, renamed = _last_plan[key]
    routes = [route._replace(convert=convert) if converts else route for route, converts in planned]
    routes += [Route((name,), {name: tuple(each.shape)}, obstacle=_OUTSIDE) for name, each in outside.items()]
    architecture = Architecture(
        routes,
        linear_modules_of(model),
        set(filter(DefaultRule(members, modules_of(model)).keeps_in_fp32, members)),
        functools.partial(_write_configs, model),
        model.base_model_prefix,
        _why_unloadable(model, on_load),
        renamed,
        functools.partial(_why_unloadable_packed, model),
        model.config.get_text_config(decoder=True).model_type,
        _has_text_only_class(model.config),
    )
    return with_towers(_with_transposed_stacks(architecture, members, on_load), model)


def _has_text_only_class(config: Any) -> bool:
    text_config = getattr(config, "text_config", None)
    causal_models = import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING
    return type(config) in causal_models and causal_models[type(config)].config_class is type(text_config)


def _with_transposed_stacks(
    architecture: Architecture, members: Mapping[str, Member], on_load: list[Any]
) -> Architecture:
    """transformers transposes some stacks only if their shapes are not its own, so never back. Engines always do."""
    patterns = [
        pattern
        for conversion in on_load
        if any(getattr(operation, "check_dims", False) for operation in getattr(conversion, "operations", ()))
        for pattern in conversion.target_patterns
    ]
    routes = []
    transposed = []
    for route in architecture.routes:
        name = route.inputs[0]
        if name in members and any(re.search(pattern, name) for pattern in patterns):
            transposed.append(next(iter(route.outputs)))
            routes.append(transposing_route(name, tuple(members[name].tensor.shape), transposed[-1]))
        else:
            routes.append(route)
    return architecture._replace(routes=routes, transposed=tuple(transposed))


def _all_that_routes_depend_on(
    model: Any, members: Mapping[str, Member], ties: dict[str, str], on_load: list[Any]
) -> tuple[Any, ...]:
    used = getattr(model, "_weight_conversions", None)
    conversions = [
        (each.source_patterns, each.target_patterns, list(map(type, getattr(each, "operations", ()))))
        for each in (on_load if used is None else used)
    ]
    holders = (
        (name, type(holder), each.tensor.shape) for each in members.values() for name, holder in each.holders.items()
    )
    return type(model), repr((used is None, conversions, ties, vars(model.config), list(members))), *holders


def _plan_routes(
    members: Mapping[str, Member], ties: dict[str, str], convert: Callable[[Tensors], Tensors]
) -> tuple[list[Route], tuple[str, ...]]:
    """Also the stored names that transformers changes. A name is left out if it is tied to one that is stored."""
    names = {name: [key for key in each.holders if ties.get(key) not in each.holders] for name, each in members.items()}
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
    return routes, tuple(name for name in stored if name not in samples)


def _conversions_on_load(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def _why_unloadable(model: Any, on_load: list[Any]) -> str | None:
    """For a quantized folder, transformers adds scales to each conversion of weights. One that splits then raises."""
    for conversion in on_load:
        sources, targets = conversion.source_patterns, conversion.target_patterns
        if hasattr(conversion, "operations") and len(targets) > 1 and all(each.endswith(".weight") for each in sources):
            return (
                f"transformers cannot load {type(model).__name__} quantized, since it splits {sources[0]} as it loads"
            )
    return None


def _why_unloadable_packed(model: Any, packed: Collection[str], dequantizes: bool) -> str | None:
    """transformers initializes a model after loading it, and some then read the weights that it has left packed."""
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

    # Newer releases decode each weight as they read it, if the config asks for that.
    if dequantizes and hasattr(CompressedTensorsHfQuantizer, "get_load_operations"):
        return None
    with torch.device("meta"):
        twin = _unsharded_class(model)(copy.deepcopy(model.config))
    for name, module in twin.named_modules():
        module._is_hf_initialized = False
        if name in packed:
            del module.weight
    try:
        twin.initialize_weights()
    except AttributeError:
        return f"transformers {import_transformers().__version__} cannot load {type(twin).__name__} in four bits"
    return None


def _unsharded_class(model: Any) -> Any:
    """`fully_shard` puts a class of its own, and FSDPModule, before the model's."""
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))


def _with_experts_stored_apart(model: nn.Module, on_load: list[Any]) -> nn.Module:
    """A model that was loaded from stacks would be stored so. Engines skip stacks where they expect each expert."""
    if (used := getattr(model, "_weight_conversions", None)) is None or any(map(splits_experts, used)):
        return model
    return shallow_copy(model, _weight_conversions=[*used, *filter(splits_experts, on_load)])


def splits_experts(conversion: Any) -> bool:
    return any(re.search(r"experts\\?\.\*", pattern) for pattern in conversion.source_patterns)


def renamer_of(model: Any) -> Callable[[str], str]:
    """What `from_pretrained` makes of a stored name, which may be from an old release, short of joining tensors."""
    renamings = [each for each in _conversions_on_load(model) if not hasattr(each, "operations")]
    return lambda name: functools.reduce(lambda key, each: each.rename_source_key(key)[0], renamings, name)


def _ties_of(model: Any) -> dict[str, str] | None:
    """Those that `from_pretrained` makes. None if one no longer holds, as after PEFT's `modules_to_save`."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    params = {plain_name(name): param for name, param in model.named_parameters(remove_duplicate=False)}
    return ties if all(params.get(name) is params.get(other) for name, other in ties.items()) else None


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
    if matrices := _runs_of_rows(samples, convert):
        return Route(tuple(samples), matrices, convert=convert, holds_experts=True)
    return Route(tuple(samples), _shapes(convert(dict(samples))), obstacle=REARRANGED, convert=convert)


def _runs_of_rows(samples: Tensors, convert: Callable[[Tensors], Tensors]) -> dict[str, tuple[int, ...]] | None:
    """If one stack is only cut into equal linear weights: their shapes, in its order. A stack of numbers tells."""
    (name, stack), *others = samples.items()
    if others or stack.dim() != 3:
        return None
    numbers = torch.arange(stack.shape[0] * stack.shape[1] * 2, device="cpu").view(*stack.shape[:2], 2)
    with contextlib.suppress(Exception):  # another kind of conversion may raise anything at such a width
        parts = sorted(convert({name: numbers}).items(), key=lambda item: item[1][0, 0].item())
        are_weights = all(key.endswith(".weight") and part.shape == parts[0][1].shape for key, part in parts)
        if are_weights and torch.equal(torch.cat([part for _, part in parts]), numbers.view(-1, 2)):
            return {key: (len(part), stack.shape[2]) for key, part in parts}
    return None


def _write_configs(model: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    kind, config = _unsharded_class(model), copy.deepcopy(model.config)
    config.architectures = [kind.__name__]
    if _ties_of(model) is None:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    if model._auto_class is None:  # then its code is transformers' own, and any files that this names are not here
        vars(config).pop("auto_map", None)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if model._auto_class is not None:  # its code came with the checkpoint
        custom_object_save(kind, folder)
