"""The averaged gradients: where the ranks meet to complete them, and what may be done to them before the step.

Ranks may use different parameters and run different numbers of backward passes. At a meeting they sum a summary that
says who still holds what, and send that, until nothing is left. An ordinary step needs one summary.

Reading a stand-in calls a meeting too. A rank that does not read, because it has no gradient or does not log, serves
the readers from its next meeting, and there repeats any clipping that it could not take part in.
"""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mxshard.runtime.waiting import warn_if_slow
from mxshard.zero.buckets import Bucket, Role
from mxshard.zero.gradients.backward import Edit, LocalGradients, end_failed_passes
from mxshard.zero.gradients.channel import Channel, OverlapVote
from mxshard.zero.gradients.left_out import LeftOutAverager
from mxshard.zero.gradients.mx_reduction import BackgroundReducer
from mxshard.zero.gradients.shares import GradientShares

_owners = WeakIdKeyDictionary()  # parameter -> weak reference to the Gradients that takes its gradient


class Totals(NamedTuple):
    """The same on every rank."""

    norm: float
    used: list[bool]  # for each trained parameter, whether any rank had a gradient
    alarm: bool  # whether any rank raised one


class _Request(NamedTuple):
    call: str
    order: float | None = None  # of the norms that a reader wants


_READ = "a read of param.grad"
_SERVE = "a call of another ZeroOptimizer"
_LONE_READER = (
    "This rank is reading or clipping param.grad, which needs every rank, and is still waiting for the others. If they "
    "do not read it, they must reach optimizer.step() without another collective. Read it on every rank, or use "
    "optimizer.clip_grad_norm_."
)


class _Account(NamedTuple):
    """What a rank has done since the last meeting. In an ordinary step it is the same on all."""

    request: _Request
    cleared_at: list[int]
    edits: list[Edit]
    is_behind: bool  # it served a reader without having run a backward pass, so it may have missed edits


class _Flags(NamedTuple):
    """Raised by any rank."""

    pass_failed: bool
    is_unsynchronized: bool
    left_out_are_waiting: bool
    is_used_up: bool


class _Summary(NamedTuple):
    norm: float
    alarm: bool
    accounts_agree: bool
    flags: _Flags
    unsent: list[bool]  # for each bucket
    used: list[bool]  # for each parameter, trained or left out


class Gradients:
    """Takes the gradients of all trainable parameters, from any earlier optimizer too. It owns their stand-ins."""

    def __init__(
        self, buckets: Sequence[Bucket], dtype: torch.dtype, channel: Channel, reducer: BackgroundReducer | None
    ) -> None:
        self._channel, self._comm = channel, channel.comm
        trained, left_out = ([each for each in buckets if each.role is role] for role in (Role.TRAINED, Role.LEFT_OUT))
        self.shares = GradientShares(trained, dtype, self._comm, reducer)
        self._left_out = LeftOutAverager(left_out, dtype, self._comm, self._before_another_optimizer)
        self._slots = [*self.shares.slots, *self._left_out.slots]
        self.attached, self.inherited = True, any(slot.param in _owners for slot in self._slots)
        for slot in self._slots:
            if slot.param in _owners and (earlier := _owners[slot.param]()) is not None:
                earlier.detach()
            _owners[slot.param] = weakref.ref(self)
        self._number = channel.join(self)
        self._vote = OverlapVote(channel, self._number)
        self.local = LocalGradients(self.shares, [slot.param for slot in self._left_out.slots], self._vote, self)
        self._norms: dict[float, Tensor] = {}
        self._no_alarm = torch.zeros(1, dtype=torch.float64, device=channel.device)
        self._is_behind = False

    def detach(self) -> None:
        if self.attached:
            self.attached = False
            for index in range(self.local.sharded, len(self._slots)):
                self._slots[index].param.grad = self.local.whole(index)
            self.local.detach()
            self._left_out.detach()
            self._channel.leave(self._number)

    def finish(self, call: str, alarms: Sequence[Tensor]) -> Totals:
        """Completes `shares`. Collective, and waits for the device, on which `alarms` are booleans."""
        totals = self._meet_until_answered(_Request(call), alarms)
        self.shares.zero_the_unfilled()
        return totals

    def scale(self, factor: float) -> None:
        """Every rank calls it, after `finish`."""
        torch._foreach_mul_(self.shares.flats, factor)
        self._norms = {}

    def name_of(self, index: int) -> str:
        return self._slots[index].name

    def is_sharded(self, index: int) -> bool:
        return index < self.local.sharded

    def is_used_up(self, index: int) -> bool:
        return self.is_sharded(index) and self.local.is_used_up

    def accumulate(self, index: int, gradient: Tensor) -> Tensor:
        return self.local.accumulate(index, gradient)

    def zero(self, index: int) -> None:
        self.local.zero(index)

    def whole(self, index: int) -> Tensor:
        """The averaged gradient of a parameter that was left out."""
        if self.local.left_out_are_waiting:
            self._meet_until_answered(_Request(_READ))
        gradient = self.local.whole(index)
        return torch.zeros_like(self._slots[index].param) if gradient is None else gradient

    def norms(self, order: float) -> Tensor:
        """The norm of each trained parameter's averaged gradient."""
        if self.local.has_changed or order not in self._norms:
            self._meet_until_answered(_Request(_READ, order))
        return self._norms[order]

    def edit(self, operation: str, indices: Sequence[int], value: Tensor | float) -> None:
        """Applies an in-place operation, such as `mul_`, to some of the averaged gradients."""
        if self.local.has_changed:
            self._meet_until_answered(_Request(_READ))
        if isinstance(value, Tensor):
            value = value.to(self._channel.device, torch.float32, copy=True).reshape(())
        self.local.edits.append(Edit(operation, tuple(indices), value))
        self._apply(self.local.edits[-1])

    def _apply(self, edit: Edit) -> None:
        self._norms = {}
        if pieces := [piece for index in edit.indices if (piece := self.shares.pieces[index]).numel()]:
            value = float(edit.value) if edit.operation.startswith("clamp") else edit.value
            getattr(torch, f"_foreach_{edit.operation}")(pieces, value)

    def _before_another_optimizer(self) -> None:
        self._meet_until_answered(_Request("another optimizer's step"))

    @torch.no_grad()
    def _meet_until_answered(self, request: _Request, alarms: Sequence[Tensor] = ()) -> Totals:
        if not self.attached:
            raise ValueError("this gradient belonged to a ZeroOptimizer that was removed; run a new backward pass")
        end_failed_passes()
        is_reading = request.call == _READ
        with warn_if_slow(_LONE_READER) if is_reading and self._comm.size > 1 else contextlib.nullcontext():
            while True:
                member = self._channel.whose_turn(self._number, is_reading)
                if member is not self:
                    member._meet(_Request(_SERVE), ())
                elif (totals := self._meet(request, alarms)) is not None:
                    self._is_behind = False
                    return totals

    def _meet(self, request: _Request, alarms: Sequence[Tensor]) -> Totals | None:
        """One meeting of all ranks. Returns None if it served another rank's read, and not `request`."""
        local = self.local
        local.notice_changes()
        account = _Account(request, local.cleared_at, self._describe_edits(), self._is_behind)
        summary, served = self._summarize(account, alarms), request
        flags = summary.flags
        if flags.pass_failed:
            raise ValueError("a backward pass raised, and left a part of the gradients; call optimizer.zero_grad()")
        if not summary.accounts_agree:
            served = self._reconcile(account, summary)
            summary = self._summarize(None, alarms)
        self.local.edits = []
        if served.call == _READ and flags.is_unsynchronized:
            raise ValueError(
                "param.grad was used after a backward pass inside no_sync(), when it is not averaged yet. Run the "
                "last pass outside no_sync(), or clip with optimizer.clip_grad_norm_."
            )
        summary = self._send_the_rest(summary, alarms)
        used = summary.used[: local.sharded]
        if flags.left_out_are_waiting:
            self._average_left_out(summary, self._comm.size)
        if served.order is not None and flags.is_used_up and not any(used):
            raise ValueError("param.grad was read after step(), which uses the gradients up; read it before the step")
        if local.has_changed:
            self._norms = {}
        if served.order is not None:
            self._norms[served.order] = self.shares.norms(served.order)
        if any(used) or served.call == _READ:
            local.used, local.may_open_a_round = list(used), not any(used)
            local.show_stand_ins(range(local.sharded))
        local.has_changed = False
        if served == request or request == _Request(_READ):
            return Totals(summary.norm, used, summary.alarm)
        self._is_behind |= not local.ran_a_pass
        return None

    def _describe_edits(self) -> list[Edit]:
        """For the other ranks: with their values on the host."""
        if self._comm.size == 1:
            return []
        return [edit._replace(value=float(edit.value)) for edit in self.local.edits]

    def _send_the_rest(self, summary: _Summary, alarms: Sequence[Tensor]) -> _Summary:
        while any(summary.unsent):
            self._norms = {}
            for bucket, is_unsent in enumerate(summary.unsent):
                if is_unsent:
                    self.local.send(bucket)
            summary = self._summarize(None, alarms)
        return summary

    def _left_out_gradients(self) -> list[Tensor | None]:
        return [self.local.whole(index) for index in range(self.local.sharded, len(self._slots))]

    def _average_left_out(self, summary: _Summary, contributors: int, *, contribute: bool = True) -> None:
        gradients = [gradient if contribute else None for gradient in self._left_out_gradients()]
        self._left_out.average(gradients, summary.used[self.local.sharded :], contributors)
        self.local.held[self.local.sharded :] = [None] * len(gradients)
        self.local.left_out_are_waiting = False

    def _summarize(self, account: _Account | None, alarms: Sequence[Tensor]) -> _Summary:
        """One all-reduce, and one wait for the device."""
        local = self.local
        flags = _Flags(local.pass_failed, local.is_unsynchronized, local.left_out_are_waiting, local.is_used_up)
        unsent = local.unsent_buckets()
        has_left_out = [gradient is not None for gradient in self._left_out_gradients()]
        marks = [*flags, *unsent, *local.used, *has_left_out]
        squares = self.shares.sum_of_squares()
        raised = torch.stack(list(alarms)).sum(0, keepdim=True, dtype=squares.dtype) if alarms else self._no_alarm
        if self._comm.size == 1:
            (total, alarm), accounts_agree = torch.cat([squares, raised]).tolist(), True
        else:
            # Numbers are all equal exactly if their variance is zero. Halves keep the sums exact in FP64.
            halves = divmod(zlib.crc32(repr(account).encode()), 1 << 16)
            moments = [half**power for half in halves for power in (1, 2)]
            message = torch.cat([squares, raised, squares.new_tensor([*moments, *marks])])
            self._comm.sum(message)
            total, alarm, high, high_squared, low, low_squared, *counts = message.tolist()
            pairs = (high, high_squared), (low, low_squared)
            accounts_agree = all(int(first) ** 2 == self._comm.size * int(second) for first, second in pairs)
            marks = list(map(bool, counts))
        self._vote.ranks_met()
        flags, rest = _Flags(*marks[: len(flags)]), marks[len(flags) :]
        return _Summary(total**0.5, bool(alarm), accounts_agree, flags, rest[: len(unsent)], rest[len(unsent) :])

    def _reconcile(self, mine: _Account, summary: _Summary) -> _Request:
        """Brings ranks that are behind up to date, or raises on all. Returns the request to serve."""
        accounts = self._comm.share(mine, self._channel.device)
        for index, counts in enumerate(zip(*(account.cleared_at for account in accounts), strict=True)):
            if len(set(counts)) > 1:
                raise ValueError(
                    f"the gradient of {self.name_of(index)} was cleared on some ranks only, after it had been "
                    "averaged. Call optimizer.zero_grad() on every rank: model.zero_grad() cannot reach a rank that "
                    "ran no backward pass."
                )
        is_following = [account.is_behind and not account.edits for account in accounts]
        leaders = [account for account, follows in zip(accounts, is_following, strict=True) if not follows]
        if len({repr(account.edits) for account in leaders}) > 1:
            raise ValueError(
                "ranks scaled or clipped the averaged gradients differently. Call optimizer.zero_grad(), and from "
                "then on pass the same parameters and limits on every rank."
            )
        if leaders and any(is_following):
            follows = is_following[self._comm.rank]
            for edit in leaders[0].edits if follows else ():
                self._apply(edit)
            if not summary.flags.left_out_are_waiting:
                self._average_left_out(summary, len(leaders), contribute=not follows)
        requests = [account.request for account in accounts]
        if reads := [request for request in requests if request.call == _READ]:
            return reads[0]
        if len(calls := sorted({request.call for request in requests})) > 1:
            raise ValueError(
                f"some ranks are in {calls[0]} and others in {calls[1]}; make the same calls on every rank"
            )
        return mine.request
