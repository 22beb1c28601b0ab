"""From flat masters to whole parameters after a step, under ZeRO and DeepSpeed alike: cast, gather, fill."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from mxshard.core.plan import Plan
from mxshard.runtime.comm import Comm
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.shards import Shard
from mxshard.tensors.planes import MXTensor
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.unit import FlatUnit


class Publisher(FlatUnit):
    """The cast weights of one group of ranks share one caster, and so one all-gather. Both mappings go by name."""

    def __init__(self, params: Mapping[str, Tensor], shards: Mapping[str, Shard], plan: Plan, comm: Comm) -> None:
        assert plan.policy.recipe is not None
        self.params, self.comm = params, comm
        grouped = [dataclasses.replace(each, scale_group=plan.scale_groups.get(name)) for name, each in shards.items()]
        super().__init__(ShardCaster(grouped, plan.policy.recipe, comm), list(shards))

    def gather(self, *, cast: bool = False) -> dict[str, MXTensor]:
        """Collective. Without `cast`, the caster's last cast is used."""
        if cast:
            self.caster.cast()
        return dict(zip(self.names, self.caster.gather_without_waiting(), strict=True))

    def fill(self, gathered: Mapping[str, MXTensor]) -> None:
        """Each parameter takes the first of its planes."""
        for name, tensor in gathered.items():
            param = self.params[name]
            plane = tensor.planes[self.recipe.planes[0]]
            if isinstance(param, ByteBacked):
                param.fill(plane)
            elif param.is_contiguous():
                plane.decode_into(param.data)
            else:  # it was given another layout after construction
                param.data.copy_(plane.dequantize(param.dtype))

    def step_bytes(self) -> tuple[int, int]:
        """Of the all-gather, and of the seam exchange."""
        return (self.caster.gather_bytes, self.caster.exchange_bytes) if self.comm.size > 1 else (0, 0)
