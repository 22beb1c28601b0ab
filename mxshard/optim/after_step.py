"""Casting after the step of any optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from mxshard.runtime.agreement import agree
from mxshard.runtime.dispatch import never_traced
from mxshard.sharded.caster import ShardCaster
from mxshard.weights.starts.preparing import Starts
from mxshard.weights.unit import FlatUnit


def check_caster(caster: Any) -> None:
    if not isinstance(caster, ShardCaster):
        raise TypeError(f"caster must be an mxshard.ShardCaster; got {type(caster).__name__}")


class _Stepped(FlatUnit):
    """The masters that lie in the memory of an optimizer's parameters, unless those are frozen."""

    def __init__(self, caster: ShardCaster) -> None:
        super().__init__(caster, [f"shards[{index}]" for index in range(len(caster.shards))])
        self._ranges: list[range] = []

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        trained = (param for param in params if param.requires_grad or param.grad is not None)
        self._ranges = [range(param.data_ptr(), param.data_ptr() + param.nbytes) for param in trained]

    def masters(self) -> dict[str, torch.Tensor]:
        masters = super().masters().items()
        return {name: each for name, each in masters if any(each.data_ptr() in memory for memory in self._ranges)}


class Preparation:
    """Moves the ties of masters from 16 bits, and spreads quantized ones, before they are updated.

    That waits for the device, so it is done only at the first step, and at the next after a call of `cast()`. Whoever
    loads masters must make that call to use them, and makes it on every rank.
    """

    def __init__(self, caster: ShardCaster) -> None:
        self._caster = caster
        self._stepped = _Stepped(caster)
        self._starts = Starts([self._stepped])
        self._cast_calls: int | None = None

    @never_traced
    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        caster = self._caster
        if self._cast_calls != caster.cast_calls and not caster.is_capturing():
            agree(caster.pipeline.comm, lambda: caster.cast_with(None), device=caster.device)
            self._stepped.follow(optimizer)
            self._starts.prepare_now()
            self._cast_calls = caster.cast_calls


def cast_after_step(optimizer: torch.optim.Optimizer, caster: ShardCaster) -> RemovableHandle:
    """Runs `caster.cast()` at the end of every `optimizer.step()`, until the handle's `remove()` is called.

    The cast is collective, so all ranks must step together, and skip a step together.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer; got {type(optimizer).__name__}")
    check_caster(caster)

    preparation = Preparation(caster)

    def prepare(*_: Any) -> None:
        if handle.id in optimizer._optimizer_step_post_hooks:
            preparation.before_step(optimizer)

    def cast(*_: Any) -> None:
        caster.cast_with(None)

    optimizer.register_step_pre_hook(prepare)
    return (handle := optimizer.register_step_post_hook(cast))
