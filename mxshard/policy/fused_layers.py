"""The linear layers that inference engines fuse into one, by their names. Under NVFP4 they share a global scale."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from mxshard.formats.recipe import Recipe
from mxshard.policy.default_rule import unwrapped_path

# Engines make one layer of the weights whose names agree once such a part is taken out.
_FUSED = {
    layer: re.compile(rf"{part}\.weight$")
    for layer, part in {
        "qkv": r"\b([qkv]_proj|query|key|value|w[qkv]|(?<=attn\.)[qkv])",
        "gate_up": r"\b(gate_proj|up_proj|w1|w3|fc1|fc3|c_fc_[01])",
        "qkv_a": r"\b(q_a_proj|kv_a_proj_with_mqa)",
        "qkvz": r"\bin_proj_(qkv|z)",
        "ab": r"\bin_proj_[ab]",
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
