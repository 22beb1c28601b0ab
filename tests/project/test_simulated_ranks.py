"""The loss benchmark simulates its data ranks. Its gradients must be those of real ones."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mxshard as mx
from benchmarks.simulated_ranks import Casting, SimulatedRanks, next_token_loss
from launch.llama import Llama, LlamaConfig
from mxshard.compute import choice as compute


def two_steps():
    compute.SHORTEST_SIDE = 0
    mesh = init_device_mesh(rank_device().type, (4,))
    for products in (False, True):
        torch.manual_seed(0)
        masters = Llama(LlamaConfig(32, 64, 1, 2, 2, 96)).to(rank_device())
        simulated, real = SimulatedRanks(masters, Casting(mx.SQUARE, True, products), 4), copy.deepcopy(masters)
        for module in (*real.layers, real):
            fully_shard(module, mesh=mesh, mp_policy=BF16)
        cast = mx.enable_fsdp(real, gradients="mxfp8", compute="fp8" if products else "decoded").report().cast
        assert len(cast) == 7
        for batches in torch.randint(32, (2, 4, 2, 17)).to(rank_device()):
            simulated.backward(batches)
            next_token_loss(real, batches[dist.get_rank()]).backward()
            for (name, ours), theirs in zip(masters.named_parameters(), real.parameters(), strict=True):
                if name in cast:
                    assert torch.equal(ours.grad, theirs.grad.full_tensor()), name
                    ours.data -= ours.grad
                    theirs.data -= theirs.grad
                elif "norm" in name:  # from torch 2.16 on, FSDP2 takes these without rounding them to BF16
                    assert (ours.grad - theirs.grad.full_tensor()).norm() < 2**-8 * ours.grad.norm(), name
                else:  # the backend sums these in an order of its own
                    torch.testing.assert_close(ours.grad, theirs.grad.full_tensor())
            real.zero_grad()


@pytest.mark.parametrize("backend", BACKENDS)
def test_simulated_ranks_have_the_gradients_of_real_ones(backend):
    run_ranks(4, two_steps, backend=backend)
