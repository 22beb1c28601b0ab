"""What each layer of a traced model costs an H100 SXM, and what it holds. Times are in seconds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import nn

from mxshard.cli.model_trace import Call, CausalLoss, Stack, Trace
from mxshard.compute.costs import ATTENTION, BF16_GEMM, CAST, ELEMENTWISE, FP8_GEMM, MEMORY, TRANSPOSITION
from mxshard.compute.decoders.binding import LayerBinding, least_call, read_layer
from mxshard.compute.decoders.forms import LayerForm
from mxshard.compute.decoders.linears import LinearForm
from mxshard.compute.layers import fused_binding
from mxshard.compute.recognition import module_call
from mxshard.compute.stacks import is_transformers_experts
from mxshard.core.plan import Plan
from mxshard.policy.options import Policy
from mxshard.policy.selection import choose, weights_of

_LAUNCHES_WITH_ADAPTERS = 1.5  # a fused layer launches about 120 kernels with LoRA, and 80 without


@dataclass
class Layer:
    """One group of FSDP2. The root is all that no single layer holds.

    Attributes:
        trained, frozen: Elements of weights. `trained_cast` and `frozen_cast` are those of them that mxshard casts.
        kept: Bytes that wait for the backward pass. `working` is what that pass needs beside them.
        input: Bytes that activation checkpointing keeps instead.
        calls, nodes: The operators of BF16's forward pass, and the FP8 nodes that replace some.
        fused, fused_calls: 1 for a fused decoder layer, or more if it has adapters; and the operators that it replaces.
        in_fp8: The elements of weights that are multiplied in FP8.
    """

    trained: int = 0
    trained_cast: int = 0
    frozen: int = 0
    frozen_cast: int = 0
    forward: float = 0
    backward: float = 0
    kept: float = 0
    working: float = 0
    input: float = 0
    calls: int = 0
    nodes: int = 0
    fused: float = 0
    fused_calls: int = 0
    in_fp8: int = 0

    @property
    def elements(self) -> int:
        return self.trained + self.frozen

    @property
    def cast(self) -> int:
        return self.trained_cast + self.frozen_cast


def layers_of(trace: Trace, compute: str) -> list[Layer]:
    """The root, and then the layers. A layer is an outermost member of a list, unless it has no modules inside."""
    model, scale = trace.model, trace.scale
    owners: dict[nn.Module, list[nn.Module]] = defaultdict(list)
    layers = {model: Layer()}
    for members in (each for each in model.modules() if isinstance(each, nn.ModuleList) and each not in owners):
        for member in (each for each in members if any(True for _ in each.children())):
            layers[member] = Layer(input=2 * scale * trace.inputs.get(member, 0))
            for module in member.modules():
                owners[module].append(member)

    def layer_at(stack: Stack) -> Layer:
        return layers[next((module for module in stack if module in layers and module is not model), model)]

    weights = weights_of(model)
    skipped = choose(model, weights, None)
    for name, param, uses in weights:
        holder, *others = {owner for use in uses for owner in owners.get(use.module, [model])}
        layer, elements = layers[model if others else holder], param.numel()
        if param.requires_grad:
            layer.trained += elements
            layer.trained_cast += elements * (name not in skipped)
        else:
            layer.frozen += elements
            layer.frozen_cast += elements * (name not in skipped)

    # As on Hopper, whatever this machine has.
    nodes, decoders = _bound_modules(trace, Plan(Policy(compute=compute), weights, skipped, "fp8"))
    fused: set[nn.Module] = set()  # the modules that a fused layer, or the fused loss, does not call
    before_attention: set[nn.Module] = set()  # the attention modules that are still rotating their queries and keys
    for module, binding in decoders.items():
        form = read_layer(module, least_call(module), binding.fewest_tokens)
        fused |= _add_decoder(layers[owners.get(module, [model])[0]], form, binding, trace)
        before_attention |= {form.attention.module} if form.attention else set()
    replaced = nodes | fused
    losses = {module for module in trace.inputs if isinstance(module, CausalLoss) and compute != "decoded"}
    products: dict[Stack, list[Call]] = defaultdict(list)  # of each FP8 node
    for call in trace.calls:
        layer, innermost = layer_at(call.stack), call.stack[-1] if call.stack else model
        layer.calls += 1
        if call.product or call.attention:
            before_attention.discard(innermost)
        if not fused.isdisjoint(call.stack) or innermost in before_attention or innermost in decoders:
            layer.fused_calls += 1
        elif depth := next((index + 1 for index, each in enumerate(call.stack) if each in nodes), 0):
            if call.product:
                products[call.stack[:depth]].append(call)
        elif innermost not in losses:
            _add_call(layer, call, BF16_GEMM, scale)
    for stack, calls in products.items():
        _add_node(layer_at(stack), stack[-1], calls, trace)
    for loss in losses:
        _add_loss(layers[model], scale * trace.inputs[loss])
    for storage, stacks in trace.kept.items():
        if losses.isdisjoint(stacks[0]):
            layer, size = layer_at(stacks[0]), scale * storage.nbytes()
            layer.working = max(layer.working, 2 * size)
            layer.kept += size * any(map(replaced.isdisjoint, stacks))
    return list(layers.values())


def _bound_modules(trace: Trace, plan: Plan) -> tuple[set[nn.Module], dict[nn.Module, LayerBinding]]:
    """The linear layers, gated MLPs and blocks of experts that run in FP8 with the traced tokens, and fused layers."""
    plan.choice.attach()
    nodes, decoders = set(), {}
    for module, elements in trace.inputs.items():
        binding = vars(module).get("_mxshard_binding") if isinstance(module, nn.Linear) else fused_binding(module)
        if isinstance(binding, LayerBinding):
            decoders[module] = binding
        elif binding and elements * trace.scale >= binding.fewest_elements:
            nodes.add(module)
    plan.choice.detach()
    return nodes, decoders


def _add_passes(layer: Layer, tokens: float, forward: float, backward: float, kept: float = 0) -> None:
    """The last three are bytes for a token."""
    layer.forward += tokens * forward / ELEMENTWISE
    layer.backward += tokens * backward / ELEMENTWISE
    layer.kept += tokens * kept


def _add_loss(root: Layer, logits: float) -> None:
    """It keeps the BF16 logits and writes their gradient over them, from which the head makes its weight's."""
    _add_passes(root, logits, forward=2, backward=4, kept=2)
    root.working = max(root.working, root.trained)


def _add_decoder(layer: Layer, form: LayerForm, binding: LayerBinding, trace: Trace) -> set[nn.Module]:
    """Adds the two nodes of a fused layer, and returns the modules whose work they do."""
    norms = [form.first.pre, form.first.post, form.second.pre, form.second.post if form.mlp else None]
    modules = {norm.module for norm in norms if norm}
    stream = trace.scale * trace.inputs[binding.module]
    _add_passes(layer, stream, forward=2 * 6, backward=2 * 2)  # the two sums with the residual stream
    for _ in modules:  # a norm keeps its input, and its derivative reads that and a gradient, and writes another
        _add_passes(layer, stream, forward=2, backward=6, kept=2)
    for linears in form.products():
        tokens = stream / form.products()[0][0].base.in_features
        is_fp8 = tokens >= binding.fewest_tokens(linears)
        _add_projection(layer, linears, tokens, is_fp8)
        outputs = sum(each.base.out_features for each in linears)
        if form.attention and linears[0] is form.attention.inner[0]:  # the rotation; only norms need its input again
            kept = 2 * outputs * bool(form.attention.q_norm or form.attention.k_norm)
            _add_passes(layer, tokens, 4 * outputs, 2 * outputs + kept, kept)
            modules.update(form.attention.module.children())
        elif form.mlp and linears[0] is form.mlp.inner[0]:  # the activation, which keeps gate and up
            kept = outputs * (1 if is_fp8 else 2)
            _add_passes(layer, tokens, (2 + is_fp8) * outputs, outputs + kept, kept)
            layer.working = tokens * outputs * (3 if is_fp8 and not linears[0].adapter else 5)
            modules.add(cast(nn.Module, module_call(form.second.body)[0]))
    has_adapters = any(each.adapter for linears in form.products() for each in linears)
    layer.fused += _LAUNCHES_WITH_ADAPTERS if has_adapters else 1
    return modules


def _add_projection(layer: Layer, linears: Sequence[LinearForm], tokens: float, is_fp8: bool) -> None:
    """Its products, and the writing of their operands by the passes around it."""
    inputs = linears[0].base.in_features
    outputs = sum(each.base.out_features for each in linears)
    is_trained = any(each.base.weight.requires_grad for each in linears)
    has_adapters = any(each.adapter for each in linears)
    moved = (1 if is_fp8 else 2) * (inputs * outputs + tokens * inputs) + 2 * tokens * outputs
    product = max(2 * tokens * inputs * outputs / (FP8_GEMM if is_fp8 else BF16_GEMM), moved / MEMORY)
    layer.forward += product
    layer.backward += product * (1 + is_trained)
    layer.in_fp8 += inputs * outputs * is_fp8
    operand = 1 + 2 * has_adapters if is_fp8 else 2  # adapters read BF16 values beside the cast
    forward = operand * inputs
    backward = operand * outputs
    if is_trained:  # the input is made again
        backward += (2 + operand) * inputs + TRANSPOSITION * is_fp8 * (inputs + outputs)
    if has_adapters:  # thin products read one side and add to the other; both gradients read a side again
        forward += 2 * inputs + 4 * outputs
        backward += 10 * inputs + 4 * outputs
    _add_passes(layer, tokens, forward, backward)


def _add_call(layer: Layer, call: Call, gemm_rate: float, scale: float) -> None:
    if call.attention:
        time, backward = 2 * call.attention / ATTENTION, 2.5
    elif call.product:
        time, backward = max(2 * math.prod(call.product) / gemm_rate, call.moved / MEMORY), call.gradients
    else:
        time, backward = call.moved / ELEMENTWISE, 2 * bool(call.gradients)
    layer.forward += scale * time
    layer.backward += scale * time * backward


def _add_node(layer: Layer, module: nn.Module, calls: list[Call], trace: Trace) -> None:
    """The last product has the sides of a linear layer, or those of a gated MLP's way down."""
    for call in calls:
        _add_call(layer, call._replace(moved=call.moved // 2), FP8_GEMM, trace.scale)
    assert calls[-1].product is not None
    rows, inner, width = calls[-1].product
    is_trained = any(param.requires_grad for param in module.parameters())
    per_gradient = CAST + 2 * TRANSPOSITION * is_trained
    if isinstance(module, nn.Linear):
        forward, backward = CAST * inner, CAST * width + TRANSPOSITION * is_trained * (inner + width)
        kept = 0
    elif is_transformers_experts(module):  # gate and up are kept as a cast, and no operand is transposed
        forward = CAST * width + 7 * inner
        backward = CAST * width + (6 + is_trained) * inner
        kept = 2 * inner
    else:  # the casts inside read gate and up, and in the backward pass a gradient too
        forward, backward = CAST * width + 5 * inner, per_gradient * width + (8 + 6 * is_trained) * inner
        kept = (4 + is_trained) * inner
    layer.forward += trace.scale * rows * forward / MEMORY
    layer.backward += trace.scale * rows * backward / MEMORY
    layer.kept += trace.scale * (rows * kept + is_trained * trace.inputs[module])
    layer.nodes += 1
    layer.in_fp8 += sum(param.numel() for param in module.parameters())
