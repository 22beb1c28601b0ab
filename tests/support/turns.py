"""Several ranks taking turns in one process, for layouts too many or too large to start processes for."""

import torch

import mxshard as mx
from mxshard.runtime.comm import Comm
from mxshard.sharded.shards import LocalShards, declare


class Turn(Comm):
    """A rank whose all-reduce is complete the second time that it casts, once all ranks have cast once."""

    def __init__(self, rank, world):
        self.rank, self.size, self.world = rank, len(world["declared"]), world

    def devices(self):
        return ["cpu", "cuda"]

    def share(self, value, device=None):
        if isinstance(value, LocalShards):
            return [local for _, local in self.world["declared"]]
        return [value] * self.size

    def max(self, values):
        self.world["max"] = torch.maximum(values, self.world.get("max", values))
        values.copy_(self.world["max"])

    def gather(self, packet):
        return torch.cat([caster._packet for caster in self.world["casters"]])


def cast_in_turns(shards, recipe, exchange):
    world = {"declared": [declare(own, recipe, exchange, Comm(None)) for own in shards]}
    casters = [mx.ShardCaster(own, recipe, Turn(rank, world), exchange) for rank, own in enumerate(shards)]
    world["casters"] = casters
    for caster in casters:
        caster.cast()
    return casters, [caster.cast() for caster in casters]
