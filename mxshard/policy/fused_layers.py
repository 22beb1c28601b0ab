"""The linear layers that inference engines fuse into one, by their names. Under NVFP4 they share a global scale."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from mxshard.formats.recipe import Recipe
from mxshard.policy.default_rule import unwrapped_path

# Engines make one layer of the weights whose names agree once such a part is taken out. The first match counts. Both
# transformers' names and those of checkpoints are here, and a layer is here if any model of vLLM or SGLang fuses it.
_FUSED = {
    layer: re.compile(rf"\b({'|'.join(parts)})\.weight$")
    for layer, parts in {
        "qkv": [
            r"[qkv]_proj|query|key|value|w[qkv]|(?<=attn\.)[qkv]|linear_[qkv]|(query|key|value)_(net|proj)",
            r"w[qr]_du|w[kv]_dv",
            r"[abfg]_proj|[fg]_a_proj|(?<=attn\.)(o_|output_)?gate_proj",  # an attention's gates
            r"weights_proj|index_[qkv]_proj",  # an indexer's
        ],
        "qkv_a": [
            r"q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|kv_proj",
            r"wgate|((?<=compressor\.)|(?<=indexer\.))gate_proj|key_(gate|value)_projection",  # a compressor's
        ],
        "gate_up": [r"gate_proj|up_proj|w1|w3|fc1|fc3|c_fc_[01]"],
        "qkvz": [r"in_proj_(qkv|z)"],
        "ab": [r"in_proj_[ab]"],
        "fg_b": [r"[fg]_b_proj"],
        "mix_inject": [r"input_mix_weight_down|block_inject_weight"],
    }.items()
}
_ORIGINAL_BLOCK = re.compile(r"\.original_module\.(?!weight$)")


def fused_layer_of(name: str) -> str | None:
    """A name that a weight has in common with those that it is fused with."""
    # PEFT's `modules_to_save` keeps the original of a block beside the copy that trains. Each is fused within itself.
    mark, name = "original " if _ORIGINAL_BLOCK.search(name) else "", ".".join(unwrapped_path(name))
    return next((mark + part.sub(f"<{layer}>", name) for layer, part in _FUSED.items() if part.search(name)), None)


def scale_groups(shapes: Mapping[str, Sequence[int]], recipe: Recipe | None) -> dict[str, str]:
    """Of weights that are cast with `recipe`: those that may share a global scale, each with the name of its group."""
    if recipe is None or not recipe.format.has_global_scale:
        return {}
    return {name: layer for name, shape in shapes.items() if len(shape) == 2 and (layer := fused_layer_of(name))}
