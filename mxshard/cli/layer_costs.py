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

FP8, BF16, FP32 = 1, 2, 4  # bytes of an element
_ATTENTION_BACKWARD = 2.5  # it has five products, where the forward pass has two
_LOSS_PASSES = 3  # the fused loss reads the logits twice, and writes their gradient over them
_HOST_WITH_ADAPTERS = 120 / 80  # a fused layer's kernels with them, and without


@dataclass
class Layer:
    """One group of FSDP2. The root is all that no single layer holds."""

    with_masters: int = 0  # elements of weights, as are the next two
    trained: int = 0
    cast: int = 0
    loaded: int = 0  # bytes of the frozen weights that have no masters
    sent: int = 0  # bytes of all weights in a gather
    whole: int = 0  # their bytes once they are gathered
    copies: int = 0  # bytes of the casts that autograd keeps, where the parameters are the masters
    first_gradient: int = 0  # bytes of the gradient of the last product's weight
    kept: float = 0  # bytes of the activations that wait for the backward pass
    working: float = 0  # bytes that this pass needs beside them
    input: float = 0  # bytes that checkpointing keeps instead
    forward: float = 0  # the GPU's time, as is the next
    backward: float = 0
    host: float = 0  # Python's time for both passes

    @property
    def runs(self) -> bool:
        return self.host > 0


def layers_of(trace: Trace, frozen: str | None, bandwidth: float) -> list[Layer]:
    """The root and then the layers: under `compute="auto"` on Hopper with this `frozen`, or for None in plain BF16."""
    layers = {each: Layer(input=BF16 * trace.input(each)) for each in (trace.model, *trace.layers)}
    weights = weights_of(trace.model)
    skipped = choose(trace.model, weights, None) if frozen else {weight.name: "" for weight in weights}
    plan = Plan(Policy(compute="auto", frozen=frozen or "masters"), weights, skipped, "fp8")
    fused, in_fp8 = _add_nodes(layers, trace, plan)
    replaced = fused | in_fp8 | ({LOSS} if frozen else set())
    for weight in weights:
        owner = next((each for each in weight.uses[0].ancestors.values() if each in trace.layers), trace.model)
        _add_weight(layers[owner], weight, plan, weight.uses[0].module in replaced)
    for call in trace.calls:
        owner, module = call.place
        layer = layers[owner]
        forward, backward = _times(call, module in replaced, module in in_fp8, bandwidth)
        layer.forward += trace.scale * forward
        layer.backward += trace.scale * backward
        layer.host += 0 if module in fused else costs.HOST_FOR_A_CALL
        if call.product:
            _, summed, columns = call.product
            layer.first_gradient = BF16 * summed * columns if call.gradients > 1 else 0
    for storage, views in trace.kept.items():
        if any(module not in replaced for _, module in views):
            size = min(storage.nbytes(), views.total()) if views.keys() <= fused else storage.nbytes()
            owner, _ = next(iter(views))
            layers[owner].kept += trace.scale * size
            layers[owner].working = max(layers[owner].working, 2 * trace.scale * size)  # a gradient in, and one out
    root = layers[trace.model]
    logits = BF16 * trace.input(LOSS) if frozen else 0  # the fused loss keeps them
    root.kept += logits
    root.working = max(root.working - logits, root.first_gradient)
    root.backward += _LOSS_PASSES * logits / bandwidth
    return list(layers.values())


def _add_weight(layer: Layer, weight: Weight, plan: Plan, is_in_a_node: bool) -> None:
    name = weight.name
    elements = weight.param.numel()
    is_cast = name in plan.cast
    is_bytes = name in plan.choice.as_bytes
    size = plan.recipe_of(name).format.nbytes(plan.cast[name]) if is_cast else BF16 * elements
    layer.trained += elements if weight.param.requires_grad else 0
    layer.cast += elements if is_cast else 0
    layer.sent += size
    if name in plan.frozen:
        layer.loaded += size
        layer.whole += size
        return
    whole = size if is_bytes else BF16 * elements
    layer.with_masters += elements
    layer.whole += whole
    if is_cast and (is_bytes or not is_in_a_node):
        layer.copies += whole


def _times(call: Call, is_in_a_node: bool, is_fp8: bool, bandwidth: float) -> tuple[float, float]:
    """Of the two passes. All that a node does between its products costs as much as casting both sides of each."""
    if call.attention:
        operations = 2 * call.attention  # a multiply-add is two
        return operations / costs.ATTENTION, _ATTENTION_BACKWARD * operations / costs.ATTENTION
    if not call.product:
        time = 0 if is_in_a_node else call.moved / (costs.ELEMENTWISE * bandwidth)
        return time, 2 * time if call.gradients else 0  # a derivative moves about twice the bytes
    rows, summed, columns = call.product
    time = max(2 * rows * summed * columns / (costs.FP8_GEMM if is_fp8 else costs.BF16_GEMM), call.moved / bandwidth)
    sides = rows * (summed + columns) / (costs.ELEMENTWISE * bandwidth) if is_in_a_node else 0
    transposition = costs.TRANSPOSITION if is_fp8 and call.gradients > 1 else 0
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
        module = binding.module
        owner, _ = trace.inputs[module]
        if isinstance(binding, LayerBinding):
            _add_fused_layer(layers[owner], binding, trace, fused, in_fp8)
        elif module not in fused and module not in in_fp8 and trace.input(module) >= binding.fewest_elements:
            in_fp8.update(module.modules())
            _add_fp8_module(layers[owner], binding, trace)
    return fused, in_fp8


def _add_fp8_module(layer: Layer, binding: Any, trace: Trace) -> None:
    """A linear layer, a gated MLP or a stack of experts, outside a fused layer."""
    module = binding.module
    kept_cast = FP8 if any(param.requires_grad for param in module.parameters()) else 0  # for a weight's gradient
    layer.host += costs.HOST_FOR_LINEAR if type(module) is nn.Linear else costs.HOST_FOR_GATED
    layer.kept += kept_cast * trace.input(module)
    if isinstance(binding, GatedBinding):  # gate and up, and the cast of their product
        layer.kept += (2 * BF16 + kept_cast) * trace.input(getattr(module, binding.form.down))
    elif isinstance(binding, ExpertsBinding):
        rows = trace.input(module, 1)  # one for each of a token's choices
        gate_and_up = 2 * binding.sides[1]
        layer.kept += rows * FP8 * gate_and_up
        layer.working = rows * BF16 * (binding.sides[0] + gate_and_up)


def _add_fused_layer(layer: Layer, binding: LayerBinding, trace: Trace, fused: set[Any], in_fp8: set[Any]) -> None:
    form: Any = read_layer(binding.module, least_call(binding.module), binding.fewest_tokens)
    post_norms = [norm for norm in (form.first.post, form.mlp and form.second.post) if norm]
    fused |= {binding.module, *(norm.module for norm in (form.first.pre, form.second.pre, *post_norms) if norm)}
    for joined in form.products():
        in_fp8 |= {each.base for each in joined if trace.tokens >= binding.fewest_tokens(joined)}
    has_adapters = any(each.adapter for joined in form.products() for each in joined)
    layer.host += costs.HOST_FOR_A_FUSED_LAYER * (_HOST_WITH_ADAPTERS if has_adapters else 1)
    layer.kept += BF16 * trace.input(binding.module) * (2 + len(post_norms))  # the inputs of both halves, and of those
    if attention := form.attention:  # it gets q, k and v apart, even from one weight
        fused |= {*attention.module.modules(), (binding.module, ATTENTION)}
        if attention.q_norm or attention.k_norm:  # they keep q and k, which are half of q, k, v and the result
            widths = attention.outer.base.in_features + sum(each.base.out_features for each in attention.inner)
            layer.kept += BF16 * trace.tokens * widths // 2
        if not trace.uses_sdpa:  # which would keep its result itself
            layer.kept += BF16 * trace.tokens * attention.outer.base.in_features
    if mlp := form.mlp:
        fused.update(module_call(form.second.body)[0].modules())
        gate_and_up = trace.tokens * 2 * mlp.outer.base.in_features
        is_fp8 = mlp.inner[0].base in in_fp8
        layer.kept += gate_and_up * (FP8 if is_fp8 else BF16)
        layer.working = gate_and_up * (BF16 + FP8 if is_fp8 and not has_adapters else 2 * BF16 + FP8)
