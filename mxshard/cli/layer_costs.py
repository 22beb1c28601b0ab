"""What each layer of a traced model holds, and what its two passes cost. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from mxshard.cli.model_trace import ATTENTION, LOSS, Call, Trace
from mxshard.compute import costs
from mxshard.compute.decoders.binding import LayerBinding, least_call, read_layer
from mxshard.compute.layers import GatedBinding, fused_binding
from mxshard.compute.recognition import module_call
from mxshard.compute.stacks import ExpertsBinding
from mxshard.core.plan import Plan
from mxshard.policy.options import Policy
from mxshard.policy.selection import Weight, choose, weights_of


@dataclass
class Layer:
    """One group of FSDP2. The root is all that no single layer holds."""

    with_masters: int = 0  # elements of weights, as are the next two
    trained: int = 0
    cast: int = 0
    loaded: int = 0  # bytes of the frozen weights that have no masters
    sent: int = 0  # bytes of all weights in a gather
    whole: int = 0  # and once they are gathered
    copies: int = 0  # bytes of the casts that autograd keeps, where the parameters are the masters
    first_gradient: int = 0  # bytes of that of the last product's weight
    kept: float = 0  # bytes of the activations that wait for the backward pass
    working: float = 0  # what that pass needs beside them
    input: float = 0  # what checkpointing keeps instead
    forward: float = 0
    backward: float = 0
    host: float = 0


def layers_of(trace: Trace, frozen: str | None, bandwidth: float) -> list[Layer]:
    """The root and then the layers: under `compute="auto"` on Hopper with this `frozen`, or for None in plain BF16."""
    layers = {each: Layer(input=2 * trace.input(each)) for each in (trace.model, *trace.layers)}
    weights = weights_of(trace.model)
    skipped = choose(trace.model, weights, None) if frozen else {weight.name: "" for weight in weights}
    plan = Plan(Policy(compute="auto", frozen=frozen or "masters"), weights, skipped, "fp8")
    fused, in_fp8 = _add_nodes(layers, trace, plan)
    replaced = fused | in_fp8 | ({LOSS} if frozen else set())
    for weight in weights:
        owner = next((each for each in weight.uses[0].ancestors.values() if each in trace.layers), trace.model)
        _add_weight(layers[owner], weight, plan, weight.uses[0].module in replaced)
    for call in trace.calls:
        layer, module = layers[call.place[0]], call.place[1]
        forward, backward = _times(call, module in replaced, module in in_fp8, bandwidth)
        layer.forward += trace.scale * forward
        layer.backward += trace.scale * backward
        layer.host += costs.HOST_FOR_A_CALL * (module not in fused)
        if call.product:
            layer.first_gradient = 2 * call.product[1] * call.product[2] * (call.gradients > 1)
    for storage, views in trace.kept.items():
        if any(module not in replaced for _, module in views):
            size = min(storage.nbytes(), views.total()) if views.keys() <= fused else storage.nbytes()
            layer = layers[next(iter(views))[0]]
            layer.kept += trace.scale * size
            layer.working = max(layer.working, 2 * trace.scale * size)
    root, logits = layers[trace.model], 2 * trace.input(LOSS) * bool(frozen)
    root.kept += logits  # the fused loss keeps them in BF16, and writes their gradient over them
    root.working = max(root.working - logits, root.first_gradient)
    root.backward += 3 * logits / bandwidth
    return list(layers.values())


def _add_weight(layer: Layer, weight: Weight, plan: Plan, is_in_a_node: bool) -> None:
    name, elements = weight.name, weight.param.numel()
    is_cast, is_loaded, is_bytes = name in plan.cast, name in plan.frozen, name in plan.choice.as_bytes
    size = plan.recipe_of(name).format.nbytes(plan.cast[name]) if is_cast else 2 * elements
    whole = size if is_loaded or is_bytes else 2 * elements
    layer.with_masters += elements * (not is_loaded)
    layer.trained += elements * weight.param.requires_grad
    layer.cast += elements * is_cast
    layer.loaded += size * is_loaded
    layer.sent += size
    layer.whole += whole
    layer.copies += whole * (is_cast and not is_loaded and (is_bytes or not is_in_a_node))


def _times(call: Call, is_in_a_node: bool, is_fp8: bool, bandwidth: float) -> tuple[float, float]:
    """Of the two passes. All that a node does between its products costs as much as casting both sides of each."""
    if call.attention:
        return 2 * call.attention / costs.ATTENTION, 5 * call.attention / costs.ATTENTION
    if not call.product:
        time = 0 if is_in_a_node else call.moved / (costs.ELEMENTWISE * bandwidth)
        return time, 2 * time * bool(call.gradients)
    rows, summed, columns = call.product
    time = max(2 * rows * summed * columns / (costs.FP8_GEMM if is_fp8 else costs.BF16_GEMM), call.moved / bandwidth)
    sides = is_in_a_node * rows * (summed + columns) / (costs.ELEMENTWISE * bandwidth)
    transposition = costs.TRANSPOSITION * (is_fp8 and call.gradients > 1)
    return time + costs.CAST * sides, call.gradients * time + (costs.CAST + transposition) * sides


def _add_nodes(layers: dict[nn.Module, Layer], trace: Trace, plan: Plan) -> tuple[set[Any], set[Any]]:
    """Adds what mxshard's nodes keep. Returns the modules inside fused layers, and those that multiply in FP8."""
    plan.choice.attach()
    called = [each for each in trace.inputs if isinstance(each, nn.Module)]  # the outermost come first
    bindings = [vars(each).get("_mxshard_binding") for each in called if type(each) is nn.Linear or fused_binding(each)]
    plan.choice.detach()
    fused: set[Any] = set()
    in_fp8: set[Any] = set()
    for binding in filter(None, bindings):
        module, layer = binding.module, layers[trace.inputs[binding.module][0]]
        if isinstance(binding, LayerBinding):
            _add_fused_layer(layer, binding, trace, fused, in_fp8)
        elif module not in fused and module not in in_fp8 and trace.input(module) >= binding.fewest_elements:
            is_trained = any(param.requires_grad for param in module.parameters())
            in_fp8.update(module.modules())
            layer.host += costs.HOST_FOR_LINEAR if type(module) is nn.Linear else costs.HOST_FOR_GATED
            layer.kept += is_trained * trace.input(module)  # the cast of its input
            if isinstance(binding, GatedBinding):  # gate and up, and the cast of their product
                layer.kept += (4 + is_trained) * trace.input(getattr(module, binding.form.down))
            elif isinstance(binding, ExpertsBinding):  # the cast of gate and up, for each of a token's choices
                layer.kept += trace.input(module, 1) * 2 * binding.sides[1]
                layer.working = trace.input(module, 1) * (2 * binding.sides[0] + 4 * binding.sides[1])
    return fused, in_fp8


def _add_fused_layer(layer: Layer, binding: LayerBinding, trace: Trace, fused: set[Any], in_fp8: set[Any]) -> None:
    form: Any = read_layer(binding.module, least_call(binding.module), binding.fewest_tokens)
    posts = [norm for norm in (form.first.post, form.mlp and form.second.post) if norm]
    fused |= {binding.module, *(norm.module for norm in (form.first.pre, form.second.pre, *posts) if norm)}
    for joined in form.products():
        in_fp8 |= {each.base for each in joined if trace.tokens >= binding.fewest_tokens(joined)}
    has_adapters = any(each.adapter for joined in form.products() for each in joined)
    layer.host += costs.HOST_FOR_A_FUSED_LAYER * (1.5 if has_adapters else 1)  # for 120 kernels, or 80
    layer.kept += 2 * trace.input(binding.module) * (2 + len(posts))  # the input of each half, and of those norms
    if attention := form.attention:  # it gets q, k and v apart, even from one weight; their norms keep q and k
        fused |= {*attention.module.modules(), (binding.module, ATTENTION)}
        widths = attention.outer.base.in_features + sum(each.base.out_features for each in attention.inner)
        layer.kept += trace.tokens * widths * bool(attention.q_norm or attention.k_norm)
        layer.kept += 2 * trace.tokens * attention.outer.base.in_features * (not trace.uses_sdpa)  # its result
    if mlp := form.mlp:
        fused.update(module_call(form.second.body)[0].modules())
        gate_and_up, is_fp8 = trace.tokens * 2 * mlp.outer.base.in_features, mlp.inner[0].base in in_fp8
        layer.kept += gate_and_up * (1 if is_fp8 else 2)
        layer.working = gate_and_up * (3 if is_fp8 and not has_adapters else 5)
