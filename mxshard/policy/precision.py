"""Which of a model's tensors stay in FP32 when the rest are converted to 16 bits."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.policy.default_rule import unwrapped_path

# In any model: rotary frequencies are multiplied by large positions, and a router's biases differ by far less than
# their size. Both are only ever used in FP32.
_ALWAYS = re.compile(r"(inv_freq|expert_bias|e_score_correction_bias|tokens_per_expert)$")


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[int]:
    """The identities of those tensors. In a model of transformers, they are what `from_pretrained(dtype=)` keeps."""
    kept = {id(buffer) for name, buffer in model.named_buffers() if _ALWAYS.search(name)}
    for inner in _pretrained_models(model):
        marks = list(inner._keep_in_fp32_modules_strict or ())
        marks += inner._keep_in_fp32_modules or () if dtype == torch.float16 else ()
        built_so = _built_in_fp32(inner, dtype)
        for name, tensor in _named_tensors(inner):
            if name in built_so or any(re.search(mark.replace("*", ".*"), name) for mark in marks):
                kept.add(id(tensor))
    return kept


def _pretrained_models(module: nn.Module) -> Iterator[Any]:
    """The outermost ones."""
    if hasattr(type(module), "_keep_in_fp32_modules_strict"):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_models(child)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        yield ".".join(unwrapped_path(name)), tensor


def _built_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Those whose module asks for that dtype when it makes them."""
    with contextlib.suppress(TypeError), torch.device("meta"):  # a user's subclass may take other arguments
        blank = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
        return {name for name, tensor in _named_tensors(blank) if tensor.dtype == torch.float32}
    return set()
