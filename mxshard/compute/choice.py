"""How each cast weight is held and multiplied, and why. Only shapes, modules and the device decide, never a clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar

import torch
from torch import nn

from mxshard.compute import stacks
from mxshard.compute.costs import fewest_tokens
from mxshard.compute.decoders.binding import LayerBinding, least_call, read_layer
from mxshard.compute.layers import PATCHED, Binding, GatedBinding, has_own_forward, is_plain_linear, obstacle_inside
from mxshard.compute.reading import Reading
from mxshard.compute.recognition import gated_form
from mxshard.formats.blocks import BAND
from mxshard.policy.options import has_fp8_gemm
from mxshard.policy.selection import Weight
from mxshard.tensors.gemm import has_mxfp8_gemm

SHORTEST_SIDE = 1024  # below it, casting the activations costs far more than the faster product saves
_SHORTER_IN_A_STACK = 8  # fusing a block of experts saves passes over its rows, whatever its sides

_DOES_NOT_PAY = "FP8 does not pay for it on this device"

# While a reference model is turned on: the names of its weights that its policy decodes.
DECODED_IN_THE_POLICY: ContextVar[Collection[str]] = ContextVar("decoded_in_the_policy", default=())


def fp8_gemms_of(device: torch.device) -> str | None:
    """Which FP8 products a GPU has: "mxfp8" from Blackwell on, "fp8" on Ada and Hopper, or "none". None if no GPU."""
    if has_mxfp8_gemm(device):
        return "mxfp8"
    if device.type != "cuda":
        return None
    return "fp8" if has_fp8_gemm(device) else "none"


class Choice:
    """Making one changes nothing, until `attach`.

    Args:
        frozen: The names of those of the `cast` weights that are kept only as bytes.
        not_in_fp8: The reason for each one whose bytes no FP8 product reads.
        gemms: As `fp8_gemms_of` gives for the device.
        tensor_parallel: The shape of this rank's shard of each weight that tensor parallelism cuts.

    Attributes:
        fp8, decoded: As in a `Report`.
        as_bytes: Those of `fp8` that have no decoded copy: every stack, and under "fp8" every matrix.
        products: The weights that are multiplied together: one, a gate and its up, or those of q, k and v.
    """

    def __init__(
        self,
        compute: str,
        cast: Sequence[Weight],
        frozen: Collection[str],
        not_in_fp8: Mapping[str, str],
        gemms: str | None,
        tensor_parallel: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._gemms = gemms
        self._is_auto = compute == "auto"
        self.frozen = frozen
        self._not_in_fp8 = not_in_fp8
        self.cast = {name: tuple(param.shape) for name, param, _ in cast}
        self.decoded: dict[str, str] = {}
        self._bindings: dict[nn.Module, Binding] = {}
        self._tokens: dict[str, int | None] = {}  # the fewest, for a weight in its own layer
        self._gated: dict[str, GatedBinding | str] = {}  # for the weights of an MLP: its binding, or why it has none
        self._stacks: dict[str, stacks.ExpertsBinding | None] = {}
        self._layers: dict[str, LayerBinding | str] = {}  # each decoder layer's binding, or why it has none
        self._in_layers: dict[str, tuple[LayerBinding, tuple[nn.Module, ...]]] = {}  # and the layers of its product
        self._fused_tokens: dict[tuple[nn.Module, ...], float] = {}
        self._layers_in_fp8: set[nn.Module] = set()
        self.products: list[tuple[str, ...]] = []
        self.fp8: tuple[str, ...] = ()
        if compute != "decoded":
            self._plan(cast, tensor_parallel)
            self.fp8 = tuple(name for name in self.cast if name not in self.decoded)
        self.as_bytes = {name for name in self.fp8 if name in self._stacks or not self._is_auto}

    def _plan(self, cast: Sequence[Weight], tensor_parallel: Mapping[str, tuple[int, ...]]) -> None:
        has_fused_layers = bool(self._gemms) or not self._is_auto
        joined = self._plan_layers(cast, tensor_parallel) if has_fused_layers else []
        self._plan_weights(cast, tensor_parallel)
        self.products = [(name,) for name in self._tokens]
        uses = [(use, weight.name) for weight in cast if weight.name in self._tokens for use in weight.uses]
        names = {use.module: name for use, name in uses}
        for parent in dict.fromkeys(use.parent for use, _ in uses):
            self._plan_gated(parent, names)
        for product in joined:
            self._join(product)
        for name, tokens in self._tokens.items():
            is_fused = name in self._in_layers or isinstance(self._gated.get(name), GatedBinding)
            if tokens is None and not is_fused:
                self.decoded[name] = _DOES_NOT_PAY
        self._layers_in_fp8.update(module for module, name in names.items() if name not in self.decoded)

    def _plan_weights(self, cast: Sequence[Weight], tensor_parallel: Mapping[str, tuple[int, ...]]) -> None:
        """Each for itself, as it is multiplied wherever its decoder layer or MLP is not fused."""
        in_stacks = []
        for weight in cast:
            is_cut = weight.name in tensor_parallel
            if weight.name not in self._in_layers and (reason := self._reason_to_decode(weight, is_cut)):
                self.decoded[weight.name] = reason
            elif weight.param.dim() > 2:
                in_stacks.append(weight)
            else:
                self._plan_linear(weight, tensor_parallel.get(weight.name, weight.param.shape))
        self._plan_stacks(in_stacks)

    def attach(self) -> None:
        for binding in self._bindings.values():
            binding.attach()

    def detach(self) -> None:
        for binding in self._bindings.values():
            binding.detach()

    def fused_layers_of(self, names: Collection[str]) -> set[nn.Module]:
        """Those that multiply these weights; but none, unless every weight is in one."""
        are_all_inside = all(name in self._in_layers for name in names)
        return {self._in_layers[name][0].module for name in names} if are_all_inside else set()

    def _join(self, product: tuple[str, ...]) -> None:
        if all((name,) in self.products for name in product):
            self.products = [each for each in self.products if each[0] not in product] + [product]

    def _plan_layers(self, cast: Sequence[Weight], tensor_parallel: Collection[str]) -> list[tuple[str, ...]]:
        """Returns the weights of each FP8 product in the decoder layers."""
        weights = {use.module: weight for weight in cast for use in weight.uses if use.path[-1] == "weight"}
        around = {name: module for weight in cast for use in weight.uses for name, module in use.ancestors.items()}
        products = []
        for name, layer in around.items():
            if layer in self._bindings or not any("Norm" in type(child).__name__ for child in layer.children()):
                continue
            form = read_layer(layer, least_call(layer), lambda _: None)
            if refusal := form.refusal if has_own_forward(layer) else PATCHED:
                if name.rpartition(".")[2].isdigit():  # as only a model's layers are numbered
                    self._layers[name] = refusal
                continue
            gemms = "mxfp8" if self._gemms == "mxfp8" else "fp8"
            binding = LayerBinding(layer, self._fused_tokens, self._layers_in_fp8, gemms, self._is_auto)
            self._bindings[layer] = self._layers[name] = binding
            for bases in (tuple(each.base for each in layers) for layers in form.products()):
                joined = [
                    weights[base] for base in bases if base in weights and weights[base].name not in tensor_parallel
                ]
                if len(joined) == len(bases) and (tokens := self._fewest_in_a_layer(joined)):
                    self._fused_tokens[bases] = tokens
                    self._in_layers |= {weight.name: (binding, bases) for weight in joined}
                    products.append(tuple(weight.name for weight in joined))
        return products

    def _fewest_in_a_layer(self, joined: Sequence[Weight]) -> int | None:
        rows = [weight.param.shape[0] for weight in joined]
        if any(self._reason_to_decode(weight, False, sum(rows)) for weight in joined):
            return None
        is_padded = any(count % (BAND if self._gemms == "mxfp8" else 16) for count in rows)
        if len(joined) > 1 and (is_padded or len({weight.name in self.frozen for weight in joined}) > 1):
            return None
        inputs = joined[0].param.shape[1]
        return fewest_tokens(inputs, sum(rows), self._gemms, joined=len(joined)) if self._is_auto else 1

    def _reason_to_decode(self, weight: Weight, is_tensor_parallel: bool, joined_rows: int = 0) -> str | None:
        modules, (*stacked, rows, cols) = [use.module for use in weight.uses], weight.param.shape
        rows = joined_rows or rows
        if weight.name in self._not_in_fp8:
            return self._not_in_fp8[weight.name]
        if min(rows, cols) < (shortest := SHORTEST_SIDE // (_SHORTER_IN_A_STACK if stacked else 1)):
            return f"too small to gain: a side is under {shortest}"
        if weight.name in DECODED_IN_THE_POLICY.get():
            return "its policy decodes the same weight"
        if any("parametrizations" in use.path for use in weight.uses):
            return "parametrized, so its layer multiplies another tensor"
        if stacked:  # matrices that a product joins must not share a band of blocks
            multiple = 16 if len(stacked) == 1 else BAND
            is_regular = rows % multiple == cols % 16 == 0
            return stacks.reason_to_decode(weight) or (
                None if is_regular else f"a side is not a multiple of {multiple}"
            )
        if all(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in modules):
            return "an embedding, which is not multiplied"
        whole = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
        if any(isinstance(holder, whole) for use in weight.uses for holder in (use.module, use.parent)):
            return "multiplied inside one of torch's own functions"
        if is_tensor_parallel and not all(map(is_plain_linear, modules)):
            return "tensor-parallel, and not in a plain nn.Linear"
        if self._is_auto and not any(map(is_plain_linear, modules)):
            return 'not in a plain nn.Linear, and so left to compute="fp8"'
        return None

    def _plan_linear(self, weight: Weight, local_shape: Sequence[int]) -> None:
        tokens = fewest_tokens(local_shape[1], local_shape[0], self._gemms) if self._is_auto else 1
        self._tokens[weight.name] = tokens
        if tokens is not None:
            elements, native = tokens * weight.param.shape[1], self._gemms == "mxfp8"
            layers = [use.module for use in weight.uses if is_plain_linear(use.module)]
            self._bindings |= {layer: Binding(layer, elements, self._is_auto, native) for layer in layers}

    def _plan_stacks(self, weights: Sequence[Weight]) -> None:
        """A stack is held as bytes, and decoding those costs more than shifting them. So any token count will do."""
        held = Counter(use.module for weight in weights for use in weight.uses)
        experts = {
            module: stacks.ExpertsBinding(module, casts_both=count > 1, is_auto=self._is_auto)
            for module, count in held.items()
            if stacks.is_transformers_experts(module)
        }
        for name, param, uses in weights:
            binding, sides = experts.get(uses[0].module), (math.prod(param.shape[1:-1]), param.shape[-1])
            if is_gated := binding is not None and not binding.reason_not_to_fuse:
                sides = binding.sides  # type: ignore[union-attr]
            if self._is_auto and fewest_tokens(*sides, self._gemms, is_gated=is_gated) is None:
                self.decoded[name] = _DOES_NOT_PAY
            else:
                self._stacks[name] = binding
                self._bindings |= {use.module: experts[use.module] for use in uses if use.module in experts}

    def _plan_gated(self, module: nn.Module | None, names: Mapping[nn.Module, str]) -> None:
        layers = [] if module is None else [child for child in module.children() if child in names]
        if module is None or not _has_the_shapes_of_a_gated_mlp(layers):
            return
        reason = obstacle_inside(module.children()) or (None if has_own_forward(module) else PATCHED)
        reason = reason or (None if all(map(is_plain_linear, layers)) else PATCHED)
        if self._gemms == "mxfp8":
            reason = "Blackwell's products are not fused"
        elif any(layer.bias is not None for layer in layers):
            reason = "biases"
        elif any(side % 16 for layer in layers for side in self.cast[names[layer]]):
            reason = "a side is not a multiple of 16"
        elif self._is_auto and len({names[layer] in self.frozen for layer in layers}) > 1:
            reason = "only some of its weights are held as bytes"
        if not reason:
            reading = Reading(module, "forward")
            form = gated_form(reading.expression)
            if form is None or not all(getattr(module, name) in layers for name in (*form.inner, form.down)):
                reason = f"its forward {reading.refusal or 'computes something else'}"
        if reason or form is None:
            self._gated |= {names[layer]: reason for layer in layers if reason}
            return
        *first, down = (names[getattr(module, name)] for name in (*form.inner, form.down))
        width, inner = self.cast[down]
        if tokens := fewest_tokens(width, inner, self._gemms, is_gated=True) if self._is_auto else 1:
            self._bindings[module] = binding = GatedBinding(module, tokens * width, self._is_auto, reading, form)
            self._gated |= {names[layer]: binding for layer in layers}
            self._join(tuple(first))

    def paths_of_layers(self) -> dict[str, str]:
        return {
            name: f"not fused: {each}" if isinstance(each, str) else each.path() for name, each in self._layers.items()
        }

    def path_of(self, name: str) -> str:
        if name in self._stacks:
            return "grouped FP8 GEMMs" if (binding := self._stacks[name]) is None else binding.path()
        layer, bases = self._in_layers.get(name, (None, ()))
        if layer is not None and bases in layer.fused_products():
            return "FP8 GEMMs in a fused layer" + f", from {self._fused_tokens[bases]:,} tokens" * self._is_auto
        gated, tokens, path = self._gated.get(name), self._tokens[name], "FP8 GEMMs"
        if isinstance(gated, GatedBinding):
            if not (reason := gated.obstacle_now()):
                tokens = gated.fewest_elements // getattr(gated.module, gated.form.inner[0]).in_features
                path += " in a gated MLP"
            gated = reason
        if tokens is None:
            path = "decoded"
        elif self._is_auto:
            path += f", from {tokens:,} tokens"
        return f"{path}; not fused: {gated}" if gated else path


def _has_the_shapes_of_a_gated_mlp(layers: Sequence[nn.Module]) -> bool:
    """Two layers from some width to another and one back; or one to twice that other, and one back."""
    sides = [(layer.in_features, layer.out_features) for layer in layers if isinstance(layer, nn.Linear)]
    expected = (([(width, inner)] * 2, [(width, 2 * inner)], (inner, width)) for inner, width in sides)
    return len(sides) == len(layers) and any(
        sorted(sides) == sorted([*way, back]) for *ways, back in expected for way in ways
    )
