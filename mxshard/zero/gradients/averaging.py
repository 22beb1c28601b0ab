"""The sync that completes the averaged gradients, and what may be done to them before the step."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from mxshard.runtime.step_hooks import before_any_step, parameter_ids
from mxshard.runtime.waiting import warn_if_slow
from mxshard.zero.buckets import Bucket, Role
from mxshard.zero.gradients.backward import Edit, LocalGradients, end_failed_passes
from mxshard.zero.gradients.communicator import OverlapDecision, SharedCommunicator
from mxshard.zero.gradients.mx_reduction import BackgroundReducer
from mxshard.zero.gradients.shares import GradientShares


class Totals(NamedTuple):
    """The result of a sync's all-reduce, the same on every rank. After `states_agree`, each is true if on any rank."""

    norm: float
    states_agree: bool
    unsent: list[bool]  # for each bucket
    used: list[bool]  # for each trained parameter, whether it has a gradient
    left_out_used: list[bool]
    model_changed: bool  # from outside the optimizer
    pass_failed: bool
    is_unsynchronized: bool
    left_out_are_local: bool
    is_used_up: bool


class _Request(NamedTuple):
    call: str
    order: float | None = None  # of the norms that a reader wants


_READ = "a read of param.grad"
_OTHER_ZERO = "a call of another ZeroOptimizer"
_LONE_READER = (
    "This rank is reading or clipping param.grad, which needs every rank, and is still waiting for the others. If they "
    "do not read it, they must reach optimizer.step() without another collective. Read it on every rank, or use "
    "optimizer.clip_grad_norm_."
)


class _RankState(NamedTuple):
    """What a rank has done since the last sync. In an ordinary step it is the same on all."""

    request: _Request
    cleared_at: list[int]
    edits: list[Edit]
    is_behind: bool  # it joined a reader's sync without a backward pass, so it may have missed edits


class Gradients:
    """Takes the gradients of all trainable parameters. It owns their stand-ins."""

    def __init__(
        self, buckets: list[Bucket], dtype: torch.dtype, shared: SharedCommunicator, reducer: BackgroundReducer | None
    ) -> None:
        self._shared = shared
        self._comm = shared.comm
        self._dtype = dtype
        trained = [bucket for bucket in buckets if bucket.role is Role.TRAINED]
        self._left_out = [bucket for bucket in buckets if bucket.role is Role.LEFT_OUT]
        self.shares = GradientShares(trained, dtype, self._comm, reducer)
        self.slots = [slot for bucket in (*trained, *self._left_out) for slot in bucket.slots]
        params = [slot.param for slot in self.slots]
        self.attached = True
        self._number = shared.attach(self)
        self._decision = OverlapDecision(self._comm, shared.device, self._number)
        self.local = LocalGradients(self.shares, params, self._decision, self)
        self._norms: dict[float, Tensor] = {}
        self._no_change = torch.zeros(1, dtype=torch.float64, device=shared.device)
        self._is_behind = False
        self._left_out_ids = set(map(id, params[self.local.sharded :]))
        if self._left_out:
            before_any_step(self._before_any_step)

    def detach(self) -> None:
        if self.attached:
            self.attached = False
            for index in range(self.local.sharded, len(self.slots)):
                self.slots[index].param.grad = self.local.whole(index)
            self.local.detach()
            self._shared.attached -= 1

    def finish(self, call: str, changes: Sequence[Tensor]) -> Totals:
        """Completes `shares`. Collective, and waits for the device. On it, `changes` say whether the model changed."""
        totals = self._sync(_Request(call), changes)
        self.shares.zero_the_unfilled()
        return totals

    def scale(self, factor: float) -> None:
        """Every rank calls it, after `finish`."""
        torch._foreach_mul_(self.shares.flats, factor)
        self._norms = {}

    def whole(self, index: int) -> Tensor:
        """The averaged gradient of a parameter that was left out."""
        if self.local.left_out_are_local:
            self._sync(_Request(_READ))
        gradient = self.local.whole(index)
        return torch.zeros_like(self.slots[index].param) if gradient is None else gradient

    def norms(self, order: float) -> Tensor:
        """The norm of each trained parameter's averaged gradient."""
        if self.local.has_changed or order not in self._norms:
            self._sync(_Request(_READ, order))
        return self._norms[order]

    def edit(self, operation: str, indices: Sequence[int], value: Tensor | float) -> None:
        """Applies an in-place operation, such as `mul_`, to some of the averaged gradients."""
        if self.local.has_changed:
            self._sync(_Request(_READ))
        if isinstance(value, Tensor):
            value = value.to(self._shared.device, torch.float32, copy=True).reshape(())
        self.local.edits.append(Edit(operation, tuple(indices), value))
        self._apply(self.local.edits[-1])

    def _apply(self, edit: Edit) -> None:
        self._norms = {}
        if pieces := [piece for index in edit.indices if (piece := self.shares.pieces[index]).numel()]:
            value = float(edit.value) if edit.operation.startswith("clamp") else edit.value
            getattr(torch, f"_foreach_{edit.operation}")(pieces, value)

    def _before_any_step(self, optimizer: Optimizer) -> None:
        if self.attached and not self._left_out_ids.isdisjoint(parameter_ids(optimizer)):
            self._sync(_Request("another optimizer's step"))

    @torch.no_grad()
    def _sync(self, request: _Request, changes: Sequence[Tensor] = ()) -> Totals:
        if not self.attached:
            raise ValueError("this gradient belonged to a ZeroOptimizer that was removed; run a new backward pass")
        end_failed_passes()
        is_reading = request.call == _READ
        with warn_if_slow(_LONE_READER) if is_reading and self._comm.size > 1 else contextlib.nullcontext():
            while True:
                member = self._shared.next_to_sync(self._number, is_reading)
                if member is not self:
                    member._sync_once(_Request(_OTHER_ZERO), ())
                elif (totals := self._sync_once(request, changes)) is not None:
                    self._is_behind = False
                    return totals

    def _sync_once(self, request: _Request, changes: Sequence[Tensor]) -> Totals | None:
        """Returns None if the ranks carried out another rank's read, and not `request`."""
        local = self.local
        local.notice_changes()
        # Other ranks need the edits' values on the host.
        edits = [edit._replace(value=float(edit.value)) for edit in local.edits] if self._comm.size > 1 else []
        state = _RankState(request, local.cleared_at, edits, self._is_behind)
        totals = first = self._all_reduce_totals(state, changes)
        agreed = request
        if first.pass_failed:
            raise ValueError("a backward pass raised, and left a part of the gradients; call optimizer.zero_grad()")
        if not totals.states_agree:
            agreed = self._reconcile(state, totals)
            totals = self._all_reduce_totals(None, changes)
        self.local.edits = []
        if agreed.call == _READ and first.is_unsynchronized:
            raise ValueError(
                "param.grad was used after a backward pass inside no_sync(), when it is not averaged yet. Run the "
                "last pass outside no_sync(), or clip with optimizer.clip_grad_norm_."
            )
        while any(totals.unsent):
            self._norms = {}
            for bucket in itertools.compress(itertools.count(), totals.unsent):
                local.send(bucket)
            totals = self._all_reduce_totals(None, changes)
        if first.left_out_are_local:
            self._average_left_out(totals, self._comm.size)
        if agreed.order is not None and first.is_used_up and not any(totals.used):
            raise ValueError("param.grad was read after step(), which uses the gradients up; read it before the step")
        if local.has_changed:
            self._norms = {}
        if agreed.order is not None:
            self._norms[agreed.order] = self.shares.norms(agreed.order)
        if any(totals.used) or agreed.call == _READ:
            local.used = list(totals.used)
            local.may_queue = not any(totals.used)
            local.show_stand_ins()
        local.has_changed = False
        if agreed == request or request == _Request(_READ):
            return totals
        self._is_behind |= not local.ran_a_pass
        return None

    def _average_left_out(self, totals: Totals, contributors: int, *, contribute: bool = True) -> None:
        """Sets each `param.grad` to the sum over the ranks that contribute, over their number; to None if unused."""
        local = self.local
        numbers = itertools.count(self.local.sharded)
        for bucket in self._left_out:
            flat = bucket.masters.new_zeros(bucket.size, dtype=self._dtype)
            members = []
            for slot, index in zip(bucket.slots, numbers, strict=False):
                gradient = local.whole(index) if contribute else None
                local.held[index] = None
                if slot.param.shape == slot.shape:  # the step refuses a resize
                    members.append((slot, gradient, totals.left_out_used[index - local.sharded]))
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
        local.left_out_are_local = False

    def _all_reduce_totals(self, state: _RankState | None, changes: Sequence[Tensor]) -> Totals:
        """One all-reduce, and one wait for the device."""
        local = self.local
        flags = local.pass_failed, local.is_unsynchronized, local.left_out_are_local, local.is_used_up
        unsent = local.unsent_buckets()
        left_out = [local.whole(index) is not None for index in range(local.sharded, len(self.slots))]
        bits = [*unsent, *local.used, *left_out, *flags]
        squares = self.shares.sum_of_squares()
        changed = torch.stack(list(changes)).sum(0, keepdim=True, dtype=squares.dtype) if changes else self._no_change
        if self._comm.size == 1:
            total, changes_found = torch.cat([squares, changed]).tolist()
            states_agree = True
        else:
            # Numbers are all equal exactly if their variance is zero. Halves keep the sums exact in FP64.
            halves = divmod(zlib.crc32(repr(state).encode()), 1 << 16)
            moments = [half**power for half in halves for power in (1, 2)]
            message = torch.cat([squares, changed, squares.new_tensor([*moments, *bits])])
            self._comm.sum(message)
            total, changes_found, high, high_squared, low, low_squared, *counts = message.tolist()
            pairs = (high, high_squared), (low, low_squared)
            states_agree = all(int(first) ** 2 == self._comm.size * int(second) for first, second in pairs)
            bits = list(map(bool, counts))
        self._decision.after_all_reduce()
        rest = iter(bits)
        unsent, used, left_out = (list(itertools.islice(rest, len(own))) for own in (unsent, local.used, left_out))
        return Totals(total**0.5, states_agree, unsent, used, left_out, bool(changes_found), *rest)

    def _reconcile(self, mine: _RankState, totals: Totals) -> _Request:
        """Brings ranks that are behind up to date, or raises on all. Returns the request to carry out."""
        states = self._comm.share(mine, self._shared.device)
        for index, counts in enumerate(zip(*(state.cleared_at for state in states), strict=True)):
            if len(set(counts)) > 1:
                raise ValueError(
                    f"the gradient of {self.slots[index].name} was cleared on some ranks only, after it had been "
                    "averaged. Call optimizer.zero_grad() on every rank: model.zero_grad() cannot reach a rank that "
                    "ran no backward pass."
                )
        is_following = [state.is_behind and not state.edits for state in states]
        leaders = [state for state, follows in zip(states, is_following, strict=True) if not follows]
        if len({repr(state.edits) for state in leaders}) > 1:
            raise ValueError(
                "ranks scaled or clipped the averaged gradients differently. Call optimizer.zero_grad(), and from "
                "then on pass the same parameters and limits on every rank."
            )
        if leaders and any(is_following):
            follows = is_following[self._comm.rank]
            for edit in leaders[0].edits if follows else ():
                self._apply(edit)
            if not totals.left_out_are_local:
                self._average_left_out(totals, len(leaders), contribute=not follows)
        requests = [state.request for state in states]
        if reads := [request for request in requests if request.call == _READ]:
            return reads[0]
        if len(calls := sorted({request.call for request in requests})) > 1:
            raise ValueError(
                f"some ranks are in {calls[0]} and others in {calls[1]}; make the same calls on every rank"
            )
        return mine.request
