"""gradients="mxfp8" under FSDP2, on real ranks."""

import contextlib
import copy
from unittest import mock

import oracle
import oracle_reduction
import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from sharding import shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.tensor import Shard
from traffic import Traffic

import mxshard as mx
from mxshard.fsdp import gradients


def given(name, shape, rank, step):
    """A parameter's gradient on one rank. Sums of these are exact in any order, and MXFP8 cannot hold them."""
    generator = torch.Generator().manual_seed(sum(name.encode()) + 1000 * rank + 10_000 * step)
    return torch.randint(-120, 121, shape, generator=generator).float()


class Layer(nn.Module):
    """Its gradients are those that `given` says, whatever the weights."""

    def __init__(self):
        super().__init__()
        shapes = {"norm": (7,), "ragged": (37, 45), "whole": (48, 64), "bias": (50,), "stack": (2, 48, 40)}
        for name, shape in (shapes | {"sometimes": (40, 33), "frozen": (64, 32)}).items():
            self.register_parameter(name, nn.Parameter(torch.ones(shape), requires_grad=name != "frozen"))

    def forward(self, x, step):
        used = [(name, param) for name, param in self.named_parameters() if name != "sometimes" or step != 1]
        return x + sum(
            (param * given(name, param.shape, dist.get_rank(), step).to(param)).sum() for name, param in used
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Layer(), Layer()])

    def forward(self, step):
        return self.blocks[1](self.blocks[0](torch.zeros((), device=rank_device()), step), step)


def stacks_by_rows(param):
    return Shard(1) if param.dim() == 3 else None


def enabled(mesh=None, dtype=torch.float32, param_dtype=None, **options):
    model = shard(Model(), mesh, mp_policy=MixedPrecisionPolicy(param_dtype, dtype), shard_placement_fn=stacks_by_rows)
    return model, mx.enable_fsdp(model, select=lambda _, param: param.dim() > 1, gradients="mxfp8", **options)


def part_of(name, shape, rank, steps, owner, owners):
    """What `rank` holds for `owner`, padded as FSDP2 pads it."""
    whole, dim = sum(given(name, shape, rank, step) for step in steps), int(len(shape) == 3)
    padding = whole.new_zeros(*shape[:dim], -shape[dim] % owners, *shape[dim + 1 :])
    return torch.cat([whole, padding], dim).chunk(owners, dim)[owner].flatten()


def assert_gradients(model, steps, groups=None, node_size=1, dtype=torch.float32, **scaling):
    """`steps` were accumulated before one reduction. `groups` are the ranks of each replica."""
    groups = groups or [range(dist.get_world_size())]
    owners, owner = len(groups[0]), dist.get_rank() % len(groups[0])
    for name, param in model.blocks[0].named_parameters():
        used = [step for step in steps if name != "frozen" and (name != "sometimes" or step != 1)]
        if not used:
            assert param.grad is None
            continue
        results, local = [], param.grad.to_local().flatten().cpu()
        for group in groups:
            parts = [part_of(name, param.shape, rank, used, owner, owners) for rank in group]
            exact = sum(parts) * scaling.get("factor", 1) / scaling.get("divisor", 1)
            results.append(oracle_reduction.reduced(parts, owner, node_size, **scaling) if param.dim() > 1 else exact)
        expected = (sum(results) / len(results))[: len(local)].to(dtype).float()
        if param.dim() > 1:
            oracle.assert_same_bits(local, expected)
        else:  # the backend may divide before it sums
            torch.testing.assert_close(local, expected, atol=1e-4, rtol=0)
    model.zero_grad()


@contextlib.contextmanager
def no_wait_for_the_device():
    if rank_device().type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if rank_device().type == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def flat_mesh():
    world = dist.get_world_size()
    model, handle = enabled()
    for step in range(3):  # step 1 leaves a parameter unused
        loss = model(step)
        with no_wait_for_the_device() if step == 2 else contextlib.nullcontext():
            loss.backward()
        assert_gradients(model, [step], divisor=world)

    gradients._COPIED_AT_ONCE = 3 * world  # from here on, what is not cast takes several collectives
    if hasattr(model, "set_separate_reduce_scatter_group"):
        model.set_separate_reduce_scatter_group()
    for step in range(3):
        model.set_requires_gradient_sync(step == 2)
        model(step).backward()
    assert_gradients(model, range(3), divisor=world)

    with Traffic() as traffic:
        model(0).backward()
    model.zero_grad()
    report, sent = handle.report(), [call for call in traffic.calls if "alltoall" in call.kind]
    assert len(sent) == 2 and sum(call.nbytes for call in sent) * world == report.gradient_bytes * (world - 1)
    assert 0.25 < report.gradient_bytes / report.plain_gradient_bytes < 0.265 and "Gradients" in str(report)

    if dist.get_backend() == "nccl":  # gloo has no multiplying sum
        for block in model.blocks:
            block.set_gradient_divide_factor(5.0)
        model(0).backward()
        assert_gradients(model, [0], factor=0.2)
    for block in model.blocks:
        block.set_force_sum_reduction_for_comms(True)
        block.set_gradient_divide_factor(8.0)
    model(0).backward()
    assert_gradients(model, [0], divisor=8)

    handle.remove()
    with Traffic() as traffic:
        model(0).backward()
    assert not [call for call in traffic.calls if "alltoall" in call.kind]
    if world == 2:
        model, _ = enabled(dtype=torch.bfloat16)
        model(0).backward()
        assert_gradients(model, [0], dtype=torch.bfloat16, divisor=2)

        model = shard(nn.Sequential(nn.Linear(64, 64, bias=False)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        report = mx.enable_fsdp(model).report()
        with Traffic() as traffic:
            model(torch.ones(1, 64)).sum().backward()
        assert 2 * traffic.of("reduce_scatter")[0].nbytes == report.plain_gradient_bytes == report.gradient_bytes


@pytest.mark.parametrize(
    ("world", "backend"), [(2, "gloo"), (3, "gloo"), pytest.param(3, "nccl", marks=pytest.mark.gpu)]
)
def test_cast_weights_get_the_oracles_gradients_and_others_exact_ones(world, backend):
    run_ranks(world, flat_mesh, backend=backend)


def in_bf16():
    model, _ = enabled(param_dtype=torch.bfloat16)
    with mock.patch.object(gradients, "reduce_runs", wraps=gradients.reduce_runs) as reduce_runs:
        model(0).backward()
        assert_gradients(model, [0], divisor=2)
        assert reduce_runs.call_args.args[1].dtype == torch.bfloat16
        for step in range(3):  # BF16 cannot hold these sums
            model.set_requires_gradient_sync(step == 2)
            model(step).backward()
        assert_gradients(model, range(3), divisor=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bf16_gradients_are_summed_in_fp32_without_a_copy_in_it(backend):
    run_ranks(2, in_bf16, backend=backend)


def nodes_and_replicas():
    model, _ = enabled(ranks_per_node=2)
    model(0).backward()
    assert_gradients(model, [0], node_size=2, divisor=4)

    model, handle = enabled(init_device_mesh(rank_device().type, (2, 2), mesh_dim_names=("replicate", "shard")))
    model(0).backward()
    assert_gradients(model, [0], [(0, 1), (2, 3)], divisor=2)
    assert handle.report().replica_bytes * 2 == handle.report().plain_gradient_bytes and "replicas" in str(handle)

    with pytest.raises(ValueError, match="node 0 has 3 and node 1 has 1"):
        enabled(ranks_per_node=3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_hops_and_hsdp(backend):
    run_ranks(4, nodes_and_replicas, backend=backend)


class UsersReduceScatter(DefaultReduceScatter):
    pass


def refusals():
    plain, rank = Model(), dist.get_rank()
    model = shard(copy.deepcopy(plain))
    for options, message in [
        ({"gradients": "fp8"}, 'gradients must be "exact" or "mxfp8"'),
        ({"gradients": ("exact", "mxfp8")[rank]}, "disagree on gradients"),
        ({"gradients": "mxfp8", "ranks_per_node": rank}, "ranks_per_node must be at least 1"),
        ({"gradients": "mxfp8", "ranks_per_node": rank + 1}, "disagree on ranks_per_node"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.enable_fsdp(model, **options)
    model.blocks[0].set_custom_reduce_scatter(UsersReduceScatter())
    with pytest.raises(ValueError, match=r"blocks\.0 has a reduce-scatter of its own"):
        mx.enable_fsdp(model, select=lambda _, param: param.dim() > 1, gradients="mxfp8")

    model, _ = enabled()
    model.blocks[1].set_custom_reduce_scatter(UsersReduceScatter())
    with pytest.raises(RuntimeError, match="set_custom_reduce_scatter has replaced"):
        model(0).backward()


def test_what_cannot_work_is_refused_on_all_ranks():
    run_ranks(2, refusals)
