"""Binds the `forward` of linear layers and gated MLPs to their FP8 nodes."""

from __future__ import annotations

import abc
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as all_modules

from mxshard.compute.arguments import can_join, can_multiply, can_read, context_of, is_inference, result_dtype
from mxshard.compute.generating import NewTokens
from mxshard.compute.nodes import GatedMLP, Linear
from mxshard.compute.products import prepare
from mxshard.compute.reading import Reading
from mxshard.compute.recognition import GatedForm
from mxshard.compute.tensor_parallel import local_linear
from mxshard.compute.wrappers import is_idle_recorder

HOOKS, PATCHED, CHANGED = "hooks", "a patched forward", "changed since mxshard was turned on"
_BOUND_FORWARDS: list[Callable[..., Any]] = []


def bound_forward(function: Callable[..., Any]) -> Any:
    """Marks a function that a binding puts in place of a module's `forward`."""
    function.__name__ = "forward"  # a pickle looks a bound method up by its name, and then finds the class's own
    _BOUND_FORWARDS.append(function)
    return function


class Binding:
    """A module's attribute `_mxshard_binding`. In a deep copy or a pickle it is None, and the module runs plainly.

    Attributes:
        fewest_elements: An input that has fewer is multiplied by the decoded weight.
        decodes_fp16: Whether FP16 inputs are decoded. The GEMM cannot write FP16, and converting costs what it saves.
        native: Whether the device has the MXFP8 GEMM.
        prepared: The node's last arguments, which hold for as long as `context_of` gives `context`.
    """

    def __init__(self, module: nn.Module, fewest_elements: int, decodes_fp16: bool, native: bool = False) -> None:
        self.module = module
        self.fewest_elements = fewest_elements
        self.decodes_fp16 = decodes_fp16
        self.native = native
        self.class_forward = type(module).forward
        self.new_tokens = NewTokens(module, 1)
        self.forget()

    def can_take(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> bool:
        """The first of `weights` is the one that `x` meets."""
        if self.decodes_fp16 and result_dtype(x, x.dtype) == torch.float16:
            return False
        return can_read(x, *weights) and can_multiply(x, weights[0], bias, 1)

    def forget(self) -> None:
        self.context: Any = None
        self.prepared: Any = None
        self.tensors: Any = None  # they are kept, so that no others take their identities

    def attach(self) -> None:
        self._bind(_forward_of_a_linear_layer)

    def _bind(self, forward: Callable[..., Any]) -> None:
        vars(self.module)["_mxshard_binding"] = self
        if has_own_forward(self.module):  # or else it was bound before, and something has wrapped that
            vars(self.module)["forward"] = types.MethodType(forward, self.module)

    def detach(self) -> None:
        attributes = vars(self.module)
        self.forget()
        if attributes.get("_mxshard_binding") is self:
            attributes["_mxshard_binding"] = None  # something may have wrapped the bound forward since
            if has_own_forward(self.module):
                attributes.pop("forward", None)
                del attributes["_mxshard_binding"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Gives the module's copy its class's own forward."""
        if "forward" in vars(self.module) and has_own_forward(self.module) and id(self.module) in memo:
            own = types.MethodType(type(self.module).forward, memo[id(self.module)])
            memo[id(vars(self.module)["forward"])] = own


class FusedBinding(Binding, abc.ABC):
    """Of a module that runs as fused nodes, unless there is an obstacle."""

    def __init__(self, module: nn.Module, fewest_elements: int, decodes_fp16: bool) -> None:
        super().__init__(module, fewest_elements, decodes_fp16)
        self.reason_not_to_fuse: str | None = None
        # Each change of the obstacle, with autograd's sequence number of the first node that can recompute under it.
        self._changes: deque[tuple[int, str | None]] = deque(maxlen=1024)
        self._last_call = 0

    @abc.abstractmethod
    def obstacle(self, module: nn.Module) -> str | None:
        """Why it takes the plain path. It is given its module, since compiled blocks share one binding's graph."""

    def _obstacle_to(self, reading: Reading, module: nn.Module) -> str | None:
        called = reading.modules_called(module)
        return CHANGED if called is None else self.reason_not_to_fuse or obstacle_inside(called)

    def obstacle_now(self) -> str | None:
        return self.obstacle(self.module) if has_own_forward(self.module) else PATCHED

    def obstacle_in_this_call(self, module: nn.Module, find: Callable[[Any], Any] | None = None) -> str | None:
        """`find` stands in for `obstacle`.

        A recomputation takes the path of its own forward pass, whatever hooks and passes have come since.
        """
        if torch.compiler.is_compiling():
            return self.obstacle(module)
        if (node := torch._C._current_autograd_node()) is not None:
            for since, obstacle in reversed(self._changes):
                if since <= node._sequence_nr():
                    return obstacle
        obstacle = (find or self.obstacle)(module)
        if node is None and not is_inference():
            now = torch.autograd._get_sequence_nr()
            if not self._changes or obstacle != self._changes[-1][1]:
                # A reentrant checkpoint turns gradients off, and has made its node since the last call.
                self._changes.append((now if torch.is_grad_enabled() else self._last_call, obstacle))
            self._last_call = now
        return obstacle


class GatedBinding(FusedBinding):
    def __init__(
        self, module: nn.Module, fewest_elements: int, decodes_fp16: bool, reading: Reading, form: GatedForm
    ) -> None:
        super().__init__(module, fewest_elements, decodes_fp16)
        self.reading = reading
        self.form = form
        self.layers = form.down, *form.inner
        self.input_name = self.class_forward.__code__.co_varnames[1]

    def attach(self) -> None:
        self._bind(_forward_of_a_gated_mlp)

    def obstacle(self, module: nn.Module) -> str | None:
        """Compiled code compares the types of children, and not their identities. A new layer has no binding."""
        obstacle = self._obstacle_to(self.reading, module)
        if not obstacle and torch.compiler.is_compiling():
            for name in self.layers:
                if getattr(module._modules[name], "_mxshard_binding", None) is None:
                    return CHANGED
        return obstacle


def fused_binding(module: nn.Module | None) -> FusedBinding | None:
    """None unless the module runs as one node now."""
    binding = None if module is None else vars(module).get("_mxshard_binding")
    return binding if isinstance(binding, FusedBinding) and not binding.obstacle_now() else None


def unbind(model: nn.Module) -> None:
    for module in model.modules():
        if (binding := vars(module).get("_mxshard_binding")) is not None:
            binding.detach()


def has_own_forward(module: nn.Module) -> bool:
    """Whether it has its class's forward, or the one that is bound here."""
    forward = module.forward  # torch 2.11's compiler cannot read `__func__` through `getattr`
    function = forward.__func__ if isinstance(forward, types.MethodType) and forward.__self__ is module else None
    return function is type(module).forward or function in _BOUND_FORWARDS


def has_torchs_forward(module: nn.Module) -> bool:
    """Whether its class has the `forward` that torch wrote for `nn.Linear`."""
    is_torchs = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    return is_torchs and type(module).forward is nn.Linear.forward


def is_plain_linear(module: nn.Module) -> bool:
    return has_torchs_forward(module) and has_own_forward(module)


def stored_weight(layer: nn.Module) -> Any:
    """In a model that is not sharded this is the master, which an FP8 product casts as it shifts it."""
    return layer._parameters.get("weight")


def obstacle_inside(children: Iterable[Any]) -> str | None:
    """A fused node does not call the modules inside, so nothing may be attached to those calls."""
    for child in children:
        if child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
            return HOOKS
        if child._forward_hooks and (
            torch.compiler.is_compiling() or not all(map(is_idle_recorder, child._forward_hooks.values()))
        ):
            return HOOKS
        if not has_own_forward(child) or child._compiled_call_impl is not None:
            return PATCHED
    on_all = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return HOOKS if on_all or all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks else None


@bound_forward
def _forward_of_a_linear_layer(module: Any, input: Tensor) -> Tensor:
    binding, class_forward = getattr(module, "_mxshard_binding", None), type(module).forward
    if binding is None or class_forward is not binding.class_forward:
        return class_forward(module, input)
    if input.numel() < binding.fewest_elements:
        is_eager_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        y = binding.new_tokens.product(input) if is_eager_inference else None
        return class_forward(module, input) if y is None else y
    weight, bias = stored_weight(module), module.bias
    if weight is None:
        return class_forward(module, input)
    if (context := context_of(input, weight, bias)) is not None and context == binding.context:
        return _apply_linear(input, weight, bias, binding.prepared, False)
    if isinstance(input, DTensor) and isinstance(weight, DTensor):
        return local_linear(input, weight, bias, lambda x, local: _prepare_and_multiply(binding, None, x, local, None))
    if not binding.can_take(input, (weight,), bias):
        return class_forward(module, input)
    return _prepare_and_multiply(binding, context, input, weight, bias)


def _prepare_and_multiply(binding: Binding, context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not binding.can_take(x, (weight,), bias):
        return F.linear(x, weight, bias)
    product = prepare(x, (weight,), result_dtype(x, x.dtype), native=binding.native)
    if context is not None:
        binding.context, binding.prepared, binding.tensors = context, product, (weight, bias)
    return Linear.apply(x, weight, bias, product, False)


@bound_forward
def _forward_of_a_gated_mlp(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    binding: Any = getattr(module, "_mxshard_binding", None)
    x = None
    if binding is not None and len(args) + len(kwargs) == 1:
        x = args[0] if args else kwargs.get(binding.input_name)
    if not isinstance(x, Tensor) or x.numel() < binding.fewest_elements or binding.obstacle_in_this_call(module):
        return type(module).forward(module, *args, **kwargs)
    layers = module._modules
    weights = [stored_weight(layers[name]) for name in binding.layers]
    if (context := context_of(x, *weights)) is not None and context == binding.context:
        return _apply_gated_mlp(x, *binding.prepared, *weights)
    down, *inner = weights
    if not (_fit_together(down, inner) and binding.can_take(x, (*inner, down), None)):
        return type(module).forward(module, *args, **kwargs)
    dtype, gate = result_dtype(x, x.dtype), binding.form.gate
    prepared = prepare(x, inner, dtype, after=gate), prepare(x, (down,), dtype, before=gate)
    if context is not None:
        binding.context, binding.prepared, binding.tensors = context, prepared, weights
    return GatedMLP.apply(x, *prepared, *weights)


def _fit_together(down: Tensor, inner: Sequence[Tensor]) -> bool:
    """A weight may have been replaced since the plan saw it, as by pruning."""
    if not all(isinstance(each, Tensor) and each.dim() == 2 for each in (down, *inner)):
        return False
    halves_agree = all(each.shape[0] * len(inner) == 2 * down.shape[1] for each in inner)
    is_regular = all(side % 16 == 0 for side in (*down.shape, inner[0].shape[1]))
    return halves_agree and is_regular and down.dtype == inner[0].dtype and can_join(inner)


# `Function.apply` first does in Python what `torch.func` needs, which `context_of` has ruled out.
_apply_linear = super(torch.autograd.Function, Linear).apply  # type: ignore[misc]
_apply_gated_mlp = super(torch.autograd.Function, GatedMLP).apply  # type: ignore[misc]
