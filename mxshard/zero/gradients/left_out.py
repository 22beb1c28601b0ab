"""Trainable parameters that are not in `params`. Their gradients are averaged whole, for another optimizer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mxshard.runtime.comm import Comm
from mxshard.zero.buckets import Bucket


class LeftOutAverager:
    """`before_step` is called before any optimizer steps one of the parameters. It must be a bound method."""

    def __init__(
        self, buckets: Sequence[Bucket], dtype: torch.dtype, comm: Comm, before_step: Callable[[], None]
    ) -> None:
        self._buckets, self._dtype, self._comm = buckets, dtype, comm
        self.slots = [slot for bucket in buckets for slot in bucket.slots]
        self._ids, self._before_step = {id(slot.param) for slot in self.slots}, weakref.WeakMethod(before_step)
        if self.slots:
            _watchers().append(weakref.ref(self))

    def detach(self) -> None:
        self._ids = set()

    def notice_step(self, optimizer: Optimizer) -> None:
        is_ours = any(id(param) in self._ids for group in optimizer.param_groups for param in group["params"])
        if is_ours and (before_step := self._before_step()) is not None:
            before_step()

    @torch.no_grad()
    def average(self, gradients: Sequence[Tensor | None], used: Sequence[bool], contributors: int) -> None:
        """Sets each `param.grad` to the sum of the ranks' `gradients` over `contributors`, or to None if unused."""
        entries = zip(gradients, used, strict=True)
        for bucket in self._buckets:
            members = [(slot, *next(entries)) for slot in bucket.slots]
            members = [each for each in members if each[0].param.shape == each[0].shape]  # the step refuses a resize
            flat = bucket.masters.new_zeros(bucket.size, dtype=self._dtype)
            for slot, gradient, _ in members:
                if gradient is not None:
                    flat[slot.whole].view(slot.shape).copy_(gradient.to_dense())
            self._comm.sum(flat)
            flat.div_(contributors)
            for slot, gradient, is_used in members:
                if is_used:
                    target = torch.empty_like(slot.param) if gradient is None or gradient.is_sparse else gradient
                    slot.param.grad = target.copy_(flat[slot.whole].view(slot.shape))
                else:
                    slot.param.grad = None


@functools.cache
def _watchers() -> list[weakref.ref[LeftOutAverager]]:
    """In the order of construction, which is the same on every rank. The first call installs the one hook."""
    watchers: list[weakref.ref[LeftOutAverager]] = []

    def before_any_step(optimizer: Optimizer, *_: Any) -> None:
        for watcher in watchers:
            if (averager := watcher()) is not None:
                averager.notice_step(optimizer)

    register_optimizer_step_pre_hook(before_any_step)
    return watchers
