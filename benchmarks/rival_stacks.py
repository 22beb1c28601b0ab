"""What a user would pick in mxshard's place: Liger, or compiled blocks with torchao's float8 and a chunked loss."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from triton.runtime import Autotuner

_TOKENS_IN_A_CHUNK = 4096
# Of each of Liger's kernels for experts: those with the largest tiles. All of them take minutes to compile.
_VARIANTS_TUNED = 8


def apply_liger(model: nn.Module, undo: contextlib.ExitStack) -> None:
    from liger_kernel.ops import fused_moe_kernels
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            kernel.configs = kernel.configs[-_VARIANTS_TUNED:]
    undo.enter_context(mock.patch.dict(vars(sys.modules[type(model).__module__])))
    _apply_liger_kernel_to_instance(model)


@torch.compile(dynamic=False)
def _summed_loss(logits: Tensor, labels: Tensor, cap: float | None) -> Tensor:
    logits = logits.float()
    if cap is not None:
        logits = cap * torch.tanh(logits / cap)
    return nn.functional.cross_entropy(logits, labels, reduction="sum")


class _ChunkedHead(torch.autograd.Function):
    """Makes both gradients in the forward pass, so that only one chunk's logits exist at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None) -> Tensor:
        share = 1 / (labels >= 0).sum()
        loss = torch.zeros_like(share)
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), _TOKENS_IN_A_CHUNK):
            chunk = slice(start, start + _TOKENS_IN_A_CHUNK)
            logits = (hidden[chunk] @ weight.T).requires_grad_()
            with torch.enable_grad():
                summed = _summed_loss(logits, labels[chunk], cap)
            (of_logits,) = torch.autograd.grad(summed, logits, share)
            loss += summed * share
            del logits, summed
            torch.mm(of_logits, weight, out=of_hidden[chunk])
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, hidden[chunk], beta=1 if start else 0)
            del of_logits
        ctx.gradients = [of_hidden, of_weight]
        return loss

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [each if each is None else each.mul_(of_loss) for each in vars(ctx).pop("gradients")]
        return *scaled, None, None


def _forward_with_chunked_head(model: Any, input_ids: Tensor, labels: Tensor, **_: Any) -> CausalLMOutputWithPast:
    hidden = model.base_model(input_ids).last_hidden_state.flatten(0, 1)
    next_tokens = nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    cap = getattr(model.config, "final_logit_softcapping", None)
    loss = _ChunkedHead.apply(hidden.bfloat16(), model.lm_head.weight.bfloat16(), next_tokens, cap)
    return CausalLMOutputWithPast(loss=loss)


def apply_float8_and_chunked_loss(model: Any, gathers_fp8: bool) -> None:
    """Stacks of experts keep torch's grouped GEMM in BF16, since torchao has only a prototype for them."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_converted(layer: Any, name: str) -> bool:
        return layer.in_features % 16 == layer.out_features % 16 == 0 and not name.endswith(("gate", "router"))

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=gathers_fp8, emulate=model.device.type == "cpu")
    convert_to_float8_training(model.base_model.layers, module_filter_fn=is_converted, config=config)
    model.forward = functools.partial(_forward_with_chunked_head, model)
