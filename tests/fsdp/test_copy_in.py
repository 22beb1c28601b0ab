"""The copy of gradients into the input of a reduce-scatter."""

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
    assert copy_in.pack_gradients([each.to(kernel_device) for each in grads], out, ranks)
    oracle.assert_same_bits(out, expected)


@pytest.mark.parametrize("kind", ["strided", "mixed", "misaligned", "wide", "scalar"])
def test_unusual_gradients_are_left_to_torch(kernel_device, kind):
    x = torch.ones(8, 8, device=kernel_device)
    grads = {
        "strided": [x.T],
        "mixed": [x, x.half()],
        "misaligned": [x.view(-1)[1:]],
        "wide": [x.double()],
        "scalar": [x.sum()],
    }
    assert not copy_in.pack_gradients(grads[kind], x.new_empty(128), 2)


class OwnReduceScatter(collectives.DefaultReduceScatter):
    """A user's. It notes what it is given, and what FSDP2's copy is at that time."""

    def __init__(self):
        self.seen = []

    def __call__(self, output_tensor, input_tensor, **options):
        self.seen.append((type(output_tensor), type(input_tensor), collectives.foreach_reduce_scatter_copy_in))
        return super().__call__(output_tensor, input_tensor, **options)


def every_group_until_removal():
    torchs_own = collectives.foreach_reduce_scatter_copy_in
    pack = copy_in.pack_gradients
    packed = []
    copy_in.pack_gradients = lambda *args: packed.append(pack(*args)) or packed[-1]
    copy_in.uses_triton = lambda device: True
    model = shard(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).to(rank_device()), mp_policy=BF16)
    model[0].set_custom_reduce_scatter(reduce_scatter := OwnReduceScatter())
    handle = mx.enable_fsdp(model)

    def gradients():
        model.zero_grad()
        model(torch.ones(3, 64, device=rank_device())).square().sum().backward()
        return [param.grad.full_tensor() for param in model.parameters()]

    ours = gradients()
    assert packed == [True, True] and reduce_scatter.seen == [(torch.Tensor, torch.Tensor, torchs_own)]
    copy_in.pack_gradients = lambda *args: packed.append(False)
    assert all(map(torch.equal, ours, gradients())) and len(packed) == 4
    handle.remove()
    gradients()
    assert len(packed) == 4


def test_every_group_takes_it_until_removal():
    run_ranks(2, every_group_until_removal, backend="nccl" if torch.cuda.is_available() else "gloo")
