"""Two methods that a loaded model gets in place of transformers' own, which know nothing of its bytes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from mxshard.core.handle import handles_of
from mxshard.core.held_bytes import become
from mxshard.fsdp.private.groups import groups_of
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.loaded import is_loaded


def add_methods(model: Any) -> None:
    """A copy or a pickle of the model gets its own."""
    model.dequantize = functools.partial(_dequantize, model)
    model.save_pretrained = functools.partial(_save_pretrained, model)


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Makes the weights plain parameters of their decoded values, which are still frozen."""
    if handles_of(model) or groups_of(model):
        raise ValueError("dequantize() needs a model that is not sharded, with mxshard off; call it before those")
    for param in filter(is_loaded, model.parameters()):
        become(param, param.decoded().to(dtype or param.dtype))
    return model


def _save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Stores the decoded values, which must all fit on the host. With adapters, transformers stores only those."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        entries = (model.state_dict() if state_dict is None else state_dict).items()
        state_dict = {name: each.decoded().cpu() if isinstance(each, ByteBacked) else each for name, each in entries}
    return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *args, **kwargs)
