"""The masters of a model under ZeRO, and its parameters, which hold their cast. They outlast the optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mxshard.core.held_bytes import hand_back, hold_as_bytes
from mxshard.core.plan import Plan
from mxshard.core.publisher import Publisher
from mxshard.core.state_dicts import WholeWeightsHandle, Withheld, refuse_pickle
from mxshard.policy.precision import kept_in_fp32
from mxshard.policy.selection import Weight
from mxshard.runtime.agreement import refuse_together
from mxshard.runtime.comm import Comm
from mxshard.sharded.shards import Shard
from mxshard.tensors.planes import MXTensor
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.loaded import is_loaded
from mxshard.weights.masters import FlatCut, Master, MasterView
from mxshard.zero.buckets import NOT_IN_PARAMS, Role, Slot, make_buckets
from mxshard.zero.gradients.averaging import Gradients
from mxshard.zero.gradients.backward import end_failed_passes
from mxshard.zero.structure import Structure
from mxshard.zero.writes import OVERWRITTEN, Writes

_MANY_PLANES = (
    "Gathering more than one plane saves nothing against BF16, and the model holds only the first: rowwise, or else "
    "colwise. Decode that plane of planes() to get its values."
)
_LEFT_OUT = (
    "{} and its like are not cast, since they are not in params. To cast the weights of an optimizer such as Muon, "
    "call mxshard.enable in place of ZeroOptimizer, on the plain model or under FSDP2."
)
_SAVE = (
    "call full_state_dict() of the ZeroOptimizer on every rank, and save its result, as with "
    "save_pretrained(folder, state_dict=...)"
)
_MOST_COINCIDENCES = 1 / 8  # of BF16 values that were loaded, the share that may equal the cast which they replaced


class ZeroHandle(WholeWeightsHandle):
    """Construction is collective, and takes the masters over from the `earlier` handles of the model.

    Attributes:
        publishers: For each role that has cast weights with masters.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[Weight],
        plan: Plan,
        roles: Mapping[str, Role],
        earlier: Sequence[ZeroHandle],
        comm: Comm,
        *,
        dtype: torch.dtype | None,
        bucket_size: int,
        keep_planes: bool,
    ) -> None:
        super().__init__(model, plan)
        self.comm = comm
        self.device = weights[0].param.device
        self._keep_planes = keep_planes
        self._kept: dict[Role, dict[str, MXTensor]] = {}
        self.params = params = {name: param for name, param, _ in weights}
        for handle in earlier:
            handle.remove()
        for tensor in (*model.parameters(), *model.buffers()):
            if not is_loaded(tensor):
                comm.broadcast(tensor.data, self.device)
        self.buckets = make_buckets(weights, plan, roles, bucket_size, comm)
        self.slots = {id(slot.param): slot for bucket in self.buckets for slot in bucket.slots}
        for handle in earlier:
            self._take_the_precision_of(handle)
        hold_as_bytes(params, plan.frozen, plan, dtype)
        _convert(model, dtype)
        hold_as_bytes(params, [name for name in plan.choice.as_bytes if name not in plan.frozen], plan)
        self.structure = Structure(model, weights)
        self.publishers: dict[Role, Publisher] = {}
        self._writes: dict[Role, Writes] = {}  # another optimizer writes to those that are left out
        for role in (Role.TRAINED, Role.FROZEN):
            slots = self._slots_with_masters(role)
            self._writes[role] = Writes({slot.name: slot.param for slot in slots}, are_refilled=role is Role.TRAINED)
            cast = [slot for slot in slots if slot.name in plan.cast]
            if shards := {slot.name: Shard(slot.master, slot.shape, slot.start) for slot in cast}:
                self.publishers[role] = Publisher({name: params[name] for name in shards}, shards, plan, comm)

    def _slots_with_masters(self, role: Role) -> list[Slot]:
        buckets = [bucket for bucket in self.buckets if bucket.role is role and not bucket.is_held_as_bytes]
        return [slot for bucket in buckets for slot in bucket.slots]

    def whole_masters(self) -> Iterator[tuple[Slot, Tensor]]:
        """Collective, a bucket at a time."""
        for bucket in self.buckets:
            if not bucket.is_held_as_bytes:
                yield from zip(bucket.slots, bucket.gather(bucket.masters.float(), self.comm), strict=True)

    def attach(self, gradients: Gradients) -> None:
        # A model whose optimizer was dropped has its own gradients again.
        self._detach_gradients = weakref.WeakMethod(gradients.detach)
        self._gradient_bytes = gradients.shares.step_bytes()
        self.publish()
        self._attach()

    def _take_the_precision_of(self, earlier: ZeroHandle) -> None:
        """The parameters hold its masters, but perhaps in 16 bits."""
        for old, whole in earlier.whole_masters():
            slot = self.slots.get(id(old.param))
            if slot is not None and slot.shape == old.shape and not slot.master.is_meta:
                slot.master.copy_(slot.piece_of(whole))
                slot.follow_parameter()

    @torch.no_grad()
    def publish(self, roles: Sequence[Role] = tuple(Role), *, cast: bool = True) -> None:
        """Fills the parameters from the masters. Without `cast`, the last cast is used."""
        for role in roles:
            if publisher := self.publishers.get(role):
                self._kept.pop(role, None)
                publisher.fill(gathered := publisher.gather(cast=cast))
                if self._keep_planes:
                    self._kept[role] = gathered
                del gathered  # before anything else needs memory
                torch.autograd.graph.increment_version(list(publisher.params.values()))
            for bucket in self.buckets:
                if bucket.role is role and not bucket.cast:
                    params: list[Tensor] = [slot.param for slot in bucket.slots]
                    torch._foreach_copy_(params, bucket.gather(bucket.masters.to(params[0].dtype), self.comm))
            if role in self._writes:
                self._writes[role].remember()

    def planes(self) -> dict[str, MXTensor]:
        planes: dict[str, MXTensor] = {}
        for role, publisher in self.publishers.items():
            planes |= self._kept.get(role) or publisher.gather()
        for name in self.plan.frozen:
            if isinstance(param := self.params[name], ByteBacked):
                planes[name] = MXTensor(**{param.encoding.format.kind: param.plane()})
        return planes

    def suspected_writes(self) -> list[Tensor]:
        """For each step: booleans on the device, without waiting for it."""
        return [suspicion for writes in self._writes.values() for suspicion in writes.suspicions()]

    def written(self) -> list[str]:
        """The parameters that differ from what they were filled with."""
        return sorted(name for writes in self._writes.values() for name in writes.written())

    def refuse_writes(self) -> None:
        """Collective."""
        written = self.written()
        refuse_together(self.comm, f"{written[0]} {OVERWRITTEN}" if written else None, self.device)

    def check_is_intact(self) -> None:
        """Collective."""
        end_failed_passes()
        refuse_together(self.comm, self.structure.fault(), self.device)

    @torch.no_grad()
    def follow_left_out(self) -> None:
        for slot in self._slots_with_masters(Role.LEFT_OUT):
            slot.follow_parameter()

    def master_view(self) -> MasterView:
        """Raises, as a step would, if the model no longer holds what the masters stand for."""
        self.check_is_intact()
        self.follow_left_out()
        if self.is_attached:
            self.refuse_writes()
        masters = {}
        for bucket in self.buckets:
            for slot in bucket.slots:
                master = Master(slot.param, tuple(slot.shape), slot.param.dtype, self.policy if bucket.cast else None)
                if not bucket.is_held_as_bytes:
                    cut = FlatCut.in_buffer(slot.whole.start, slot.shape.numel(), len(bucket.masters), self.comm)
                    master = master._replace(values=slot.master, cut=cut)
                masters[id(slot.param)] = master
        return MasterView(self.model, [self.comm], self.device, masters)

    def entry_of(self, param: nn.Parameter) -> Tensor | None:
        slot = self.slots.get(id(param))
        if slot is None or slot.name not in self.plan.cast or slot.master.is_meta:
            return super().entry_of(param)
        if self.comm.size > 1:
            return Withheld(param, f"{slot.name} holds decoded values, and its master is cut across the ranks; {_SAVE}")
        if any(writes.written([slot.name]) for writes in self._writes.values()):
            return Withheld(param, f"{slot.name} {OVERWRITTEN}")
        return slot.master.view(slot.shape)

    def _traffic(self) -> dict[str, Any]:
        trained = self.publishers.get(Role.TRAINED)
        gathered, exchanged = trained.step_bytes() if trained else (0, 0)
        elements = sum(bucket.size for bucket in self.buckets if bucket.cast and bucket.role is Role.TRAINED)
        notes = [_MANY_PLANES] if trained and len(trained.recipe.planes) > 1 else []
        notes += [_LEFT_OUT.format(name) for name, reason in self.plan.skipped.items() if reason == NOT_IN_PARAMS][:1]
        sizes = {"mxfp8_bytes": gathered, "bf16_bytes": 2 * elements if gathered else 0, "exchange_bytes": exchanged}
        return sizes | self._gradient_bytes | {"notes": notes}

    @torch.no_grad()
    def _hand_back(self) -> None:
        """What was written to a parameter from outside stays."""
        end_failed_passes()
        if detach := self._detach_gradients():
            detach()
        written = set(self.written())
        planes = self.planes() if any(self.comm.share(bool(written), self.device)) else {}
        hand_back(self.params.values())
        for slot, whole in self.whole_masters():
            param = slot.param
            if slot.name not in self.plan.cast or param.shape != slot.shape or not param.data_ptr():
                continue
            whole = whole.to(param)
            if slot.name in written:
                (plane, *_) = planes[slot.name].planes.values()
                is_unchanged = param == plane.dequantize(param.dtype).to(param.device)
                was_loaded = is_unchanged.count_nonzero() <= _MOST_COINCIDENCES * param.numel()
                whole = torch.where(is_unchanged & ~was_loaded, whole, param)
            param.copy_(whole)

    def __reduce__(self) -> NoReturn:
        refuse_pickle(_SAVE)


def _convert(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Drops the gradients, and converts what does not need FP32, while every parameter stays the same object."""
    for param in model.parameters():
        param.grad = None
    if dtype is None:
        return
    kept = kept_in_fp32(model, dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not isinstance(tensor, ByteBacked) and id(tensor) not in kept:
            tensor.data = tensor.data.to(dtype)
