"""Fills the parameters of ZeRO's buckets from their masters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from mxshard.formats.recipe import Recipe
from mxshard.runtime.comm import Comm
from mxshard.sharded.shards import Shard
from mxshard.tensors.planes import MXTensor
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.publisher import Publisher
from mxshard.zero.buckets import Bucket, Role
from mxshard.zero.write_watch import WriteWatch


class BucketPublisher(Publisher):
    """For the parameters of one role, but not those that are held as bytes, which have no masters."""

    def __init__(
        self, buckets: Sequence[Bucket], role: Role, recipe: Recipe | None, keep_planes: bool, comm: Comm
    ) -> None:
        buckets = [bucket for bucket in buckets if bucket.role is role and not bucket.is_held_as_bytes]
        cast = [slot for bucket in buckets if bucket.cast for slot in bucket.slots]
        params = {slot.name: slot.param for bucket in buckets for slot in bucket.slots}
        super().__init__(params, {slot.name: Shard(slot.master, slot.shape, slot.start) for slot in cast}, recipe, comm)
        self._role, self._keep_planes = role, keep_planes
        self._uncast = [bucket for bucket in buckets if not bucket.cast]
        self._kept: Mapping[str, MXTensor] = {}
        # Another optimizer writes to those that are left out, and a byte-backed weight refuses all writes.
        watched = {name: param for name, param in params.items() if not isinstance(param, ByteBacked)}
        self.writes = WriteWatch({} if role is Role.LEFT_OUT else watched)

    def planes(self) -> dict[str, MXTensor]:
        return dict(self._kept or self.gather())

    @torch.no_grad()
    def publish(self, *, cast: bool) -> None:
        self._kept = {}
        self.fill(gathered := self.gather(cast=cast))
        self._kept = gathered if self._keep_planes else {}
        del gathered  # before anything else needs memory
        for bucket in self._uncast:
            params: list[torch.Tensor] = [slot.param for slot in bucket.slots]
            torch._foreach_copy_(params, bucket.gather(bucket.masters.to(params[0].dtype), self.comm))
        if self.params:
            torch.autograd.graph.increment_version(list(self.params.values()))
        self.writes.remember(for_one_step=self._role is Role.TRAINED)

    @torch.no_grad()
    def changed_from_outside(self) -> list[str]:
        """The parameters whose new values the next step would silently undo. Collective."""
        # After a move every parameter is compared, and the device may have no room for a second model.
        room = "cpu" if self.writes.any_has_moved() else None
        theirs = {name: self.params[name].clone().to(device=room) for name in self.writes.written()}
        self.publish(cast=False)
        changed = [name for name, value in theirs.items() if not torch.equal(value, self.params[name].to(value.device))]
        for name in changed:
            self.params[name].copy_(theirs[name])
        return changed
