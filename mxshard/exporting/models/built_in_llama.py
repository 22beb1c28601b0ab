"""The built-in model of `launch/train.py`, as transformers' `LlamaForCausalLM`: the same layers under other names."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mxshard.exporting.models.architecture import CONFIG, NOT_LINEAR, Architecture, Route

_PARTS = {
    "embed": "embed_tokens",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
}
_SIDES = {
    "vocab": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "hidden": "intermediate_size",
}


def is_built_in(model_name: str) -> bool:
    """A run knows the built-in model by the text of its config."""
    return model_name.startswith("LlamaConfig(")


def llama_architecture(model_name: str, tensors: Mapping[str, Tensor]) -> Architecture:
    routes = []
    for name, tensor in tensors.items():
        stored = ".".join(_PARTS.get(part, part) for part in name.split("."))
        stored = stored if stored.startswith("lm_head.") else f"model.{stored}"
        module = stored.removesuffix(".weight")
        obstacle = None if module.endswith(("_proj", "lm_head")) else NOT_LINEAR
        routes.append(Route((name,), {stored: tuple(tensor.shape)}, (module,), obstacle))
    linear_modules = [route.modules[0] for route in routes if route.obstacle is None]
    config = json.dumps(_config(model_name))
    return Architecture(
        routes,
        linear_modules,
        set(),
        lambda folder: (folder / CONFIG).write_text(config),
        "model",
        text_model_type="llama",
    )


def _config(model_name: str) -> dict[str, Any]:
    fields = dict(re.findall(r"(\w+)=([^,)]+)", model_name))
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: int(fields[ours]) for ours, theirs in _SIDES.items()},
        "rope_theta": float(fields["rope_base"]),
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": None,  # its tokens are the bytes of UTF-8, and none is special
        "eos_token_id": None,
    }
