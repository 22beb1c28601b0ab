"""From the masters to the model's parameters: cast, gather, decode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from mxshard.compute.fp8_weight import PlaneWeight
from mxshard.formats.recipe import Recipe
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.shards import Shard
from mxshard.tensors.planes import MXTensor
from mxshard.zero import plane_parameters
from mxshard.zero.buckets import Bucket, Role
from mxshard.zero.write_watch import WriteWatch


class WeightPublisher:
    """The parameters of one role's buckets. All that are cast from masters share one caster, and so one all-gather.

    `held` has the planes of those that have no masters.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        recipe: Recipe | None,
        keep_planes: bool,
        comm: Comm,
        held: Mapping[str, MXTensor],
    ) -> None:
        self._comm, self._keep_planes, self._held = comm, keep_planes, held
        self._uncast = [bucket for bucket in buckets if not bucket.cast]
        self._cast = [slot for bucket in buckets if bucket.cast for slot in bucket.slots if slot.name not in held]
        self._params = {slot.name: slot.param for bucket in buckets for slot in bucket.slots}
        shards = [Shard(slot.master, slot.param.shape, slot.start) for slot in self._cast]
        self.caster = ShardCaster(shards, recipe, comm) if shards and recipe else None
        self._kept: dict[str, MXTensor] = {}
        roles = {bucket.role for bucket in buckets}
        self._is_trained = Role.TRAINED in roles
        self.writes = WriteWatch({} if Role.LEFT_OUT in roles else self._params)  # another optimizer writes to those

    def planes(self) -> dict[str, MXTensor]:
        if self._kept or self.caster is None:
            return self._kept
        return {
            slot.name: planes for slot, planes in zip(self._cast, self.caster.gather_without_waiting(), strict=True)
        }

    @torch.no_grad()
    def publish(self, *, cast: bool) -> None:
        """Fills the parameters. Without `cast`, the caster's last cast is used."""
        self._kept = {}
        if cast and self.caster:
            self.caster.cast()
        self._fill_the_cast()
        for bucket in self._uncast:
            params: list[torch.Tensor] = [slot.param for slot in bucket.slots]
            torch._foreach_copy_(params, bucket.gather(params[0].dtype, self._comm))
        if self._params:
            torch.autograd.graph.increment_version(list(self._params.values()))
        self.writes.remember(for_one_step=self._is_trained)

    def _fill_the_cast(self) -> None:
        """Unless they are kept, the gathered planes are freed on return, before anything else needs memory."""
        gathered = self.planes()
        for name, tensor in {**gathered, **self._held}.items():
            plane_parameters.fill(self._params[name], next(iter(tensor.planes.values())))
        self._kept = gathered if self._keep_planes else {}

    @torch.no_grad()
    def check_unchanged(self) -> None:
        """Raises on all ranks if a write from outside changed a value, which the next step would silently undo."""
        # After a move every parameter is compared, and the device may have no room for a second model.
        room = "cpu" if self.writes.any_has_moved() else None
        theirs = {name: self._params[name].clone().to(device=room) for name in self.writes.written()}
        self.publish(cast=False)
        # A write to a part of a plane-backed weight went to a decoded copy, so its values cannot be compared.
        changed = [name for name in theirs if isinstance(self._params[name], PlaneWeight)]
        for name, value in theirs.items():
            if name not in changed and not torch.equal(value, self._params[name].to(value.device)):
                changed.append(name)
                self._params[name].copy_(value)

        def check() -> None:
            if changed:
                raise ValueError(
                    f"{changed[0]} was changed outside ZeroOptimizer, whose masters would overwrite it. Load weights "
                    "before building the optimizer, or with optimizer.load_full_state_dict."
                )

        if self._params:
            agree(self._comm, check, device=next(iter(self._params.values())).device)
