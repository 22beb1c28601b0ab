"""`from_pretrained`."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any

import torch

from mxshard.exporting.folder_writer import ONLY_FOR_ENGINES
from mxshard.exporting.models.transformers_models import import_transformers, unsharded_name
from mxshard.policy.options import FOUR_BITS
from mxshard.policy.patterns import check_patterns

_ABOUT_THE_HUB = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    "trust_remote_code",
)
_REFUSED = {
    **dict.fromkeys(["quantization_config", "gguf_file", "state_dict"], "leave it out"),
    **dict.fromkeys(["distributed_config", "tp_plan", "tp_size"], "call fully_shard on the result instead"),
}


def from_pretrained(
    name: str | os.PathLike[str],
    frozen: str | None = None,
    *,
    exclude: Sequence[str] = (),
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads one of transformers' models, with its large weights as frozen bytes. It is never whole in 16 bits.

    A checkpoint in MXFP8, block FP8, NVFP4 or MXFP4 keeps its bytes. Any other of 16 or 32 bits is cast as it is read,
    on the device that `device_map` names, which may not offload. Scales of activations and of the cache are dropped.
    What a checkpoint leaves in 16 bits stays so while it is frozen, unless `enable` is given `frozen` or `select`.
    `save_pretrained()`, a deep copy and a pickle of the model decode all its weights.

    Args:
        name: A folder, or a model on the Hugging Face hub.
        frozen: What to cast to: "mxfp8", which is the default, "nvfp4" or "mxfp4".
        exclude: Globs of parameter or module names, which get plain weights.
        model_class: A class of transformers', such as `AutoModelForSequenceClassification`. By default it is the one
            that the config names.
        options: For that class's `from_pretrained`.
    """
    if not isinstance(name, (str, os.PathLike)):
        raise TypeError(f"name must be a folder or a model on the hub; got {type(name).__name__}")
    if frozen not in (None, "mxfp8", *FOUR_BITS):
        raise ValueError(f'frozen must be "mxfp8", "nvfp4", "mxfp4" or None; got {frozen!r}')
    for option, fix in _REFUSED.items():
        if options.pop(option, None) is not None:
            raise ValueError(f"mxshard.from_pretrained takes no {option}; {fix}")
    transformers = import_transformers()
    from mxshard.loading.quantizer import Request, supplying_entries

    name = os.fspath(name)
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    dtype = dtypes[0] or dtypes[1] or "auto"
    hub = {key: options.pop(key) for key in _ABOUT_THE_HUB if key in options}
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        stored, _ = transformers.PreTrainedConfig.get_config_dict(config or name, **hub)
        if not stored:  # a class would use its defaults
            raise ValueError(
                f"{config or name} has no config.json; for an adapter, load its base, and pass that to "
                "PeftModel.from_pretrained"
            )
        config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
        config, options = config_class.from_pretrained(config or name, return_unused_kwargs=True, **hub, **options)
    parts = [vars(part) for part in (config, *(getattr(config, key, None) for key in config.sub_configs)) if part]
    declared, is_for_engines = _take_quantization(parts), _turn_to_the_files_of_engines(parts)
    if declared and dtype == "auto" and config.dtype is None:  # transformers would take that of the first scales
        dtype = torch.bfloat16
    request = Request(frozen, list(check_patterns("exclude", exclude)), declared, is_for_engines)
    model_class = model_class or _class_named_by(config, transformers, bool(hub.get("trust_remote_code")))
    with supplying_entries():
        return model_class.from_pretrained(
            name, config=config, dtype=dtype, quantization_config=request, **hub | options
        )


def _take_quantization(parts: list[dict[str, Any]]) -> dict[str, Any] | None:
    """From the fields of a config, and of those inside it. It leaves the config of a 16-bit model."""
    outermost = next(filter(None, [fields.pop("quantization_config", None) for fields in parts]), None)
    return outermost if outermost is None or isinstance(outermost, dict) else outermost.to_dict()


def _turn_to_the_files_of_engines(parts: list[dict[str, Any]]) -> bool:
    """If an export has quantized experts only in those."""
    found = [fields for fields in parts if fields.get("transformers_weights") == ONLY_FOR_ENGINES]
    for fields in found:
        del fields["transformers_weights"]
    return bool(found)


def _class_named_by(config: Any, transformers: Any, runs_remote_code: bool) -> Any:
    if config.architectures and not (runs_remote_code and getattr(config, "auto_map", None)):
        return getattr(transformers, unsharded_name(config.architectures[0]), transformers.AutoModelForCausalLM)
    return transformers.AutoModelForCausalLM
