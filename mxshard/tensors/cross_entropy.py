"""The cross entropy of each token, in FP32 arithmetic on logits of any float dtype. All tensors are contiguous.

A token's normalizers are its largest logit, and the sum of `exp(logit - largest)`. An ignored token has a loss and a
gradient of zero. One whose label is outside of the vocabulary has NaN for both.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mxshard.kernels import cross_entropy as kernels
from mxshard.runtime.dispatch import operator, uses_triton


def _empty_losses(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(len(logits), dtype=torch.float32), logits.new_empty(len(logits), 2, dtype=torch.float32)


def _is_outside(labels: Tensor, vocabulary: int) -> Tensor:
    return (labels < 0) | (labels >= vocabulary)


@operator(_empty_losses)
def token_losses(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its normalizers."""
    if uses_triton(logits.device):
        losses, normalizers = _empty_losses(logits)
        kernels.forward(logits, labels, losses, normalizers, ignored)
        return losses, normalizers
    vocabulary = logits.shape[1]
    maxima = logits.amax(1).float()
    shifted = logits - maxima[:, None]
    of_labels = shifted.gather(1, labels.clamp(0, vocabulary - 1)[:, None]).squeeze(1)
    totals = shifted.exp_().sum(1).masked_fill_(_is_outside(labels, vocabulary), torch.nan)
    return (totals.log() - of_labels).masked_fill_(labels == ignored, 0), torch.stack([maxima, totals], 1)


def differentiable_gradient(logits: Tensor, labels: Tensor, weights: Tensor, ignored: int) -> Tensor:
    """`token_loss_gradient` in torch's own operations, which can be differentiated again."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    weights = weights.masked_fill(_is_outside(labels, logits.shape[1]), torch.nan).masked_fill(labels == ignored, 0)
    gradient = (logits.softmax(1, torch.float32) - is_label.float()) * weights[:, None]
    return gradient.masked_fill(labels[:, None] == ignored, 0).to(logits.dtype)


@operator(lambda logits, *_: torch.empty_like(logits))
def token_loss_gradient(logits: Tensor, labels: Tensor, weights: Tensor, normalizers: Tensor, ignored: int) -> Tensor:
    """The gradient of the sum of the losses, each times its weight, in the logits' dtype."""
    if uses_triton(logits.device):
        out = torch.empty_like(logits)
        kernels.backward(logits, labels, weights, normalizers, out, ignored)
        return out
    return differentiable_gradient(logits, labels, weights, ignored)


def write_gradient_over(logits: Tensor, labels: Tensor, weights: Tensor, normalizers: Tensor, ignored: int) -> Tensor:
    """`token_loss_gradient`, in the memory of the logits. No tracer may see this call."""
    logits = logits.detach()
    if not uses_triton(logits.device):
        return logits.copy_(differentiable_gradient(logits, labels, weights, ignored))
    kernels.backward(logits, labels, weights, normalizers, logits, ignored)
    return logits
