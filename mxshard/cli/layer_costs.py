"""What each layer of a traced model costs an H100 SXM, and what it holds. Times are in seconds."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from mxshard.cli.model_trace import Call, Stack, Trace
from mxshard.compute.costs import ATTENTION, BF16_GEMM, CAST, ELEMENTWISE, FP8_GEMM, MEMORY, TRANSPOSITION
from mxshard.compute.decoders.binding import LayerBinding
from mxshard.compute.layers import fused_binding
from mxshard.core.plan import Plan
from mxshard.policy.options import Policy
from mxshard.policy.selection import choose, weights_of


@dataclass
class Layer:
    """One group of FSDP2. The root is all that no single layer holds.

    Attributes:
        trained, frozen: Elements of weights. `trained_cast` and `frozen_cast` are those of them that mxshard casts.
        kept: Bytes that wait for the backward pass. `largest` is the largest tensor of them, in BF16's step.
        input: Bytes that activation checkpointing keeps instead.
        calls, nodes: The operators of BF16's forward pass, and the FP8 nodes that replace some.
        in_fp8: The elements of weights that those nodes multiply.
    """

    trained: int = 0
    trained_cast: int = 0
    frozen: int = 0
    frozen_cast: int = 0
    forward: float = 0
    backward: float = 0
    kept: float = 0
    largest: float = 0
    input: float = 0
    calls: int = 0
    nodes: int = 0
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
    nodes = _fp8_nodes(trace, Plan(Policy(compute=compute), weights, skipped, "fp8"))
    products: dict[Stack, list[Call]] = defaultdict(list)  # of each FP8 node
    for call in trace.calls:
        layer = layer_at(call.stack)
        layer.calls += 1
        if (depth := next((index + 1 for index, each in enumerate(call.stack) if each in nodes), None)) is None:
            _add_call(layer, call, BF16_GEMM, scale)
        elif call.product:
            products[call.stack[:depth]].append(call)
    for stack, calls in products.items():
        _add_node(layer_at(stack), stack[-1], calls, trace)
    for storage, stacks in trace.kept.items():
        layer, size = layer_at(stacks[0]), scale * storage.nbytes()
        layer.largest = max(layer.largest, size)
        layer.kept += size * any(map(nodes.isdisjoint, stacks))
    return list(layers.values())


def _fp8_nodes(trace: Trace, plan: Plan) -> set[nn.Module]:
    """The linear layers, gated MLPs and blocks of experts that the plan runs in FP8, with the traced tokens."""
    plan.choice.attach()
    nodes = {
        module
        for module, elements in trace.inputs.items()
        if (binding := vars(module).get("_mxshard_binding") if isinstance(module, nn.Linear) else fused_binding(module))
        and not isinstance(binding, LayerBinding)
        and elements * trace.scale >= binding.fewest_elements
    }
    plan.choice.detach()
    return nodes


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
    else:  # the casts inside read gate and up, and in the backward pass a gradient too
        forward, backward = CAST * width + 5 * inner, per_gradient * width + (8 + 6 * is_trained) * inner
        kept = (4 + is_trained) * inner
    layer.forward += trace.scale * rows * forward / MEMORY
    layer.backward += trace.scale * rows * backward / MEMORY
    layer.kept += trace.scale * (rows * kept + is_trained * trace.inputs[module])
    layer.nodes += 1
    layer.in_fp8 += sum(param.numel() for param in module.parameters())
