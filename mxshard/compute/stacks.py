"""Who multiplies a stack of experts. It is held as bytes only if mxshard does, since other kernels read its memory.

transformers' experts look their implementation up by a name in their `config`. A bound module has a config of its own
that names mxshard's, so the model's config does not change, and wrappers for expert parallelism stay in place.
"""

from __future__ import annotations

import inspect
import operator
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.utils.stateless import _reparametrize_module

from mxshard.compute.arguments import can_read, is_inference, result_dtype
from mxshard.compute.experts import Experts, weighted_biases
from mxshard.compute.layers import CHANGED, FusedBinding
from mxshard.compute.reading import Reading
from mxshard.compute.recognition import experts_gate
from mxshard.formats.recipe import INPUTS
from mxshard.policy.selection import Weight
from mxshard.runtime.dispatch import is_eager
from mxshard.tensors.routing import multiply_pairs
from mxshard.weights.byte_backed import ByteBacked

_ANOTHER_KERNEL = "its module may multiply it with another library's kernel"
_DECODED = "decoded at each call"
_OWN_LOOP = None, "eager"  # as a name of an implementation, either means the class's own `forward`
_IN_TORCH = "auto", "grouped_mm", "batched_mm"
_TRANSFORMERS = "transformers.integrations.moe"
# What transformers' implementations read of a module, and the fused node honours. A later release may read more.
_FLAGS = "has_gate", "has_post_expert_norm"
_UNDERSTOOD = {*_FLAGS, "has_bias", "is_transposed", "num_experts", "_is_expert_parallel", "act_fn", "_apply_gate"}
_UNDERSTOOD |= {"_apply_post_expert_norm", "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"}
_FEW_PAIRS = 2  # for each expert. Up to here, reading a matrix for each pair costs less than shifting the stack.
_INPUTS = "hidden_states", "top_k_index", "top_k_weights"
_GROUPED_MM = {"_grouped_mm", "grouped_mm"}
# `Function.apply` first does in Python what `torch.func` needs, which `can_read` has ruled out.
_apply_experts = super(torch.autograd.Function, Experts).apply  # type: ignore[misc]


def is_transformers_experts(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == _TRANSFORMERS


def _own_implementation(module: Any) -> str | None:
    config = module.config
    return (config.model_config if isinstance(config, _BoundConfig) else config)._experts_implementation


def reason_to_decode(weight: Weight) -> str | None:
    for use in weight.uses:
        holders = [each for each in (use.module, use.parent) if each is not None]
        if not is_transformers_experts(use.module):
            if not any(map(_calls_grouped_mm, holders)):
                return "a stack whose module does not call torch._grouped_mm"
        elif "base_layer" in use.path:
            return "an adapter is added to it before the product"
        elif any(map(_is_patched, holders)) or not _is_in_torch(_own_implementation(use.module)):
            return _ANOTHER_KERNEL
        elif _own_implementation(use.module) in _OWN_LOOP and not _is_as_released(use.module):
            return 'its own forward is not transformers\' code; experts_implementation="grouped_mm" would replace it'
    return None


def _implementations() -> Any:
    return sys.modules[_TRANSFORMERS].ALL_EXPERTS_FUNCTIONS


def _is_in_torch(implementation: str | None) -> bool:
    if implementation not in _IN_TORCH:
        return implementation in _OWN_LOOP
    return getattr(_implementations()[implementation], "__module__", None) == _TRANSFORMERS


def _is_as_released(module: Any) -> bool:
    """Only in transformers' own classes is the loop over the experts known to equal the grouped implementation."""
    functions = type(module).forward.__wrapped__, getattr(module._apply_gate, "__func__", None)
    homes = [type(module).__module__, *(getattr(each, "__globals__", {}).get("__name__", "") for each in functions)]
    return all(home.startswith("transformers.") for home in homes)


def _function_of(method: Any) -> Any:
    method = inspect.unwrap(method)
    return getattr(method, "__func__", method)


def _is_patched(module: nn.Module) -> bool:
    """Whether another library has replaced its `forward`. Wrappers of torch and transformers go on to call it."""
    function, homes = _function_of(module.forward), {each.__module__ for each in type(module).__mro__}
    home = getattr(function, "__module__", None) or ""
    is_its_own = function is _function_of(type(module).forward) and home in homes
    return not (is_its_own or home.startswith(("transformers.", "torch.")))


def _calls_grouped_mm(module: nn.Module) -> bool:
    """Whether its `forward` names torch's function, or names a method or a function that does, and so on."""
    due, seen = [module.forward], set()
    while due:
        function = _function_of(due.pop())
        is_new = isinstance(function, types.FunctionType) and function not in seen
        if not is_new or str(function.__module__).startswith("torch."):
            continue
        seen.add(function)
        names = _names_in(function.__code__)
        if any("torch" in names or not hasattr(module, name) for name in names & _GROUPED_MM):
            return True
        found = [function.__globals__.get(name) for name in names]
        owners = [module, *found, *(type(module).__mro__ if "super" in names else ())]
        found += [inspect.getattr_static(owner, name, None) for owner in owners for name in names]
        due += [each for each in found if isinstance(each, (types.FunctionType, staticmethod))]
    return False


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))


class _BoundConfig:
    """The model's config, but for the implementation. A copy or a pickle of it is that config itself."""

    _experts_implementation = "mxshard"

    def __init__(self, config: Any) -> None:
        vars(self)["model_config"] = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model_config, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.model_config], 0)


class ExpertsBinding(FusedBinding):
    """Where the block cannot be one node, it runs transformers' code around two grouped products.

    Attributes:
        places: Of the three inputs, by the names that its own `forward` and transformers' implementations give them.
        decodes_few_tokens: Whether inference on a few tokens multiplies the decoded weights.
    """

    def __init__(self, module: Any, casts_both: bool, is_auto: bool) -> None:
        super().__init__(module, 0, False)
        self.reading = Reading(module, "_apply_gate", _FLAGS)
        self.gate = experts_gate(self.reading.expression)
        names = [*inspect.signature(type(module).forward).parameters][1:4], _INPUTS
        self.places = {name: place for each in names for place, name in enumerate(each)}
        self.decodes_few_tokens = is_auto
        self._is_as_released = _is_as_released(module)
        grouped = _function_of(_implementations()["grouped_mm"])
        unknown = _names_in(grouped.__code__) & {*dir(module)} - {*dir(nn.Module)} - _UNDERSTOOD
        if getattr(module, "has_post_expert_norm", False):
            self.reason_not_to_fuse = "a norm after each expert"
        elif not getattr(module, "has_gate", True):
            self.reason_not_to_fuse = "no gate"
        elif not casts_both:
            self.reason_not_to_fuse = "only one stack is in FP8"
        elif self.gate is None:
            self.reason_not_to_fuse = f"its gate {self.reading.refusal or 'computes something else'}"
        elif unknown:
            self.reason_not_to_fuse = f"this release of transformers also reads {min(unknown)}"

    @property
    def sides(self) -> tuple[int, int]:
        """An expert's width, and its width inside."""
        _, rows, cols = self.module.down_proj.shape  # type: ignore[misc]
        return (cols, rows) if self.module.is_transposed else (rows, cols)

    def attach(self) -> None:
        _implementations().register(_BoundConfig._experts_implementation, _forward_of_experts)
        vars(self.module).update(_mxshard_binding=self, config=_BoundConfig(self.module.config))

    def detach(self) -> None:
        attributes = vars(self.module)
        if attributes.get("_mxshard_binding") is self:
            del attributes["_mxshard_binding"]
            attributes["config"] = getattr(attributes["config"], "model_config", attributes["config"])

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None

    def path(self) -> str:
        """For the report."""
        if _is_patched(self.module):
            return "left to a forward that was patched since mxshard was turned on"
        if (reason := self.obstacle(self.module)) == _DECODED:
            return reason
        return f"grouped FP8 GEMMs; not fused: {reason}" if reason else "grouped FP8 GEMMs in a block of experts"

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Nothing, if a keyword is not one of the inputs that `args` lacks."""
        places = sorted((self.places.get(name, -1), name) for name in kwargs)
        is_complete = [place for place, _ in places] == list(range(len(args), 3))
        return (*args, *(kwargs[name] for _, name in places)) if is_complete else ()

    def obstacle(self, module: Any) -> str | None:
        """`_DECODED` where only the module's own implementation is known to give its result."""
        obstacle, implementation = self._obstacle_to(self.reading, module), _own_implementation(module)
        has_another_loop = implementation in _OWN_LOOP and (obstacle == CHANGED or not self._is_as_released)
        return _DECODED if has_another_loop or not _is_in_torch(implementation) else obstacle


def _forward_of_experts(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if (binding := vars(module).get("_mxshard_binding")) is None:
        raise ValueError('experts_implementation="mxshard" cannot be chosen; pass compute="auto" to mxshard instead')
    obstacle = binding.obstacle_in_this_call(module)
    inputs = binding.in_order(args, kwargs) if kwargs else args
    if obstacle == _DECODED or len(inputs) != 3:
        own = _implementations().get(_own_implementation(module), type(module).forward.__wrapped__)
        with _reparametrize_module(module, {name: _plain(each)[...] for name, each in module.named_parameters()}):
            return own(module, *args, **kwargs)
    x, index, weights = inputs
    stacks = None if obstacle else (module.gate_up_proj, module.down_proj)
    if stacks is None or not _fit(*stacks, module.is_transposed, x, index, weights):
        return _implementations()["grouped_mm"](module, x, index, weights)
    gate_up, down = stacks
    index, weights = _plain(index), _plain(weights)
    biases = map(_plain, (module.gate_up_proj_bias, module.down_proj_bias)) if module.has_bias else (None, None)
    inner_bias, outer_bias = biases
    summed_dim = int(not module.is_transposed)
    dtype = result_dtype(x, down.dtype)
    if (
        binding.decodes_few_tokens
        and is_eager(x)
        and is_inference()
        and 0 < index.numel() <= _FEW_PAIRS * down.shape[0]
    ):
        hidden = multiply_pairs(x, (gate_up.codes, gate_up.scales), summed_dim, inner_bias, index, dtype)
        plane = down.codes, down.scales
        return multiply_pairs(hidden, plane, summed_dim, outer_bias, index, x.dtype, binding.gate, weights)
    apply = _apply_experts if is_eager(x) else Experts.apply
    y = apply(x, weights, gate_up, down, inner_bias, index, binding.gate, summed_dim, dtype)
    return y if outer_bias is None else y + weighted_biases(index, weights, outer_bias).to(y.dtype)


def _plain(x: Tensor) -> Tensor:
    """With memory that a kernel can read."""
    return x.clone() if isinstance(x, (ByteBacked, AsyncCollectiveTensor)) else x


def _fit(gate_up: Any, down: Any, is_transposed: bool, x: Tensor, index: Tensor, weights: Tensor) -> bool:
    """What does not is left to torch, which refuses it in its own words."""
    if not all(isinstance(each, ByteBacked) and each.is_transposed is False for each in (gate_up, down)):
        return False
    shapes_agree = x.dim() == 2 == index.dim() and index.shape == weights.shape and index.shape[0] == x.shape[0]
    return (
        shapes_agree
        and x.shape[1] == gate_up.codes.shape[1 if is_transposed else 2]
        and all(can_read(each) and each.device == gate_up.codes.device for each in (x, index, weights))
        and x.dtype in INPUTS
        and weights.dtype in INPUTS
        and index.dtype in (torch.int32, torch.int64)
    )
