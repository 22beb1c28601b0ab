"""Casting after the step of any optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from mxshard.sharded.caster import ShardCaster


def check_caster(caster: Any) -> None:
    if not isinstance(caster, ShardCaster):
        raise TypeError(f"caster must be an mxshard.ShardCaster; got {type(caster).__name__}")


def cast_after_step(optimizer: torch.optim.Optimizer, caster: ShardCaster) -> RemovableHandle:
    """Runs `caster.cast()` at the end of every `optimizer.step()`, until the handle's `remove()` is called.

    The cast is collective, so all ranks must step together, and skip a step together.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer; got {type(optimizer).__name__}")
    check_caster(caster)

    def cast(*_: Any) -> None:
        caster.cast()

    return optimizer.register_step_post_hook(cast)
