"""Sharding and training small models under FSDP2, and comparing them with twins that hold decoded weights."""

import copy

import oracle
import probes
import torch
import torch.distributed as dist
from ranks import rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxshard as mx
from mxshard.policy.selection import plain_name

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh(rank_device().type, (dist.get_world_size(),))
    for block in getattr(model, "blocks", model.children()):
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def masters_of(model):
    return {plain_name(name): value.to(rank_device()).full_tensor().cpu() for name, value in model.state_dict().items()}


def train(model, recipe, dtype=torch.float32, steps=2, forward=None, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05, **options)
    for step in range(steps):
        masters = masters_of(model)
        (forward or model)(probes.tokens(10 * step + dist.get_rank(), rank_device())).backward()
        probes.assert_passes_saw(masters, recipe, dtype)
        if next(model.parameters()).device.type == rank_device().type:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def mlp(*sides):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(a, b, bias=False), nn.Tanh(), nn.Linear(b, a, bias=False)) for a, b in sides)
    return nn.Sequential(*blocks)


def decoded_copy(model, dtype=torch.float32):
    twin = copy.deepcopy(model).to(rank_device())
    for param in twin.parameters():
        if param.dim() >= 2:
            param.data = oracle.round_trip(param, "square", mx.SQUARE, dtype)
    return twin


def assert_same_step(model, twin, x):
    """`twin` holds the decoded weights under the same sharding, so outputs and gradients must be identical."""
    outputs = [m(x) for m in (model, twin)]
    for output in outputs:
        output.square().sum().backward()
    assert torch.equal(*outputs)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad.to_local(), theirs.grad.to_local())
