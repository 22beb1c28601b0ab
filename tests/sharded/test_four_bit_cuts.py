"""NVFP4 and MXFP4 at any cut."""

import random

import numpy as np
import oracle
import oracle_four_bits
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from traffic import Traffic
from turns import cast_in_turns

import mxshard as mx
from mxshard.sharded import stages
from mxshard.tensors import windows

each_recipe = pytest.mark.parametrize("recipe", samples.FOUR_BITS.values(), ids=samples.FOUR_BITS)


def random_weights(rng, seed):
    """The last two share a global scale."""
    shapes = [samples.random_shape(rng) for _ in range(rng.randint(1, 2))]
    shapes.append((*shapes[-1][:-2], *samples.random_shape(rng)[-2:]))
    dtype, make = rng.choice(samples.DTYPES[:2]), rng.choice([samples.normal_weight, samples.weight])
    weights = [make(shape, dtype, seed + index) for index, shape in enumerate(shapes)]
    if rng.random() < 0.2:
        weights[0].view(-1)[rng.randrange(weights[0].numel())] = rng.choice([float("nan"), float("inf")])
    return weights, [*[None] * (len(shapes) - 2), "fused", "fused"]


def shards_of(weights, groups, intervals, rank, device):
    pieces = (samples.shard_of(w, *cut[rank], device) for w, cut in zip(weights, intervals, strict=True))
    return [mx.Shard(each.master, each.shape, each.offset, group) for each, group in zip(pieces, groups, strict=True)]


def assert_all_exact(results, weights, groups, recipe):
    for result, whole, group in zip(results, weights, groups, strict=True):
        oracle_four_bits.assert_exact(result, whole, recipe, weights[-2:] if group else ())


def check_layout(seed, device, recipe):
    rng = random.Random(seed)
    world, (weights, groups) = rng.randint(1, 5), random_weights(rng, seed)
    exchange = "seams" if oracle_four_bits.is_nvfp4(recipe) else rng.choice(["seams", "grids"])
    intervals = [samples.random_intervals(rng, w.shape, world) for w in weights]
    shards = [shards_of(weights, groups, intervals, rank, device) for rank in range(world)]
    casters, fragments = cast_in_turns(shards, recipe, exchange)
    assert_all_exact(rng.choice(casters).gather(), weights, groups, recipe)
    for index, whole in enumerate(weights):
        codes = oracle_four_bits.quantize(whole, recipe, weights[-2:] if groups[index] else ())[0]
        for own, (start, stop) in zip(fragments, intervals[index], strict=True):
            is_own = np.zeros(codes.shape, np.uint8)
            is_own.reshape(-1)[start:stop] = 1
            expected = oracle_four_bits.packed(codes * is_own)[oracle_four_bits.packed(is_own) > 0]
            np.testing.assert_array_equal(oracle.raw(getattr(own[index], recipe.planes[0]).data), expected)

    # Nothing around the fragments is written.
    caster = rng.choice(casters)
    caster._packet.fill_(0xA5)
    for own in caster.cast():
        for part in vars(getattr(own, recipe.planes[0])).values():
            if isinstance(part, torch.Tensor):
                (part.view(-1) if part.dtype == torch.float32 else part).view(torch.uint8).fill_(0xA5)
    assert (caster._packet == 0xA5).all()


@each_recipe
@pytest.mark.parametrize("as_if_large", [False, True])
def test_random_layouts(recipe, as_if_large, device, monkeypatch, pytestconfig):
    if as_if_large:
        monkeypatch.setattr(stages, "_FEW_TILES", 0)
        monkeypatch.setattr(windows, "WINDOW", 2048)
    interpreted = device.type == "cpu" and mx.runtime.dispatch.uses_triton(device)
    for seed in range(2 if interpreted and not pytestconfig.getoption("slow") else 25):
        check_layout(1000 * as_if_large + 100 * list(samples.FOUR_BITS.values()).index(recipe) + seed, device, recipe)


def cast_on_ranks():
    rank, world, device = dist.get_rank(), dist.get_world_size(), rank_device()
    for seed, recipe in enumerate([mx.NVFP4, mx.MXFP4, mx.NVFP4_SQUARE]):
        weights, groups = random_weights(rng := random.Random(seed), seed)
        intervals = [samples.random_intervals(rng, w.shape, world) for w in weights]
        weights, groups = [samples.normal_weight((3, 5))] * 2 + weights, [None, None, *groups]
        intervals = [[(0, 1), (1, 2), (2, 15)], [(0, 0), (8, 15), (0, 8)], *intervals]
        caster = mx.ShardCaster(shards_of(weights, groups, intervals, rank, device), recipe)
        with Traffic() as traffic:
            caster.cast()
            assert_all_exact(caster.gather(), weights, groups, recipe)
        calls = [(call.kind, call.nbytes) for call in traffic.calls]
        assert calls == [("allreduce", caster.exchange_bytes), ("allgather", caster.gather_bytes)]

    shard = samples.shard_of(torch.ones(3, 64), 64 * rank, 64 * rank + 64, device)
    with pytest.raises(ValueError, match=r"disagree on shards\[0\].scale_group"):
        mx.ShardCaster([mx.Shard(shard.master, shard.shape, shard.offset, f"group {rank}")], mx.NVFP4)
    caster = mx.ShardCaster([shard], mx.NVFP4)
    if rank == 1:
        shard.master.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            caster.cast()
    else:
        assert caster.cast()[0].rowwise.global_scale.isnan()


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_all_reduce_serves_the_seams_and_the_global_scales(backend):
    run_ranks(3, cast_on_ranks, backend=backend)


@pytest.mark.parametrize("recipe", [mx.NVFP4, mx.MXFP4])
def test_fused_adamw_casts_the_updated_masters(recipe, device):
    masters = [torch.nn.Parameter(samples.normal_weight(shape).to(device)) for shape in ((2, 40, 64), (33, 35))]
    twins = [torch.nn.Parameter(master.detach().clone()) for master in masters]
    caster = mx.ShardCaster([mx.Shard(master, master.shape) for master in masters], recipe)
    for master, twin in zip(masters, twins, strict=True):
        master.grad = twin.grad = samples.normal_weight(master.shape, seed=1).to(device)
    mx.FusedAdamW(masters, caster, lr=0.01).step()
    torch.optim.AdamW(twins, lr=0.01).step()
    for result, master, twin in zip(caster.gather(), masters, twins, strict=True):
        torch.testing.assert_close(master, twin)
        oracle.assert_exact(result, master, recipe)
