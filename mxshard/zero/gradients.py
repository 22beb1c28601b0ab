"""Averaging gradients into each rank's share, overlapped with the backward pass.

Ranks must start the same collectives in the same order, though they may use different parameters and run different
numbers of backward passes. So a step has exactly one overlapped round, over all buckets in their fixed order.
Gradients that arrive after their bucket has left wait in `param.grad`, until the ranks agree on a second round.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mxshard.runtime.comm import Comm
from mxshard.zero.buckets import Bucket

_IN_FLIGHT = 2  # whole buckets held while they are reduced

_owners = WeakIdKeyDictionary()  # parameter -> weak reference to the Gradients that takes its gradient


class Totals(NamedTuple):
    """The same on every rank."""

    norm: float
    used: list[bool]  # for each slot, whether any rank had a gradient
    alarm: bool  # whether any rank raised it


class _Reduction(NamedTuple):
    bucket: int
    work: dist.Work | None
    share: Tensor
    whole: Tensor


class Gradients:
    def __init__(self, buckets: Sequence[Bucket], dtype: torch.dtype, comm: Comm) -> None:
        self._buckets, self._dtype, self._comm = buckets, dtype, comm
        self.slots = [slot for bucket in buckets for slot in bucket.slots]
        self.shares = [torch.zeros_like(bucket.masters) for bucket in buckets]
        self.pieces = [
            share[slot.own] for bucket, share in zip(buckets, self.shares, strict=True) for slot in bucket.slots
        ]
        self.overlap = self.attached = True
        self.inherited = any(slot.param in _owners for slot in self.slots)
        self._flying: collections.deque[_Reduction] = collections.deque()
        self._in_backward: bool
        self._missing: list[set[str]]  # for each bucket, the gradients that it still waits for
        self._versions: dict[str, int]  # of each param.grad, as autograd left it
        self._reset()
        self._handles = []
        for index, bucket in enumerate(buckets):
            for slot in bucket.slots:
                if slot.param in _owners and (earlier := _owners[slot.param]()) is not None:
                    earlier.detach()
                _owners[slot.param] = weakref.ref(self)
                hook = functools.partial(_arrived, weakref.ref(self), index, slot.name)
                self._handles.append(slot.param.register_post_accumulate_grad_hook(hook))

    def detach(self) -> None:
        self.attached = False
        for handle in self._handles:
            handle.remove()

    def arrived(self, index: int, name: str, grad: Tensor) -> None:
        self._versions[name] = grad._version
        if not self.overlap or self._next == len(self._buckets):
            return
        if not self._in_backward:
            self._in_backward = True
            # The round must be on its way before the caller's own collectives, whatever went unused on this rank.
            torch.autograd.Variable._execution_engine.queue_callback(self._start_the_rest)
        self._missing[index].discard(name)
        while self._next < len(self._buckets) and not self._missing[self._next]:
            self._start_next()

    @torch.no_grad()
    def finish(self, alarm: bool = False) -> Totals:
        """Completes `shares`. Collective, and waits for the device."""
        waiting = [(slot.name, slot.param.grad) for slot in self.slots if slot.param.grad is not None]
        edited = self._next > 0 and any(
            grad._version != self._versions.get(name, grad._version) for name, grad in waiting
        )
        self._start_the_rest()
        while True:
            self._land(0)
            late = [any(slot.param.grad is not None for slot in bucket.slots) for bucket in self._buckets]
            flags = [alarm, edited, *late, *(slot.name in self._used for slot in self.slots)]
            squares = torch.stack(torch._foreach_norm(self.shares)).double().square().sum()
            summary = torch.cat([squares[None], squares.new_tensor(flags)])
            self._comm.sum(summary)
            total, alarms, edits, *counts = summary.tolist()
            if edits:
                raise ValueError(
                    "a param.grad was edited, but it holds only a part of the gradient; clip with "
                    "optimizer.clip_grad_norm_"
                )
            if not any(counts[: len(late)]):
                return Totals(total**0.5, [count > 0 for count in counts[len(late) :]], alarms > 0)
            for index in range(len(late)):
                if counts[index]:
                    self._start(index)

    def clear(self) -> None:
        if self._next:  # a backward pass may have been cut short
            self._start_the_rest()
        self._land(0)
        for slot in self.slots:
            slot.param.grad = None
        self._reset()

    def _reset(self) -> None:
        self._next, self._in_backward = 0, False
        self._missing = [{slot.name for slot in bucket.slots if slot.param.requires_grad} for bucket in self._buckets]
        self._used: set[str] = set()
        self._versions = {}
        self._filled: set[int] = set()

    def _start_the_rest(self) -> None:
        while self._next < len(self._buckets):
            self._start_next()

    def _start_next(self) -> None:
        self._next += 1
        self._start(self._next - 1)

    @torch.no_grad()
    def _start(self, index: int) -> None:
        self._land(_IN_FLIGHT - 1)
        bucket, share = self._buckets[index], self.shares[index]
        whole = share.new_zeros(bucket.size, dtype=self._dtype)
        for slot in bucket.slots:
            if slot.param.grad is not None:
                whole[slot.whole].view(slot.param.shape).copy_(slot.param.grad.to_dense())
                slot.param.grad = None
                self._used.add(slot.name)
        if index in self._filled or self._dtype != share.dtype:
            share = torch.empty_like(share, dtype=self._dtype)
        self._flying.append(_Reduction(index, self._comm.reduce_scatter(share, whole), share, whole))

    @torch.no_grad()
    def _land(self, leave: int) -> None:
        while len(self._flying) > leave:
            index, work, reduced, _ = self._flying.popleft()
            if work is not None:
                work.wait()
            if index in self._filled:
                self.shares[index].add_(reduced.float().div_(self._comm.size))
            else:
                self.shares[index].copy_(reduced).div_(self._comm.size)
                self._filled.add(index)


def _arrived(owner: weakref.ref[Gradients], index: int, name: str, param: Tensor) -> None:
    if (gradients := owner()) is not None and param.grad is not None:
        gradients.arrived(index, name, param.grad)
