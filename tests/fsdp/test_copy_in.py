"""The copy of gradients into the input of a reduce-scatter."""

import os
import random

import oracle
import pytest
import samples
import torch
from ranks import rank_device, run_ranks
from sharding import BF16, shard
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

import mxshard as mx
from mxshard.fsdp.private import copy_in


@pytest.mark.parametrize("seed", range(6))
def test_each_rank_gets_its_rows_of_every_gradient_and_zeros(kernel_device, seed):
    rng, dtype, wide = random.Random(seed), samples.DTYPES[seed % 3], samples.DTYPES[seed // 2]
    ranks, multiple = rng.randint(1, 5), 8 if seed % 2 else 1
    shapes = [(rng.randint(1, 40), multiple * rng.randint(1, 300 // multiple)) for _ in range(rng.randint(1, 19))]
    grads = [torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype) for shape in shapes]
    grads[0] = grads[0][0].clone()
    padded = [torch.cat([each, each.new_zeros(-len(each) % ranks, *each.shape[1:])]) for each in grads]
    expected = torch.cat([each.view(ranks, -1) for each in padded], 1).to(wide).flatten()
    out = torch.full_like(expected, torch.nan, device=kernel_device)
    copy_in.pack_gradients(None, [each.to(kernel_device) for each in grads], out, ranks)
    oracle.assert_same_bits(out, expected)


def test_unusual_gradients_are_left_to_torch(kernel_device):
    x, calls = torch.ones(8, 8, device=kernel_device), []
    for grads in ([x.T], [x, x.half()], [x.view(-1)[1:]], [x.double()]):
        copy_in.pack_gradients(lambda *args: calls.append(args), grads, x.new_empty(128), 2)
    assert len(calls) == 4


def every_group_until_removal():
    torchs_own, pack, calls = collectives.foreach_reduce_scatter_copy_in, copy_in.pack_gradients, []
    copy_in.pack_gradients = lambda *args: calls.append(1) or pack(*args)
    copy_in.uses_triton = lambda device: os.environ.get("TRITON_INTERPRET") == "1"
    model = shard(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).to(rank_device()), mp_policy=BF16)
    handle, x = mx.enable_fsdp(model), torch.ones(3, 64, device=rank_device())
    model(x).square().sum().backward()
    ours = [param.grad.full_tensor() for param in model.parameters()]
    assert len(calls) == 2 and collectives.foreach_reduce_scatter_copy_in is torchs_own
    model.zero_grad()
    copy_in.uses_triton = lambda device: False
    model(x).square().sum().backward()
    assert all(map(torch.equal, ours, (param.grad.full_tensor() for param in model.parameters())))
    handle.remove()
    model(x).sum().backward()
    assert len(calls) == 4


def test_every_group_takes_it_until_removal():
    run_ranks(2, every_group_until_removal)
