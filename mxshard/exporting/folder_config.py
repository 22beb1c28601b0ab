"""The `config.json` of an export, made from that of its source."""

from __future__ import annotations

import re
from typing import Any

from mxshard.exporting.contents import Contents

Config = dict[str, Any]

_COUNTS_DRAFT_LAYERS = re.compile(
    r"num_(nextn_predict_layers|mtp_layers|mtp_modules)|mtp_(num_\w*layers|transformer_layers)"
)
_ABOUT_AN_EARLIER_EXPORT = "quantization_config", "transformers_weights"


def export_config(source: Config, contents: Contents, transformers_weights: str | None) -> Config:
    """`transformers_weights` names the file that transformers reads, if that is not the usual index."""
    config: Config = _as_stored(source, _has_draft_layers(source, contents)) | {"dtype": "bfloat16"}
    config["quantization_config"] = quantization = contents.report.quantization_config
    parts = [config]
    if contents.architecture.has_text_only_class and "text_config" in config:
        # That class reads nothing else of the config. This copy outlasts a `save_pretrained` of the decoded model, and
        # an engine must not then take those weights for quantized ones.
        config["text_config"]["quantization_config"] = contents.layout.for_transformers_alone(quantization)
        parts.append(config["text_config"])
    if transformers_weights:
        for part in parts:
            part["transformers_weights"] = transformers_weights
    return config


def _has_draft_layers(config: Config, contents: Contents) -> bool:
    """Those for speculative decoding, which transformers does not load. Some are numbered on from the others."""
    depth = (config.get("text_config") or config).get("num_hidden_layers")
    pattern = re.compile(rf"mtp|nextn|(^|model\.)layers\.{depth}\.")
    return any(pattern.search(key) for route in contents.architecture.routes for key in route.outputs)


def _as_stored(config: Config, has_draft_layers: bool) -> Config:
    """A copy of a config, and of those of its parts, that says what the folder holds."""
    stored = {key: value for key, value in config.items() if key not in _ABOUT_AN_EARLIER_EXPORT}
    for key, value in stored.items():
        if isinstance(value, dict):
            stored[key] = _as_stored(value, has_draft_layers)
        elif value and key in ("dtype", "torch_dtype"):
            stored[key] = "bfloat16"
        elif value and _COUNTS_DRAFT_LAYERS.fullmatch(key) and not has_draft_layers:
            stored[key] = 0
    return stored
