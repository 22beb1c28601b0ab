"""The model that a checkpoint belongs to. Names alone do not say which weights a loader can take quantized."""

from __future__ import annotations

import functools
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub.constants
from torch import Tensor, nn

from mxshard.exporting.models.architecture import (
    CONFIG,
    NOT_LINEAR,
    TIED,
    Architecture,
    Member,
    Route,
    members_of,
    transposing_route,
)
from mxshard.exporting.models.built_in_llama import is_built_in, llama_architecture
from mxshard.exporting.models.transformers_models import (
    model_without_weights,
    pretrained_architecture,
    renamer_of,
    unsharded_name,
)
from mxshard.policy.selection import tied_names
from mxshard.storage.checkpoint import Checkpoint
from mxshard.storage.checkpoint_files import (
    FURTHER_MODULES,
    SPEAKERS,
    WEIGHTS,
    fetch,
    fetch_all_but,
    further_modules_of,
    visible_files,
)

_ABOUT_WEIGHTS = "*.index.json", "adapter_config.json"
_TEMPLATES = "additional_chat_templates"
_CONFIGS = [
    *(CONFIG, "generation_config.json", "*processor_config.json", "chat_template.*", "tokenizer*", "vocab.*"),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "*.model", "*.tiktoken"),
]
_NAME_THE_MODEL = "pass --config with the folder or hub name of its model"


class CheckpointModel(NamedTuple):
    architecture: Architecture
    tensors: dict[str, Tensor]  # the checkpoint's; tied ones are one object
    buffers: set[str]
    modules: dict[str, nn.Module]
    warnings: Sequence[str] = ()
    unknown: Sequence[str] = ()  # the tensors that the model lacks, such as layers for speculative decoding


def model_of_checkpoint(source: Checkpoint, source_name: str | None, config: str | None) -> CheckpointModel:
    """`config` names a folder or a hub model, in place of the one that the source belongs to."""
    if source_name is None:
        raise ValueError("the built-in model has no config.json, so nothing could load its export; pass a source")
    if source.training and config is None and is_built_in(source.training.model_name):
        architecture = llama_architecture(source.training.model_name, source.tensors)
        return CheckpointModel(architecture, source.tensors, set(), {})
    folder = _folder_with_configs(config or (source.training.model_name if source.training else source_name))
    model = model_without_weights(folder)
    members = members_of(model)
    copy_configs = functools.partial(_copy_files, folder)
    architecture = pretrained_architecture(model, members)._replace(write_configs=copy_configs)
    buffers = {name for name, member in members.items() if not isinstance(member.tensor, nn.Parameter)}
    tensors = _with_ties(source.tensors, members) if source.training else source.tensors
    in_memory = CheckpointModel(architecture, tensors, buffers, dict(model.named_modules()))
    return in_memory if source.training else _as_stored(in_memory, model)


def _folder_with_configs(name: str) -> Path:
    try:
        if huggingface_hub.constants.HF_HUB_OFFLINE:  # a cache may lack what no loader reads, such as the model's card
            path = fetch(name, _CONFIGS)
        else:
            path = fetch_all_but(name, WEIGHTS, [f"{FURTHER_MODULES}/*", SPEAKERS])
    except OSError as error:
        raise OSError(f"the configs of the source were not found ({error}); {_NAME_THE_MODEL}") from error
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}, which an export of the source needs; {_NAME_THE_MODEL}")
    return folder


def _copy_files(folder: Path, draft: Path) -> None:
    """All files but the weights. Of the subfolders, which may hold data or logs, only those that a loader reads."""
    subfolders = [_TEMPLATES, *further_modules_of(folder)]
    for path in visible_files(folder, "*"):
        if path.is_file() and (path.name == SPEAKERS or not any(map(path.match, [*WEIGHTS, *_ABOUT_WEIGHTS]))):
            shutil.copyfile(path, draft / path.name)
        elif path.is_dir() and any(map(path.match, subfolders)) and not draft.is_relative_to(path.resolve()):
            shutil.copytree(path, draft / path.name, copy_function=shutil.copyfile)
    config = json.loads((draft / CONFIG).read_bytes())
    if config.get("architectures"):
        config["architectures"] = list(map(unsharded_name, config["architectures"]))
    (draft / CONFIG).write_text(json.dumps(config))


def _with_ties(tensors: Mapping[str, Tensor], members: Mapping[str, Member]) -> dict[str, Tensor]:
    """A training checkpoint has the names of the model in memory, and a copy under each name of a tied weight."""
    for name, member in members.items():
        if name not in tensors:
            raise ValueError(f"the source lacks {name}, which the model of its {CONFIG} has; {_NAME_THE_MODEL}")
        _check_shape(name, tensors[name], tuple(member.tensor.shape))
    tied = {each: tensors[name] for name, member in members.items() for each in member.holders}
    if extra := tensors.keys() - tied.keys():
        raise ValueError(f"the source has {min(extra)}, which the model of its {CONFIG} lacks; {_NAME_THE_MODEL}")
    return tied


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} is {tuple(tensor.shape)} in the source, and {shape} by {CONFIG}; {_NAME_THE_MODEL}")


def _as_stored(in_memory: CheckpointModel, model: Any) -> CheckpointModel:
    """The same for safetensors files. Their names are those that a loader expects already, and stay. But stacks of
    experts are split or transposed, if engines expect that.
    """
    routes_of = {name: route for route in in_memory.architecture.routes for name in (*route.inputs, *route.outputs)}
    prefix, renamed = f"{model.base_model_prefix}.", renamer_of(model)  # `from_pretrained` adds it or takes it away

    def readings(name: str) -> list[str]:
        return [key for each in (name, renamed(name)) for key in (each, prefix + each, each.removeprefix(prefix))]

    keys, lacking = {key for name in in_memory.tensors for key in readings(name)}, []
    for route in in_memory.architecture.routes:
        stored = [name in keys for name in route.outputs]
        is_covered = keys.issuperset(route.inputs) or (all(stored) if route.convert else any(stored))
        if not is_covered and in_memory.buffers.isdisjoint(route.inputs):
            missing = min(route.outputs.keys() - keys)
            lacking.append(f"the source lacks {missing}, which the model of its {CONFIG} has")
            # Some bare vectors are only for training, and `from_pretrained` makes them. A layer's own are needed.
            if len(route.outputs[missing]) > 1 or re.search(r"\.weight$|\.\d+\.", missing):
                raise ValueError(f"{lacking[-1]}; {_NAME_THE_MODEL}")
    routes, kept_in_fp32, buffers = [], set(), set()
    unknown = []
    transposed = []
    for names in tied_names(in_memory.tensors):
        name, tensor = names[0], in_memory.tensors[names[0]]
        key = next((key for key in readings(name) if key in routes_of), name)
        route = routes_of.get(key, Route((), {}))
        unknown += [] if route.inputs else names
        is_transposed = not route.outputs.keys().isdisjoint(in_memory.architecture.transposed)
        transposed += [name] if is_transposed else []
        if is_transposed and tensor.mT.shape in route.outputs.values():  # as `save_pretrained` leaves it
            routes.append(transposing_route(name, tuple(tensor.shape), name))
        elif route.holds_experts and route.inputs == (name,):
            routes.append(route)
        else:
            _check_shape(name, tensor, route.outputs.get(key, tuple(tensor.shape)))
            obstacle = TIED if len(names) > 1 else route.obstacle or (NOT_LINEAR if tensor.dim() != 2 else None)
            outputs = dict.fromkeys(names, tuple(tensor.shape))
            routes.append(Route((name,), outputs, route.modules, obstacle, holds_experts=route.holds_experts))
        if not in_memory.architecture.kept_in_fp32.isdisjoint(route.inputs):
            kept_in_fp32.add(name)
        if not in_memory.buffers.isdisjoint(route.inputs):
            buffers.add(name)
    architecture = in_memory.architecture._replace(
        routes=routes, kept_in_fp32=kept_in_fp32, transposed=tuple(transposed)
    )
    return in_memory._replace(architecture=architecture, buffers=buffers, warnings=lacking, unknown=unknown)
