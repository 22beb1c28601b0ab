"""Weights that drift by a known amount in each step, under FSDP2, ZeRO or neither."""

import copy

import oracle
import torch
from ranks import rank_device
from sharding import masters_of, shard
from torch import nn
from torch.distributed.tensor import distribute_tensor

import mxshard as mx

SHAPES = (200, 330), (3, 70, 96)


def weights(seed=0, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return {f"{i}.weight": (torch.randn(s, generator=generator) / 50).to(dtype).float() for i, s in enumerate(SHAPES)}


DIRECTIONS = {name: each.sign() for name, each in weights(7, torch.float32).items()}


def cast(weight, recipe=mx.SQUARE):
    return oracle.round_trip(weight, recipe.planes[0], recipe, torch.float32)


class Drifting(nn.Module):
    """Under SGD, each element moves by the rate, in its own direction."""

    def __init__(self, name, values):
        super().__init__()
        self.name, self.weight = name, nn.Parameter(values.clone())

    def forward(self, loss):
        self.seen = self.weight.detach().cpu().clone()
        return loss - (self.weight * DIRECTIONS[self.name].to(self.weight.device)).sum()


class Run:
    def __init__(self, kind, start, lr=1e-8, recipe=mx.SQUARE, **options):
        self.kind = kind
        self.model = nn.Sequential(*(Drifting(*pair) for pair in start.items())).to(rank_device())
        if kind == "zero":
            self.source = self.handle = self.optimizer = mx.ZeroOptimizer(self.model, torch.optim.SGD, recipe, lr=lr)
        else:
            self.source = self.model if kind == "plain" else shard(self.model, **options)
            self.handle = mx.enable(self.source, recipe, compute="decoded")
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=lr)

    def step(self):
        """Returns the weights that the pass saw."""
        self.model(torch.zeros((), device=rank_device())).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {layer.name: layer.seen for layer in self.model}

    def masters(self):
        if self.kind == "zero":
            return self.optimizer.full_state_dict()
        return copy.deepcopy(self.model.state_dict() if self.kind == "plain" else masters_of(self.model))

    def load(self, values):
        """Except under ZeRO, in a way that changes no version counter and calls no hook."""
        if self.kind == "zero":
            return self.optimizer.load_full_state_dict(values)
        for name, param in self.model.named_parameters():
            if self.kind == "plain":
                param.data.copy_(values[name])
                continue
            part = distribute_tensor(values[name], param.device_mesh, param.placements, src_data_rank=None)
            param.data.to_local().data.copy_(part.to_local())

    def state(self):
        return {"optimizer": self.optimizer} if self.kind == "zero" else self.model.state_dict()


def spread(start, recipe):
    """A copy, as the first step of an optimizer leaves it that changes nothing itself."""
    master = nn.Parameter(start.clone())
    master.grad = torch.zeros_like(master)
    optimizer = torch.optim.SGD([master], lr=0.0)
    mx.cast_after_step(optimizer, mx.ShardCaster([mx.Shard(master.detach().view(-1), master.shape)], recipe))
    optimizer.step()
    return master.detach()


def movement(before, after, drift):
    return torch.cat([((after[name] - before[name]) * DIRECTIONS[name]).view(-1) for name in before]).mean() / drift


def assert_equal(ours, theirs):
    for name in theirs:
        oracle.assert_same_bits(ours[name], theirs[name])
