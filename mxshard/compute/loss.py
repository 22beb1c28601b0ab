"""Puts one kernel in the place of transformers' causal-LM loss, which makes three FP32 copies of the logits."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxshard.kernels.launcher import DTYPES
from mxshard.runtime.dispatch import are_saved_tensors_hooked, is_eager, uses_triton
from mxshard.tensors.cross_entropy import (
    differentiable_gradient,
    token_loss_gradient,
    token_losses,
    write_gradient_over,
)

_ATTRIBUTE = "_loss_function"  # what transformers' property `loss_function` gives, if a model has it
_PARAMETERS = ["logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels", "kwargs"]
_WERE_CHANGED = (
    "the logits or labels were modified by an inplace operation before backward(), and mxshard's fused loss needs "
    "them; change a clone"
)


class TokenLosses(torch.autograd.Function):
    """Keeps the logits themselves, and two numbers for each token. Once only it holds them, it overwrites them.

    `logits` does not keep the caller's tensor alive. `witness` is an empty alias that shares its count of writes.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, witness: Tensor, labels: Tensor, ignored: int) -> Tensor:
        losses, normalizers = token_losses(logits, labels, ignored)
        ctx.save_for_backward(logits, witness, labels, normalizers)
        ctx.ignored = ignored
        # A hook for saved tensors is handed `logits`, and may keep it.
        ctx.is_hooked = are_saved_tensors_hooked()
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        try:
            logits, witness, labels, normalizers = ctx.saved_tensors
        except RuntimeError as error:  # torch's message would describe `witness`, which the user has never seen
            if "inplace operation" not in str(error):
                raise
            raise RuntimeError(_WERE_CHANGED) from error
        if torch.is_grad_enabled():  # under create_graph=True
            return differentiable_gradient(logits, labels, grad, ctx.ignored), None, None, None
        # Such a hook may also give them back with other strides.
        tensors = [each.contiguous() for each in (logits, labels, grad, normalizers)]
        is_unused = not ctx.is_hooked and _is_unused_elsewhere(logits, witness, normalizers)
        derivative: Any = write_gradient_over if is_unused else token_loss_gradient
        return derivative(*tensors, ctx.ignored), None, None, None


def _is_unused_elsewhere(logits: Tensor, witness: Tensor, private: Tensor) -> bool:
    """No one else has seen `private`."""
    if not is_eager(logits) or torch._C._autograd._get_current_graph_task_keep_graph():  # type: ignore[attr-defined]
        return False
    storage = logits.untyped_storage()  # a third holder of the memory
    unshared = private.untyped_storage()
    if sys.getrefcount(storage) > sys.getrefcount(unshared):  # all who ask for a storage get one Python object
        return False
    is_ours = storage is witness.untyped_storage() and storage.resizable()  # which memory from NumPy is not
    return is_ours and torch._C._storage_Use_Count(storage._cdata) == 3


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """As transformers' `ForCausalLMLoss`. The host never waits for the device."""
    if shift_labels is None:
        assert labels is not None
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    logits = logits.contiguous()
    rows = torch.ops.aten._unsafe_view.default(logits, (-1, vocab_size))
    targets = shift_labels.to(logits.device).contiguous().view(-1)
    if len(targets) != len(rows):
        raise ValueError(f"there are {len(targets)} labels for the logits of {len(rows)} tokens; pass one for each")
    if targets.dtype != torch.int64:
        raise TypeError(f"the labels have dtype {targets.dtype}; pass torch.int64")
    is_counted = targets != ignore_index
    counted = targets * is_counted
    # As in torch's own loss, this is a device-side assertion on a GPU.
    torch._assert_async(
        (counted.clamp(0, vocab_size - 1) == counted).all(),
        f"a label is outside of the vocabulary; pass labels from 0 to {vocab_size - 1}, or {ignore_index}",
    )
    count = is_counted.sum() if num_items_in_batch is None else num_items_in_batch
    total = TokenLosses.apply(rows, logits.detach()[:0].detach(), targets, ignore_index).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


class FusedLoss:
    """A transformers model's `loss_function`. In a deep copy or a pickle, it is the model's own function again."""

    def __init__(self, model: Any, compute: str) -> None:
        self._model = model
        self._needs_gpu = compute == "auto"
        self._transformers = sys.modules["transformers.loss.loss_utils"]
        self._earlier = getattr(model, _ATTRIBUTE, None)
        self._is_attached = False
        self._was_called = False
        self._obstacle = self._obstacle_in_the_code()  # from the first call on, that of the latest

    def attach(self) -> None:
        if self._obstacle is None and list(inspect.signature(self._own()).parameters) != _PARAMETERS:
            self._obstacle = "this release of transformers gives it other arguments"
        if self._obstacle is None:
            self._model.loss_function = self
            self._is_attached = True
            if self._needs_gpu and not any(uses_triton(param.device) for param in self._model.parameters()):
                self._obstacle = 'compute="auto" fuses it only on a GPU'

    def detach(self) -> None:
        self._is_attached = False  # the user may have wrapped this object since
        attributes = vars(self._model)
        if attributes.get(_ATTRIBUTE) is self:
            del attributes[_ATTRIBUTE]
            if self._earlier is not None:
                attributes[_ATTRIBUTE] = self._earlier

    def _own(self) -> Callable[..., Tensor]:
        """What the model would call without mxshard."""
        losses = self._transformers.LOSS_MAPPING
        return self._earlier or losses.get(getattr(self._model, "loss_type", None), losses["ForCausalLM"])

    def _obstacle_in_the_code(self) -> str | None:
        is_property_replaced = type(self._model).loss_function is not _pretrained_model().loss_function
        if is_property_replaced or self._own() is not self._transformers.ForCausalLMLoss:
            return "the model has another loss than transformers' ForCausalLMLoss"
        homes = {"ForCausalLMLoss": self._transformers, "fixed_cross_entropy": self._transformers, "cross_entropy": F}
        for name, home in homes.items():
            # functools.wraps copies a function's name and module, but not its globals.
            if getattr(getattr(home, name, None), "__globals__", None) is not vars(home):
                return f"{home.__name__}.{name} is patched"
        return None

    def _obstacle_in(self, logits: Tensor) -> str | None:
        if type(logits) is not Tensor:
            return f"the logits are a {type(logits).__name__}"
        if logits.dtype not in DTYPES:
            return f"the logits have dtype {logits.dtype}"
        if self._needs_gpu and not uses_triton(logits.device):
            return 'compute="auto" fuses it only on a GPU'
        return "it runs under torch.func" if torch._C._are_functorch_transforms_active() else None

    def __call__(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The compiler fuses transformers' own code, together with what the model does to its logits.
        if torch.compiler.is_compiling() or not self._is_attached:
            return self._own()(logits, *args, **kwargs)
        self._was_called = True
        self._obstacle = self._obstacle_in_the_code() or self._obstacle_in(logits)
        return (self._own() if self._obstacle else causal_lm_loss)(logits, *args, **kwargs)

    def path(self) -> str:
        """For the report."""
        if self._is_attached and vars(self._model).get(_ATTRIBUTE) is not self:
            return "not fused: the model's loss_function was replaced"
        if self._obstacle:
            return f"not fused: {self._obstacle}"
        return "fused" if self._was_called else "fused once the model calls its loss_function outside of torch.compile"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._own()], 0)


def _pretrained_model() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def fused_losses(model: nn.Module, compute: str) -> list[FusedLoss]:
    """One, not yet attached, for each language model of transformers in `model`."""
    if compute == "decoded" or (kind := _pretrained_model()) is None:
        return []
    return [FusedLoss(each, compute) for each in model.modules() if isinstance(each, kind) and each.can_generate()]
