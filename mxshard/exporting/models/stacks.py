"""Models whose checkpoints hold stacks of experts. Quantized, engines take those only in other forms.

That is one matrix for each expert, as in other models; or for gpt-oss, a stack with its outputs first.
"""

from __future__ import annotations

import functools
import re

from mxshard.exporting.models.architecture import Architecture, Route, Tensors

GPT_OSS, LLAMA_4 = "gpt_oss", "llama4_text"
# By the `model_type` of the language model: whether its checkpoints store the inputs first.
_IS_INPUTS_FIRST = {
    **dict.fromkeys([GPT_OSS, LLAMA_4, "qwen3_vl_moe_text"], True),
    **dict.fromkeys(["gemma4_text", "granitemoe", "granitemoeshared", "granitemoehybrid"], False),
}
_STACK = re.compile(r"(?P<block>.*\.)(experts\.(?P<kind>gate_up|down)_proj|(?P<old_kind>input|output)_linear\.weight)")
_PERMUTED = re.compile(r"\.self_attn\.[qk]_proj\.weight$")


def quantizable_stacks(architecture: Architecture) -> dict[str, Route]:
    """For each of the source's stacks, its route in such a form."""
    if (is_inputs_first := _IS_INPUTS_FIRST.get(architecture.text_model_type or "")) is None:
        return {}
    routes = {}
    for route in architecture.routes:
        key, shape = next(iter(route.outputs.items()))
        if len(shape) != 3 or not (match := _STACK.fullmatch(key)):
            continue
        count, rows, cols = (shape[0], shape[2], shape[1]) if is_inputs_first else shape
        is_transposed = is_inputs_first != (route.convert is not None)  # the only conversion of these transposes them
        if architecture.text_model_type == GPT_OSS:
            routes[route.inputs[0]] = Route(route.inputs, {key: (count, rows, cols)}, is_transposed=True)
            continue
        parts = (
            ["gate_proj", "up_proj"] if (match["kind"] or match["old_kind"]) in ("gate_up", "input") else ["down_proj"]
        )
        names = [f"{match['block']}experts.{expert}.{part}.weight" for expert in range(count) for part in parts]
        routes[route.inputs[0]] = Route(
            route.inputs,
            dict.fromkeys(names, (rows // len(parts), cols)),
            convert=functools.partial(_matrices, names, is_transposed),
            holds_experts=True,
            is_transposed=is_transposed,
        )
    return routes


def _matrices(names: list[str], is_transposed: bool, tensors: Tensors) -> Tensors:
    (stack,) = tensors.values()
    return dict(zip(names, (stack.mT if is_transposed else stack).flatten(0, 1).chunk(len(names)), strict=True))


def permuted_by_engines(architecture: Architecture) -> set[str]:
    """They permute the rows of Llama 4's queries and keys as they load them, and not every layout's scales."""
    routes = architecture.routes if architecture.text_model_type == LLAMA_4 else ()
    return {name for route in routes for name in route.inputs if _PERMUTED.search(name)}
