"""The product of a step of `generate()`, whose time goes into launches and into reading the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.compute.arguments import can_read
from mxshard.formats.blocks import BAND
from mxshard.formats.recipe import SQUARE
from mxshard.kernels.launcher import allocator_on
from mxshard.kernels.products.few_tokens import TOKENS, few_tokens_launch
from mxshard.kernels.products.tokens import aligned
from mxshard.runtime.dispatch import uses_triton
from mxshard.weights.byte_backed import ByteBacked

_MOST_TOKENS = 64  # each 16 decode the weights again, so more are faster with a decoded copy
_MOST_WEIGHTS = 3


def takes_one_launch(weights: Sequence[Tensor], casts: Sequence[Any], like: Tensor) -> bool:
    """Whether `times_encoded` fits these weights, and activations `like` this tensor. `casts` are those of masters."""
    if not uses_triton(like.device) or like.dtype != torch.bfloat16 or len(weights) > _MOST_WEIGHTS:
        return False
    if any(side % BAND for weight in weights for side in weight.shape):
        return False
    if all(isinstance(weight, ByteBacked) for weight in weights):
        return can_read(like, *weights)
    dtypes = {weight.dtype for weight in weights}
    return all(cast and cast.recipe == SQUARE for cast in casts) and dtypes in ({torch.float32}, {like.dtype})


def times_encoded(x: Tensor, weights: Sequence[Any], rows: tuple[int, ...]) -> Tensor | None:
    """`x` times the decoded weights, with no copy of them. None for many tokens, or for memory that it cannot read."""
    tokens, cols = x.shape
    if tokens > _MOST_TOKENS:
        return None
    sources: list[Any] = []
    for weight in weights:
        data, grid = (weight.codes, weight.scales) if isinstance(weight, ByteBacked) else (weight, None)
        address = data.data_ptr()  # which is 0 if it is freed
        if not address or address % 16 or not data.is_contiguous() or data.get_device() != x.get_device():
            return None
        sources += data, grid
    sources += sources[:2] * (_MOST_WEIGHTS - len(weights))
    device, outputs = x.device, sum(rows)
    out = allocator_on(device)((tokens, outputs), (outputs, 1), x.dtype)
    launch = few_tokens_launch(device, rows, cols, data.dtype)
    launch.over((tokens + TOKENS.value - 1) // TOKENS.value, aligned(x), out, *sources, tokens=tokens)
    return out
