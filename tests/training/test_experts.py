"""A stack of experts that is backed by its plane."""

import copy
import math

import oracle
import oracle_products
import pytest
import torch
import torch.nn.functional as F
from oracle_products import E4M3, assert_is_product, per_tensor, value_of
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import mxshard as mx
from mxshard.tensors.grouped import has_grouped_gemm
from mxshard.training import compute
from mxshard.training.plane_weight import PlaneWeight

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and not has_grouped_gemm(torch.device("cuda")), reason="needs Hopper, or no GPU"
)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def plane_weight(master, device):
    data, scales = (
        torch.from_numpy(part).contiguous().to(device) for part in oracle.quantize(master, "square", mx.SQUARE)
    )
    return nn.Parameter(PlaneWeight(data, scales, scales.max().int(), torch.bfloat16))


def assert_grouped_products(results, x, master, grad, ends):
    """`master` is [experts, in, out]."""
    (y, grad_x, grad_weight), used = results, ends[-1]
    x, grad = (value_of(*per_tensor(each[:used], E4M3), E4M3) for each in (x, grad))
    weight = value_of(*oracle_products.shifted(master), E4M3)
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            assert_is_product(y[start:end], x[start:end], weight[expert])
            assert_is_product(grad_x[start:end], grad[start:end], weight[expert].T)
        assert_is_product(grad_weight[expert], x[start:end].T, grad[start:end])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("stores_transpose", [False, True])
def test_grouped_products_with_ragged_and_empty_groups_and_unused_rows(device, stores_transpose, compiled):
    def layer(x, weight, ends):
        return F.grouped_mm(x, weight.transpose(-2, -1) if stores_transpose else weight, offs=ends)

    torch.compiler.reset()
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    ends, x, master, grad = [5, 5, 37, 58], randn(64, 96), randn(4, 96, 64, seed=1), randn(64, 64, seed=2)
    x[58:], grad[58:] = math.nan, math.inf
    inputs = x.to(device).requires_grad_(), plane_weight(master.mT if stores_transpose else master, device)
    y = layer(*inputs, torch.tensor(ends, dtype=torch.int32, device=device))
    grad_x, grad_weight = torch.autograd.grad(y, inputs, grad.to(device))
    assert_grouped_products((y, grad_x, grad_weight.mT if stores_transpose else grad_weight), x, master, grad, ends)


def test_a_batched_product(device):
    x, master, grad = randn(3, 10, 64), randn(3, 64, 32, seed=1), randn(3, 10, 32, seed=2)
    inputs = x.to(device).requires_grad_(), plane_weight(master, device)
    grad_x, grad_weight = torch.autograd.grad(y := torch.bmm(*inputs), inputs, grad.to(device))
    results = y.flatten(0, 1), grad_x.flatten(0, 1), grad_weight
    assert_grouped_products(results, x.flatten(0, 1), master, grad.flatten(0, 1), [10, 20, 30])


def test_one_matrix_of_a_stack_or_all_as_one_are_linear_layers(device):
    x, master = randn(10, 64), randn(2, 32, 64, seed=1)
    weight, shifted = plane_weight(master, device), value_of(*oracle_products.shifted(master), E4M3)
    for view in (lambda w: w[1], lambda w: w.flatten(0, 1), lambda w: w.mT[0].T):
        y = F.linear(x.to(device), view(weight))
        assert_is_product(y, value_of(*per_tensor(x, E4M3), E4M3), view(shifted).T)
        (grad,) = torch.autograd.grad(y.sum(), weight)
        assert view(grad).all() and grad.count_nonzero() == view(grad).numel()
    decoded = oracle.round_trip(master, "square", mx.SQUARE, torch.bfloat16)
    for view in (lambda w: w.transpose(0, 1), lambda w: w[:, 1], lambda w: w.view(2, -1), lambda w: w.mT[1] * 1):
        assert torch.equal(view(weight).cpu(), view(decoded))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(2, 96, 64).float())

    def forward(self, x):
        return F.grouped_mm(x, self.weight, offs=torch.tensor([7, 20], dtype=torch.int32, device=x.device))


def under_fsdp_and_zero():
    compute.SHORTEST_EXPERT_SIDE = 32
    device, x, grad = rank_device(), randn(20, 96, seed=1), randn(20, 64, seed=2)
    sharded, policy = Experts(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    whole, master = copy.deepcopy(sharded).to(device), sharded.weight.detach().clone()
    fully_shard(
        sharded, mesh=init_device_mesh(device.type, (2,)), mp_policy=policy, shard_placement_fn=lambda _: Shard(1)
    )
    optimizer = mx.ZeroOptimizer(whole, torch.optim.SGD, compute="fp8", param_dtype=torch.bfloat16)
    assert mx.enable_fsdp(sharded, compute="fp8").report().fp8 == optimizer.report().fp8 == ("weight",)
    (y := sharded(tokens := x.to(device).requires_grad_())).backward(grad.to(device))
    assert_grouped_products((y, tokens.grad, sharded.weight.grad.full_tensor().bfloat16()), x, master, grad, [7, 20])
    assert torch.equal(whole(tokens), y)


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_fsdp_and_zero(backend):
    run_ranks(2, under_fsdp_and_zero, backend=backend)
