"""How each cast weight is held and multiplied, and why. Only shapes, modules and the device decide, never a clock."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mxshard.compute.layers import PATCHED, Binding, GatedBinding, has_own_forward, obstacle_inside
from mxshard.compute.recognition import gated_form
from mxshard.policy.options import Policy, has_fp8_gemm
from mxshard.policy.report import Report
from mxshard.policy.selection import Weight
from mxshard.tensors.gemm import has_mxfp8_gemm

SHORTEST_SIDE = 1024  # below it, casting the activations costs far more than the faster product saves

# Seconds on an H100: what FP8 saves of a multiply-add in each of a layer's three products, and a byte of traffic.
_SAVED, _BYTE = 6 * (1 / 670e12 - 1 / 1300e12), 1 / 2.8e12
_CAST_BYTES, _SHIFT_BYTES = 5, 6  # in a step, for an element of an operand and of a weight
# The host's extra time for a node. A step may be bound by the host, so the GPU must save at least as much.
_HOST_FOR_LINEAR, _HOST_FOR_GATED = 120e-6, 200e-6
_SLOWER_ON_BLACKWELL = 8  # there the host's time is longer, and the products are shorter


def fewest_tokens(inputs: int, outputs: int, device: torch.device, *, is_gated: bool = False) -> int | None:
    """From how many tokens FP8 pays for a linear layer, or for a gated MLP that is `outputs` wide inside."""
    if device.type != "cuda" or not has_fp8_gemm(device):
        return None
    elements, host = inputs * outputs * (3 if is_gated else 1), _HOST_FOR_GATED if is_gated else _HOST_FOR_LINEAR
    cast = 2 * inputs if is_gated else inputs + outputs  # a gated MLP's inner casts replace its own elementwise work
    saved = elements * _SAVED - cast * _CAST_BYTES * _BYTE
    host *= _SLOWER_ON_BLACKWELL if has_mxfp8_gemm(device) else 1
    return math.ceil((host + elements * _SHIFT_BYTES * _BYTE) / saved) if saved > 0 else None


class Plan:
    """What a policy does to each weight. Making one changes nothing.

    Args:
        tensor_parallel: The shape of this rank's shard of each weight that tensor parallelism cuts.

    Attributes:
        cast, skipped, fp8, decoded, frozen: As in a `Report`.
        products: The weights that are multiplied together: one, or a gate and its up.
    """

    def __init__(
        self,
        policy: Policy,
        weights: Sequence[Weight],
        skipped: dict[str, str],
        device: torch.device,
        tensor_parallel: Mapping[str, tuple[int, ...]] = {},
    ) -> None:
        self.policy, self.skipped, self._device, self._is_auto = policy, skipped, device, policy.compute == "auto"
        cast = [weight for weight in weights if weight.name not in skipped]
        self.cast = {name: tuple(param.shape) for name, param, _ in cast}
        self.frozen = tuple(name for name, param, _ in cast if policy.frozen == "mxfp8" and not param.requires_grad)
        self.decoded: dict[str, str] = {}
        self._bindings: dict[nn.Module, Binding] = {}
        self._tokens: dict[str, int | None] = {}  # the fewest, for a weight in its own layer
        self._gated: dict[str, GatedBinding | str] = {}  # for the weights of an MLP: its binding, or why it has none
        for weight in cast if policy.compute != "decoded" else ():
            if reason := self._reason_to_decode(weight, weight.name in tensor_parallel):
                self.decoded[weight.name] = reason
            else:
                self._plan_linear(weight, tensor_parallel.get(weight.name, weight.param.shape))
        self.products: list[tuple[str, ...]] = [(name,) for name in self._tokens]
        names = {use.module: weight.name for weight in cast if weight.name in self._tokens for use in weight.uses}
        for module in dict.fromkeys(
            use.parent for weight in cast if weight.name in self._tokens for use in weight.uses
        ):
            self._plan_gated(module, names)
        for name in [name for name, tokens in self._tokens.items() if tokens is None]:
            if not isinstance(self._gated.get(name), GatedBinding):
                self.decoded[name] = "FP8 does not pay for it on this device"
        self.fp8 = tuple(name for name in self._tokens if name not in self.decoded)

    def attach(self) -> None:
        for binding in self._bindings.values():
            binding.attach()

    def detach(self) -> None:
        for binding in self._bindings.values():
            binding.detach()

    def report(self, *, notes: Sequence[str] = (), **fields: Any) -> Report:
        """`fields` are those that the way of sharding knows."""
        notes = list(notes)
        if self.decoded and not self.fp8 and not self._is_auto:
            example = "{} ({})".format(*next(iter(self.decoded.items())))
            notes.append(f'compute="fp8" changes nothing here, since every cast weight is decoded, such as {example}.')
        if self.policy.frozen == "mxfp8" and not self.frozen:
            notes.append(
                'frozen="mxfp8" changes nothing here, since no cast weight is frozen. Freeze the weights first.'
            )
        own: dict[str, Any] = {"cast": dict(self.cast), "skipped": dict(self.skipped), "decoded": dict(self.decoded)}
        own |= dict.fromkeys(["mxfp8_bytes", "bf16_bytes", "exchange_bytes"], 0)
        paths = {name: self._path_of(name) for name in self.fp8}
        return Report(**own | fields, notes=tuple(notes), fp8=self.fp8, frozen=self.frozen, paths=paths)

    def _reason_to_decode(self, weight: Weight, is_tensor_parallel: bool) -> str | None:
        modules = [use.module for use in weight.uses]
        if weight.param.dim() > 2:
            return "a stack of matrices, for which a grouped FP8 GEMM does not repay its casts"
        if min(weight.param.shape) < SHORTEST_SIDE:
            return f"too small to gain: a side is under {SHORTEST_SIDE}"
        if all(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in modules):
            return "an embedding, which is not multiplied"
        whole = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
        if any(isinstance(holder, whole) for use in weight.uses for holder in (use.module, use.parent)):
            return "multiplied inside one of torch's own functions"
        if any("parametrizations" in use.path for use in weight.uses):
            return "parametrized, so its layer multiplies another tensor"
        if is_tensor_parallel and not all(map(_is_plain_linear, modules)):
            return "tensor-parallel, and not in a plain nn.Linear"
        if self._is_auto and not any(map(_is_plain_linear, modules)):
            return 'not in a plain nn.Linear, and so left to compute="fp8"'
        return None

    def _plan_linear(self, weight: Weight, local_shape: Sequence[int]) -> None:
        tokens = fewest_tokens(local_shape[1], local_shape[0], self._device) if self._is_auto else 1
        self._tokens[weight.name] = tokens
        for module in (use.module for use in weight.uses if tokens and _is_plain_linear(use.module)):
            self._bindings[module] = Binding(module, tokens * weight.param.shape[1], has_mxfp8_gemm(self._device))  # type: ignore[operator]

    def _plan_gated(self, module: nn.Module | None, names: Mapping[nn.Module, str]) -> None:
        layers = [] if module is None else [child for child in module.children() if child in names]
        if module is None or not _has_the_shapes_of_a_gated_mlp(layers):
            return
        reason = obstacle_inside(module.children()) or (None if has_own_forward(module) else PATCHED)
        reason = reason or (None if all(map(_is_plain_linear, layers)) else PATCHED)
        if has_mxfp8_gemm(self._device):
            reason = "Blackwell's products are not fused"
        elif any(layer.bias is not None for layer in layers):
            reason = "biases"
        elif any(side % 16 for layer in layers for side in self.cast[names[layer]]):
            reason = "a side is not a multiple of 16"
        form = None if reason else gated_form(module)
        if form is None or not all(name is None or module._modules[name] in names for name in form[:3]):
            self._gated |= {names[layer]: reason or "its forward computes something else" for layer in layers}
            return
        gate, up, down = (name and names[module._modules[name]] for name in form[:3])  # type: ignore[index]
        width, inner = self.cast[down]  # type: ignore[index]
        if tokens := fewest_tokens(width, inner, self._device, is_gated=True) if self._is_auto else 1:
            self._bindings[module] = binding = GatedBinding(module, tokens * width, form)
            self._gated |= {names[layer]: binding for layer in layers}
            if gate and up and (gate,) in self.products and (up,) in self.products:
                self.products = [each for each in self.products if each not in ((gate,), (up,))] + [(gate, up)]

    def _path_of(self, name: str) -> str:
        gated, tokens, path = self._gated.get(name), self._tokens[name], "FP8 GEMMs"
        if isinstance(gated, GatedBinding):
            is_patched = not has_own_forward(gated.module) or "forward" not in vars(gated.module)
            if not (reason := PATCHED if is_patched else gated.obstacle(gated.module)):
                tokens = gated.fewest_elements // getattr(gated.module, gated.form.gate).in_features
                path += " in a gated MLP"
            gated = reason
        if tokens is None:
            path = "decoded"
        elif self._is_auto:
            path += f", from {tokens:,} tokens"
        return f"{path}; not fused: {gated}" if gated else path


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and has_own_forward(module)


def _has_the_shapes_of_a_gated_mlp(layers: Sequence[nn.Module]) -> bool:
    """Two layers from some width to another and one back; or one to twice that other, and one back."""
    sides = [(layer.in_features, layer.out_features) for layer in layers if isinstance(layer, nn.Linear)]
    expected = (([(width, inner)] * 2, [(width, 2 * inner)], (inner, width)) for inner, width in sides)
    return len(sides) == len(layers) and any(
        sorted(sides) == sorted([*way, back]) for *ways, back in expected for way in ways
    )
