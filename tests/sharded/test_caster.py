"""ShardCaster on real processes."""

import copy
import datetime
import math
import os
import random
import signal
import time

import oracle
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from traffic import Traffic

import mxshard as mx

EXCHANGES = ["seams", "grids"]


def even_shards(weights, device="cpu", group=None):
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    return [samples.shard_of(w, *samples.even_interval(w.numel(), rank, world), device) for w in weights]


def check_cast(shards, weights, recipe=samples.ALL_PLANES, exchange="seams", group=None):
    caster = mx.ShardCaster(shards, recipe, group, exchange)
    with Traffic() as traffic:
        caster.cast()
        results = caster.gather()
    expected = [("allreduce", caster.exchange_bytes)] * (caster.exchange_bytes > 0) + [
        ("allgather", caster.gather_bytes)
    ]
    assert [(call.kind, call.nbytes) for call in traffic.calls] == expected
    for result, whole in zip(results, weights, strict=True):
        oracle.assert_exact(result, whole, recipe)
    return caster


def awkward_layouts(device):
    rank, world, device = dist.get_rank(), dist.get_world_size(), device or rank_device()
    x = samples.weight((64, 64))
    for exchange in EXCHANGES:
        cuts = [*[0, 1, 31, 33, 2049][:world], 4096]
        check_cast([samples.shard_of(x, cuts[rank], cuts[rank + 1], device)], [x], exchange=exchange)

        thin = samples.weight((2, 64))
        check_cast(
            [mx.Shard(thin[rank].to(device) if rank < 2 else None, (2, 64), 64 * rank)], [thin], exchange=exchange
        )

        rng = random.Random(0)
        weights = [samples.weight(samples.random_shape(rng), seed=seed, wild=seed % 2) for seed in range(12)]
        shards = [samples.shard_of(w, *samples.random_intervals(rng, w.shape, world)[rank], device) for w in weights]
        check_cast(shards, weights, exchange=exchange)

        for poisoned in range(world):
            bad = x.clone()
            bad.view(-1)[samples.even_interval(4096, poisoned, world)[0]] = [math.nan, -math.inf][poisoned % 2]
            check_cast(even_shards([bad], device), [bad], exchange=exchange)


@pytest.mark.parametrize(
    ("world", "backend", "device"),
    [
        (3, "gloo", None),
        (5, "gloo", None),
        pytest.param(3, "nccl", None, marks=pytest.mark.gpu),
        pytest.param(3, "gloo", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_awkward_layouts(world, backend, device):
    run_ranks(world, awkward_layouts, device, backend=backend)


def only_what_is_needed_travels():
    aligned, cut = samples.weight((192, 512)), samples.weight((160, 512))
    assert check_cast(even_shards([aligned]), [aligned]).exchange_bytes == 0
    for planes, seams, grids, density in [
        (("rowwise",), 2, 256 * 16, 33 / 32),
        (("colwise",), 2 * 512, 8 * 512, 33 / 32),
        (("square",), 2 * 16, 5 * 16, 1.001),
    ]:
        caster = check_cast(even_shards([cut]), [cut], mx.Recipe(planes))
        assert caster.exchange_bytes == seams and caster.gather_bytes < 1.03 * density * cut.numel()
        assert check_cast(even_shards([cut]), [cut], mx.Recipe(planes), "grids").exchange_bytes == grids


def test_only_what_is_needed_travels():
    run_ranks(3, only_what_is_needed_travels)


def subgroups():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    mine = dist.get_rank() % 2
    x = samples.weight((33, 70), seed=mine)
    check_cast(even_shards([x], group=groups[mine]), [x], group=groups[mine])
    with pytest.raises(ValueError, match="not a member"):
        mx.ShardCaster([mx.Shard(x, x.shape)], group=groups[1 - mine])


def test_subgroups():
    run_ranks(4, subgroups)


def mistakes_on_one_rank():
    rank, device = dist.get_rank(), rank_device()
    piece = torch.ones(32, device=device)
    good = {"shards": [mx.Shard(piece, (3, 32), 32 * rank)]}
    for bad, error, message in [
        (mx.Shard(piece.double(), (3, 32), 32), TypeError, r"rank 1: shards\[0\].master has dtype"),
        (mx.Shard(piece.half(), (3, 32), 32), ValueError, "disagree on the dtype"),
        (mx.Shard(piece.to("meta"), (3, 32), 32), ValueError, "on device meta"),
        (mx.Shard(piece.repeat(2)[::2], (3, 32), 32), ValueError, "not contiguous"),
        (mx.Shard(piece, (3, 32), 65), ValueError, "offset is out of range"),
        (mx.Shard(piece, (3, 32), None), TypeError, "offset must be an integer"),
        (mx.Shard(piece, (96,), 32), ValueError, "two or more dimensions"),
        (mx.Shard(piece, (6, 16), 32), ValueError, r"disagree on shards\[0\].shape"),
        (mx.Shard(piece[1:], (3, 32), 32), ValueError, r"gap: no rank holds elements \[63, 64\)"),
        (mx.Shard(None, (3, 32)), ValueError, r"gap: no rank holds elements \[32, 64\)"),
        (mx.Shard(piece, (3, 32), 31), ValueError, "overlap: ranks 0 and 1 both hold element 31"),
        (piece, TypeError, "must be an mxshard.Shard"),
        ({"shards": good["shards"] * 2}, ValueError, "number of shards"),
        ({"shards": []}, ValueError, "shards is empty"),
        ({"recipe": mx.SQUARE}, ValueError, "disagree on the recipe"),
        ({"recipe": "square"}, TypeError, "recipe must be"),
        ({"exchange": "grids"}, ValueError, "disagree on the exchange"),
        ({"exchange": "all"}, ValueError, "exchange must be"),
        *[(mx.Shard(piece.cpu(), (3, 32), 32), ValueError, "cannot carry")] * (device.type == "cuda"),
    ]:
        change = bad if isinstance(bad, dict) else {"shards": [bad]}
        with pytest.raises(error, match=message):
            mx.ShardCaster(**good | (change if rank == 1 else {}))

    caster = mx.ShardCaster(**good)
    with pytest.raises(ValueError, match="Call cast"):
        caster.gather()
    caster.cast()
    if rank == 1:
        piece.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            caster.cast()
    else:
        assert (oracle.raw(caster.cast()[0].colwise.scales) == 0xFF).all()
    with pytest.raises(ValueError, match=r"on ranks \[1\]"):
        caster.gather()
    piece.data = torch.ones(32, device=device)
    caster.cast()
    oracle.assert_exact(caster.gather()[0], torch.ones(3, 32), mx.Recipe())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mistake_on_one_rank_raises_on_all(backend):
    run_ranks(3, mistakes_on_one_rank, backend=backend)


def lose_a_rank(method, stop_signal):
    caster = mx.ShardCaster(even_shards([samples.weight((64, 64))]))
    caster.cast()
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.5)  # the others are inside the collective by now
        os.kill(os.getpid(), stop_signal)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    with pytest.raises(RuntimeError):
        getattr(caster, method)()


@pytest.mark.parametrize(
    ("method", "stop_signal"), [("cast", signal.SIGKILL), ("gather", signal.SIGKILL), ("cast", signal.SIGSTOP)]
)
def test_the_others_fail_when_a_rank_is_lost(method, stop_signal):
    run_ranks(3, lose_a_rank, method, stop_signal, timeout=60, dying=[1])


def test_masters_are_followed_or_refused(device):
    first, second = samples.weight((40, 48)), samples.weight((40, 48), seed=1)
    master = first.to(device, copy=True)
    caster = mx.ShardCaster([mx.Shard(master, (40, 48))])

    def check(expected):
        caster.cast()
        oracle.assert_exact(caster.gather()[0], expected, mx.Recipe())

    check(first)
    earlier = caster.gather()[0]
    master.data.copy_(second)
    check(second)
    oracle.assert_exact(earlier, first, mx.Recipe())
    master.data = torch.cat([first.view(-1)[:1], first.view(-1)]).to(device)[1:]
    check(first)
    master.data = second.to(device, torch.bfloat16)
    check(second.bfloat16())
    master.data = master.data.view(torch.float16)
    check(master)

    whole = master.data
    for changed, message in [(whole[:8], "now has 384 elements"), (whole.T, "not contiguous")]:
        master.data = changed
        with pytest.raises(ValueError, match=message):
            caster.cast()
    master.data = whole
    check(whole)
    master.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="freed or shrunk"):
        caster.cast()


def test_a_new_storage_at_a_masters_old_address_is_cast():
    master = torch.from_numpy(memory := samples.weight((40, 48)).numpy())
    (caster := mx.ShardCaster([mx.Shard(master, (40, 48))])).cast()
    samples.reallocate(master, memory, values := samples.weight((40, 48), seed=1))
    caster.cast()
    oracle.assert_exact(caster.gather()[0], values, mx.Recipe())


def test_a_model_takes_a_handful_of_launches(kernel_device, monkeypatch):
    launches = []
    monkeypatch.setattr(mx.kernels.launcher, "launch", lambda kernel, grid, *args, **constants: launches.append(grid))
    shapes = [(32 * rows, 128 * cols) for rows in range(1, 11) for cols in range(1, 11)]
    mx.ShardCaster([mx.Shard(torch.empty(shape, device=kernel_device), shape) for shape in shapes]).cast()
    assert launches == [(55 * 55, 1, 1)]


@pytest.mark.parametrize("dtype", samples.DTYPES)
def test_masters_at_every_distance_from_a_vector_boundary(kernel_device, monkeypatch, dtype):
    monkeypatch.setattr(mx.sharded.stages, "_FEW_TILES", 0)
    x = samples.weight((33, 144), dtype, wild=True)
    memory = [torch.full((x.numel() + 16,), math.inf, dtype=dtype, device=kernel_device) for _ in range(8)]
    masters = [room[skew:][: x.numel()].copy_(x.view(-1)) for skew, room in enumerate(memory)]
    caster = mx.ShardCaster([mx.Shard(master, x.shape) for master in masters])
    caster.cast()
    for result in caster.gather():
        oracle.assert_exact(result, x, mx.Recipe())


def test_what_would_read_the_wrong_memory_is_refused():
    with pytest.raises(TypeError, match="no memory of its own"):
        mx.ShardCaster([mx.Shard(AsyncCollectiveTensor(torch.ones(64)), (8, 8))])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(mx.ShardCaster([mx.Shard(torch.ones(64), (8, 8))]))
