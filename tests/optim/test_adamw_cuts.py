"""mxshard.AdamW gives the bits of the uncut model under FSDP2, tensor parallelism and ZeRO, and across a checkpoint."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import rank_device, run_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import mxshard as mx

UNEVEN = {"weight": (70, 64), "experts": (5, 12, 36), "row": (1, 48), "bias": (7,)}
EVEN = {"weight": (16, 24), "experts": (4, 8, 12)}


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(rank_device())


class Model(nn.Module):
    def __init__(self, shapes=UNEVEN, dtype=torch.float32, seed=0):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(normal(shape, seed).to(dtype)))

    def forward(self, step):
        """The gradients are small integers, so that their average over the ranks is exact. The bias misses one."""
        used = [param for name, param in self.named_parameters() if (name, step) != ("bias", 1)]
        return sum((param * (9 * normal(param.shape, step + 10)).round().to(param.dtype)).sum() for param in used)


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def whole(tensor):
    return (tensor.to(rank_device()).full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def results(model, optimizer):
    return {
        name: {key: whole(value) for key, value in {"param": param, **optimizer.state[param]}.items()}
        for name, param in model.named_parameters()
    }


def with_adamw(model, **options):
    return model, mx.AdamW(model.parameters(), lr=0.01, **options)


def assert_as_uncut(found, steps, dtype=torch.float32, **options):
    expected = results(*train(*with_adamw(Model(dtype=dtype), **options), range(steps)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def sharded(model, mesh=None, **options):
    fully_shard(model, mesh=mesh or init_device_mesh(rank_device().type, (dist.get_world_size(),)), **options)
    return model


def fsdp_resumes_at_another_size(folder):
    pair = DeviceMesh(rank_device().type, [0, 1])
    for dtype, state in (torch.float32, "8bit"), (torch.bfloat16, "8bit"), (torch.bfloat16, "fp32"):
        path = folder / f"{dtype}-{state}"
        saved = train(*with_adamw(sharded(Model(dtype=dtype)), state=state), range(3))
        assert_as_uncut(results(*saved), 3, dtype=dtype, state=state)
        dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=path)
        full = get_state_dict(*saved, options=StateDictOptions(full_state_dict=True))
        run = with_adamw(sharded(Model(dtype=dtype, seed=1)), state=state)
        set_state_dict(
            *run, model_state_dict=full[0], optim_state_dict=full[1], options=StateDictOptions(full_state_dict=True)
        )
        assert_as_uncut(results(*train(*run, [3])), 4, dtype=dtype, state=state)
        model = Model(dtype=dtype, seed=1)
        run = with_adamw(sharded(model, pair) if dist.get_rank() < 2 else model, state=state)
        dcp.load(stored := dict(enumerate(get_state_dict(*run))), checkpoint_id=path)
        set_state_dict(*run, model_state_dict=stored[0], optim_state_dict=stored[1])
        assert_as_uncut(results(*train(*run, [3])), 4, dtype=dtype, state=state)


def other_layouts_of_fsdp():
    square = init_device_mesh(rank_device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
    layouts = [{"mesh": square}, {"shard_placement_fn": lambda param: Shard(min(param.dim() - 1, 1))}]
    if rank_device().type == "cpu":  # on a GPU, the twin's bits are not the kernel's
        layouts.append({"offload_policy": CPUOffloadPolicy(pin_memory=False)})
    for layout in layouts:
        assert_as_uncut(results(*train(*with_adamw(sharded(Model(), **layout)), range(3))), 3)


def two_dimensions():
    mesh = init_device_mesh(rank_device().type, (2, 2))
    for placements in [
        (Shard(0), Shard(1)),
        (Shard(1), Shard(-1)),
        (_StridedShard(0, split_factor=2), Shard(0)),  # FSDP2 around tensor parallelism
        (Replicate(), _StridedShard(1, split_factor=2)),  # gate and up
    ]:
        model, twin = Model(EVEN), Model(EVEN)
        for name, param in twin.named_parameters():
            model.register_parameter(name, nn.Parameter(distribute_tensor(param.detach(), mesh, placements)))
        model, optimizer = with_adamw(model)
        for step in range(2):
            for param, grad in zip(model.parameters(), torch.autograd.grad(twin(step), twin.parameters()), strict=True):
                param.grad = distribute_tensor(grad, mesh, param.placements)
                if step and placements[0] != Replicate():  # torch 2.11 cannot redistribute gate and up
                    param.grad = DTensor.from_local(grad / 4, mesh, [Partial(), Partial()])
            optimizer.step()
        expected = results(*train(*with_adamw(Model(EVEN)), range(2)))
        for name, param in model.named_parameters():
            for key, found in ("param", param), ("moments_low", optimizer.state[param]["moments_low"]):
                own = distribute_tensor(expected[name][key], mesh, param.placements, src_data_rank=None)
                assert torch.equal(found.to_local(), own.to_local()), (name, key, placements)


def torchs_state_moves_alike():
    found = []
    for model in Model(), sharded(Model()):
        _, theirs = train(model, torch.optim.AdamW(model.parameters(), foreach=False, betas=(0.5, 0.5)), [0])
        _, ours = with_adamw(model)
        ours.load_state_dict(theirs.state_dict())
        theirs.load_state_dict(ours.torch_state_dict())
        found.append({name: each["exp_avg_sq"] for name, each in results(model, theirs).items()})
    torch.testing.assert_close(*found, rtol=0, atol=0)


def a_broadcast_of_another_kind_is_refused_on_all_ranks():
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    kinds = {"torch": torch.optim.AdamW, "fp32": functools.partial(mx.AdamW, state="fp32"), "8bit": mx.AdamW}
    for saver, kind in kinds.items():
        saved = train(model := sharded(Model()), kind(model.parameters()), [0])
        stored = get_optimizer_state_dict(*saved, options=options)
        for loader in "fp32", "8bit":
            run = with_adamw(model, state=loader)
            if (saver == "8bit") != (loader == "8bit"):
                with pytest.raises(ValueError, match="a mix of two kinds"):
                    set_optimizer_state_dict(*run, stored, options=options)
            else:
                set_optimizer_state_dict(*run, stored, options=options)
                torch.testing.assert_close(results(*run), results(*saved), rtol=0, atol=0, check_dtype=False)


def zero_resumes_at_another_size(folder):
    def build(seed, group=None):
        model = Model(seed=seed)
        return model, mx.ZeroOptimizer(model, mx.AdamW, group=group, lr=0.01, bucket_size=3000)

    _, optimizer = train(*build(0), range(3))
    dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "zero")
    groups = dist.new_group([0, 1, 2]), dist.new_group([3])
    model, optimizer = build(1, groups[dist.get_rank() // 3])
    dcp.load({"optimizer": optimizer}, checkpoint_id=folder / "zero", no_dist=True)
    train(model, optimizer, [3])
    expected = results(*train(*with_adamw(Model()), range(4)))
    masters = {name: each["param"] for name, each in expected.items()}
    torch.testing.assert_close(optimizer.full_state_dict(), masters, rtol=0, atol=0)
    for name, state in optimizer.state_dict()["states"].items():
        for key in "moments_high", "moments_low":
            own, start = state[key].flat.cpu(), state[key].start
            assert torch.equal(own, expected[name][key].flatten()[start : start + len(own)])


def all_cuts(folder):
    fsdp_resumes_at_another_size(folder)
    other_layouts_of_fsdp()
    two_dimensions()
    torchs_state_moves_alike()
    a_broadcast_of_another_kind_is_refused_on_all_ranks()
    zero_resumes_at_another_size(folder)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_the_same_bits_at_any_cut(backend, tmp_path):
    run_ranks(4, all_cuts, tmp_path, backend=backend)
