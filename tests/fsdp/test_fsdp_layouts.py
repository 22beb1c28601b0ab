"""Weights that FSDP2 shards on any dimension, expert parallelism, and FSDP2's other ways to gather."""

import oracle
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16, assert_same_step, decoded_copy, mlp, shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from traffic import Traffic

import mxshard as mx

# (shape, the dimension that three ranks shard)
LAYOUTS = [
    ((2, 120, 48), 1),
    ((5, 33, 50), 1),
    ((2, 6, 40, 64), 1),
    ((2, 2, 105, 32), 2),
    ((40, 96), 1),
    ((4, 40, 40), 0),
]


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(samples.weight(shape, seed=seed) for seed, shape in enumerate(shapes))
        self.bias = nn.Parameter(torch.arange(12.0).view(2, 6))

    def forward(self, one):
        return [weight * one for weight in (*self.weights, self.bias)]


def any_dimension():
    layouts = dict(LAYOUTS)
    if torch.__version__ >= "2.16":  # it also takes uneven chunks on other dimensions than 0
        layouts |= {(3, 70, 32): 1, (2, 4, 32, 32): 1, (33, 95): 1}
    for plane in samples.PLANES:
        model, recipe = Weights(layouts), mx.Recipe((plane,))
        masters = [weight.detach().clone() for weight in model.weights]
        mesh = init_device_mesh(rank_device().type, (3,))
        fully_shard(model, mesh=mesh, mp_policy=BF16, shard_placement_fn=lambda p: Shard(layouts.get(p.shape, 1)))
        assert len(mx.enable_fsdp(model, recipe).report().cast) == len(layouts)
        for _ in range(2):
            *seen, bias = model(1)
            sum(weight.float().sum() for weight in (*seen, bias)).backward()
            assert torch.equal(bias.cpu(), torch.arange(12.0).view(2, 6).bfloat16())
            for weight, master in zip(seen, masters, strict=True):
                oracle.assert_same_bits(weight, oracle.round_trip(master, plane, recipe, torch.bfloat16))
        assert all((param.grad.to_local() == 2).all() for param in model.parameters())


@pytest.mark.parametrize("backend", BACKENDS)
def test_shards_on_any_dimension_are_exact(backend):
    run_ranks(3, any_dimension, backend=backend)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(shape) / 8) for shape in [(2, 80, 48), (2, 48, 80)])

    def forward(self, x):
        up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (self.up, self.down))
        return ((x @ up.mT).tanh() @ down.mT).sum(0)


def expert_parallel():
    kind, x = rank_device().type, torch.randn(4, 48, generator=torch.Generator().manual_seed(dist.get_rank()))
    sparse, dense = init_device_mesh(kind, (2, 2), mesh_dim_names=("efsdp", "ep")), init_device_mesh(kind, (4,))

    def parallel(model):
        for block in model:
            for name, weight in list(block[1].named_parameters()):
                setattr(block[1], name, nn.Parameter(distribute_tensor(weight.detach(), sparse["ep"], [Shard(0)])))
            fully_shard(block[1], mesh=sparse["efsdp"], shard_placement_fn=lambda _: Shard(1))
        return shard(model, dense)

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(48, 48), Experts()) for _ in range(2)))
    twin = parallel(decoded_copy(model))
    assert len(mx.enable_fsdp(parallel(model)).report().cast) == 6
    for _ in range(2):
        assert_same_step(model, twin, x.to(rank_device()))
    with Traffic() as traffic:
        model(x.to(rank_device())).sum().backward()
    assert len(traffic.of("allreduce")) == 2  # one for the experts' shard group, and one for the rest


@pytest.mark.parametrize("backend", BACKENDS)
def test_expert_parallelism_on_a_two_by_two_mesh(backend):
    run_ranks(4, expert_parallel, backend=backend)


def shard_groups_of_one_rank():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    twin = shard(decoded_copy(model := mlp((80, 100))), mesh)
    report = mx.enable_fsdp(shard(model, mesh)).report()
    assert_same_step(model, twin, torch.ones(80))
    assert (report.mxfp8_bytes, report.bf16_bytes) == (0, 0) and "no bytes are saved" in str(report)


def test_a_shard_group_of_one_rank_casts_alike_and_claims_no_saving():
    run_ranks(2, shard_groups_of_one_rank)


class CountingGather:
    calls = allocations = 0

    def allocate(self, size, *, dtype, device):
        self.allocations += 1
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        self.calls += 1
        return dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor.clone(), group, async_op)


def other_ways_to_gather():
    def build():
        model = mlp((80, 100), (80, 100))
        model[0][0].bfloat16().requires_grad_(False).register_forward_pre_hook(lambda _, x: x[0].bfloat16())
        model[0][1].register_forward_hook(lambda _, x, y: y.float())
        return model

    model, twin, x = shard(build()), decoded_copy(build()), torch.ones(2, 80, device=rank_device())
    twin[0][0].bfloat16()
    mx.enable_fsdp(model)
    model[0].set_custom_all_gather(own := CountingGather())
    with torch.inference_mode():
        assert torch.equal(model(x), twin(x))
    model[1].unshard(async_op=True).wait()
    assert torch.equal(model[1][0].weight, twin[1][0].weight)
    model._set_unshard_async_op(True)
    (output := model(x)).sum().backward()
    assert torch.equal(output, twin(x)) and own.calls == own.allocations == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_custom_collective_mixed_dtypes_inference_and_explicit_gathers(backend):
    run_ranks(2, other_ways_to_gather, backend=backend)
