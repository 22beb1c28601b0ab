"""This rank's own gradients: taking them from autograd, noticing that they were cleared, and sending them early."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxshard.zero.gradients.communicator import OverlapDecision
from mxshard.zero.gradients.shares import GradientShares
from mxshard.zero.gradients.stand_in import GradientStandIn
from mxshard.zero.structure import form_of

_GRAD = operator.attrgetter("grad")

# Those whose pass queues buckets. One at a time may overlap: two would interleave differently on different ranks.
_queueing: weakref.WeakSet[LocalGradients] = weakref.WeakSet()


class Edit(NamedTuple):
    """An in-place operation, such as `mul_`, on some of the averaged gradients."""

    operation: str
    indices: tuple[int, ...]
    value: Tensor | float


class _PassEnd:
    """Calls back when the outermost backward pass ends. Only autograd holds it, so it dies if the pass fails."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._queue()

    def _queue(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        if node is None:
            self._callback()
            return

        def continue_in_the_outer_pass(*_: Any) -> None:  # `node` is a reentrant checkpoint
            handle.remove()
            self._queue()

        handle = node.register_hook(continue_in_the_outer_pass)


class LocalGradients:
    """Parameters are numbered as in `shares`, and those that were left out of the optimizer follow.

    Attributes:
        held: For each parameter, what this rank has accumulated and not yet queued or sent.
        used: For each sharded parameter, whether this rank knows it to have a gradient.
        cleared_at: For each sharded parameter, `shares.sent` when its gradient was last cleared.
        edits: What was done to the averaged gradients since the last sync.
        overlap: False inside `no_sync`.
    """

    def __init__(
        self, shares: GradientShares, params: Sequence[nn.Parameter], decision: OverlapDecision, owner: object
    ) -> None:
        self._shares, self._decision = shares, decision
        self.params, self.sharded = params, len(shares.slots)
        self._owner = weakref.ref(owner)
        self._stand_ins = [GradientStandIn(param, self._owner, index) for index, param in enumerate(self.params)]
        self._forms = list(map(form_of, self.params))
        self.held: list[Tensor | None] = [None] * len(self.params)
        self.overlap = True
        self.left_out_are_local = False
        self.has_changed = True  # since the last sync
        self._pass_end: weakref.ref[_PassEnd] | None = None
        self._first_gradient: Callable[[], Tensor | None] = lambda: None  # of the latest pass
        self._missing: list[set[int]] = []  # while a pass queues, for each bucket: the gradients that it waits for
        self._complete = self._started = 0  # buckets of that pass
        self.begin_step([False] * self.sharded)
        self._handles = [
            param.register_post_accumulate_grad_hook(functools.partial(_arrived, weakref.ref(self), index))
            for index, param in enumerate(self.params)
        ]
        self.detach = weakref.finalize(owner, _give_back, self.params, self._handles, self._owner)
        self.detach.atexit = False

    def begin_step(self, had_gradient: list[bool]) -> None:
        """`had_gradient` says which parameters keep a gradient of zero if they are cleared in place."""
        self._shares.sent = 0
        self._forget_all()
        self._had_gradient = list(had_gradient)
        self.is_used_up = any(had_gradient)

    def _forget_all(self) -> None:
        self._shares.drop_all()
        self.held[: self.sharded] = [None] * self.sharded
        self._queued: list[Tensor | None] = [None] * self.sharded
        self.used = [False] * self.sharded
        self._had_gradient = [False] * self.sharded
        self.cleared_at = [self._shares.sent] * self.sharded
        self.edits: list[Edit] = []
        self.may_queue = self.has_changed = True
        self.ran_a_pass = self.pass_failed = self.is_unsynchronized = self.is_used_up = False

    def clear(self, *, set_to_none: bool) -> None:
        """`zero_grad` of the sharded parameters."""
        self._decision.clears += 1
        if set_to_none:
            self._end_a_failed_pass()
            self._forget_all()
            for param in self.params[: self.sharded]:
                param.grad = None
        else:
            self.notice_changes()
            used = [self._has_gradient(index) for index in range(self.sharded)]
            self._forget_all()
            self.used = used
            self.show_stand_ins()

    def zero(self, index: int) -> None:
        """`param.grad.zero_()`: the parameter is still stepped, if it had a gradient."""
        self._end_a_failed_pass()
        if index < self.sharded:
            used = self._has_gradient(index)
            self._forget([index])
            self.used[index] = used
        elif (gradient := self.whole(index)) is not None:
            gradient.zero_()

    def _is_unsent(self, index: int) -> bool:
        return self.held[index] is not None or self._queued[index] is not None

    def _has_gradient(self, index: int) -> bool:
        return self._is_unsent(index) or self.used[index] or self._had_gradient[index]

    def _forget(self, indices: Sequence[int]) -> None:
        self._shares.drop(indices)
        for index in indices:
            self.held[index] = self._queued[index] = None
            self.used[index] = self._had_gradient[index] = False
            self.cleared_at[index] = self._shares.sent
        self.has_changed = True
        self.is_used_up = False
        self.ran_a_pass = False

    def whole(self, index: int) -> Tensor | None:
        """The plain gradient of a parameter that was left out."""
        gradient = self.params[index].grad
        return self.held[index] if isinstance(gradient, GradientStandIn) else gradient

    def notice_changes(self, arriving: int | None = None) -> bool:
        """Follows the caller's assignments to `param.grad`. Returns whether any stand-in was still in place.

        `arriving` is the parameter whose gradient a new backward pass has just written.
        """
        self._end_a_failed_pass()
        gradients = list(map(_GRAD, self.params))
        if all(map(operator.is_, gradients, self._stand_ins)):
            return True
        changed = [
            index for index, gradient in enumerate(gradients) if gradient is None or self._is_new(index, gradient)
        ]
        sharded = [index for index in changed if index < self.sharded]
        if len(sharded) == self.sharded:
            # A pass that failed leaves no stand-ins either, but it does leave gradients.
            has_remains = self.pass_failed and any(
                gradient is not None and (index != arriving or gradient is self._first_gradient())
                for index, gradient in enumerate(gradients[: self.sharded])
            )
            self._forget_all()
            self.pass_failed = has_remains
        elif sharded:
            self._forget(sharded)
        for index in changed:
            self.held[index] = gradients[index]
        return len(sharded) < self.sharded

    def _is_new(self, index: int, gradient: Tensor) -> bool:
        if isinstance(gradient, GradientStandIn):
            if gradient.owner is not self._owner or gradient.number != index:
                raise ValueError("a param.grad was given another parameter's gradient, which ZeroOptimizer cannot copy")
            return False
        return index >= self.sharded or gradient is not self.held[index]

    def show_stand_ins(self) -> None:
        if self._parameters_are_intact():
            for index in range(self.sharded):
                self.params[index].grad = self._stand_ins[index]

    def _parameters_are_intact(self) -> bool:
        """If they are not, gradients are left alone, and the next step says what happened."""
        return list(map(form_of, self.params)) == self._forms

    def unsent_buckets(self) -> list[bool]:
        return [any(map(self._is_unsent, members)) for members in self._shares.members]

    def send(self, bucket: int, *, in_backward: bool = False) -> None:
        """Sends what is queued for the bucket, or else what has accumulated since."""
        members = self._shares.members[bucket]
        span = slice(members.start, members.stop)
        has_queued = any(gradient is not None for gradient in self._queued[span])
        source = self._queued if in_backward or has_queued else self.held
        gradients, source[span] = source[span], [None] * len(members)
        self.used[span] = [used or each is not None for used, each in zip(self.used[span], gradients, strict=True)]
        self._shares.send(bucket, gradients, in_backward=in_backward)

    def accumulate(self, index: int, gradient: Tensor) -> Tensor:
        """Does autograd's work for a gradient that finds a stand-in in its place."""
        held = self.held[index]
        if held is None:
            total = gradient.clone()  # autograd may have given the same tensor to another parameter
        else:
            total = gradient + held if held.is_sparse else held.add_(gradient)
        self.held[index] = total
        return total

    def arrived(self, index: int) -> None:
        if self._pass_end is None or self._pass_end() is None:
            if not self._parameters_are_intact():
                return
            self._begin_pass(index)
        if self._missing and index < self.sharded:
            bucket = self._shares.bucket_of[index]
            missing = self._missing[bucket]
            missing.discard(index)
            if not missing and bucket == self._complete:
                self._queue_complete_buckets(len(self._missing))
                if self._decision.overlaps():
                    self._start_complete_buckets()

    def _begin_pass(self, arriving: int) -> None:
        # If no stand-in was left, the sharded parameters already hold their own gradients.
        for index in range(0 if self.notice_changes(arriving) else self.sharded, len(self.params)):
            self.params[index].grad = self.held[index]
        self.held = [None] * len(self.params)
        if (first := self.params[arriving].grad) is not None:
            self._first_gradient = weakref.ref(first)
        self._pass_end = weakref.ref(_PassEnd(self._end_pass))
        self.has_changed = self.ran_a_pass = True
        self.is_used_up = False
        self.is_unsynchronized = not self.overlap
        if self.overlap and self.may_queue:
            self.may_queue = False
            self._complete = 0
            self._started = 0
            self._missing = [{i for i in members if self.params[i].requires_grad} for members in self._shares.members]
            self._queue_complete_buckets(len(self._missing) - 1)
            self._decision.enter(may_overlap=not _queueing)
            _queueing.add(self)

    def _queue_complete_buckets(self, stop: int, *, pass_has_ended: bool = False) -> None:
        while self._complete < stop and (pass_has_ended or not self._missing[self._complete]):
            for index in self._shares.members[self._complete]:
                param = self.params[index]
                self._queued[index], param.grad = param.grad, self._stand_ins[index]
            self._complete += 1

    def _start_complete_buckets(self) -> None:
        while self._started < self._complete:
            self._started += 1
            self.send(self._started - 1, in_backward=True)

    def _end_pass(self) -> None:
        self._queue_complete_buckets(len(self._missing), pass_has_ended=True)
        self._stop_queueing()
        for index, param in enumerate(self.params):
            if not isinstance(gradient := param.grad, GradientStandIn):
                self.held[index], param.grad = gradient, self._stand_ins[index]
        self.left_out_are_local = len(self.params) > self.sharded

    def _stop_queueing(self) -> None:
        """After a decision to overlap, every rank starts every bucket."""
        if self._missing:
            self._complete = len(self._missing)
            self._missing = []
            _queueing.discard(self)
            if self._decision.leave():
                self._start_complete_buckets()
        self._pass_end = None

    def _end_a_failed_pass(self) -> None:
        if self._pass_end is not None:
            self._stop_queueing()
            self.pass_failed = True


def end_failed_passes() -> None:
    """Starts what a backward pass that raised still owes the other ranks. It comes before any other collective."""
    for gradients in list(_queueing):
        gradients._end_a_failed_pass()


def _arrived(gradients: weakref.ref[LocalGradients], index: int, param: Tensor) -> None:
    if (alive := gradients()) is not None:
        alive.arrived(index)


def _give_back(params: Sequence[Tensor], handles: Sequence[Any], owner: weakref.ref[Any]) -> None:
    for param, handle in zip(params, handles, strict=True):
        handle.remove()
        if isinstance(param.grad, GradientStandIn) and param.grad.owner is owner:
            param.grad = None
