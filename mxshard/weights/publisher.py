"""From flat masters to whole parameters after a step, under ZeRO and DeepSpeed alike: cast, gather, fill."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor

from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.policy.fused_layers import scale_groups
from mxshard.runtime.comm import Comm
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.pipeline import CastPiece
from mxshard.sharded.shards import Shard
from mxshard.tensors.planes import MXTensor, Plane
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.starting_points import StartWatch


class Publisher:
    """The cast weights of one group of ranks share one caster, and so one all-gather. Both mappings go by name."""

    def __init__(
        self, params: Mapping[str, Tensor], shards: Mapping[str, Shard], recipe: Recipe | None, comm: Comm
    ) -> None:
        self.params, self.comm, self._cast = params, comm, list(shards)
        groups = scale_groups({name: shard.shape for name, shard in shards.items()}, recipe)
        grouped = [dataclasses.replace(shard, scale_group=groups.get(name)) for name, shard in shards.items()]
        self.caster = ShardCaster(grouped, recipe, comm) if shards and recipe else None
        self._masters = {name: shard.master for name, shard in shards.items() if shard.master is not None}
        self._starts = StartWatch(recipe or SQUARE)

    @contextlib.contextmanager
    def preparing_masters(self) -> Iterator[None]:
        """Readies them for an update. If the body waits for the device, this adds no wait of its own."""
        self._starts.start(self._masters)
        yield
        self._starts.finish(self._masters, self._masters.__getitem__, self._cast_pieces)
        self._starts.forget(lambda _: True)

    def _cast_pieces(self) -> dict[str, list[CastPiece]]:
        assert self.caster is not None
        return {name: [self.caster.piece_of(index)] for index, name in enumerate(self._cast)}

    def gather(self, *, cast: bool = False) -> dict[str, MXTensor]:
        """Collective. Without `cast`, the caster's last cast is used."""
        if self.caster is None:
            return {}
        if cast:
            self.caster.cast()
        return dict(zip(self._cast, self.caster.gather_without_waiting(), strict=True))

    def fill(self, gathered: Mapping[str, MXTensor]) -> None:
        """Each parameter takes the first of its planes."""
        for name, tensor in gathered.items():
            fill(self.params[name], next(iter(tensor.planes.values())))

    def step_bytes(self) -> tuple[int, int]:
        """Of the all-gather, and of the seam exchange."""
        return (self.caster.gather_bytes, self.caster.exchange_bytes) if self.caster and self.comm.size > 1 else (0, 0)


def fill(param: Tensor, plane: Plane) -> None:
    """Gives any kind of parameter the plane's values."""
    if isinstance(param, ByteBacked):
        param.fill(plane)
    elif param.is_contiguous():
        plane.decode_into(param.data)
    else:  # it was given another layout after construction
        param.data.copy_(plane.dequantize(param.dtype))
