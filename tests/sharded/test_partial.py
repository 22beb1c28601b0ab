"""The three-step API."""

import datetime
import math
import random

import numpy as np
import oracle
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from traffic import Traffic

import mxshard as mx

GUARD = 0xA5


def guarded(shape, dtype, device, skew=0):
    """A tensor between guard bytes, and a check that they are intact."""
    size, before = math.prod(shape) * dtype.itemsize, 256 + skew * dtype.itemsize
    memory = torch.full((before + size + 256,), GUARD, dtype=torch.uint8, device=device)
    inside = memory[before : before + size].view(dtype).view(shape)
    return inside, lambda: bool((memory[:before] == GUARD).all() and (memory[before + size :] == GUARD).all())


def padded(grid, shape):
    return np.pad(grid, [(0, total - used) for total, used in zip(shape, grid.shape, strict=True)])


@pytest.mark.parametrize("seed", range(16))
def test_random_cuts_give_the_uncut_bytes_and_write_nowhere_else(device, seed):
    rng = random.Random(seed)
    rows, cols = samples.random_shape(rng)[-2:]
    planes = rng.choice([("rowwise",), ("colwise",), ("rowwise", "colwise")])
    recipe = mx.Recipe(
        planes, rng.choice(samples.ELEMENTS), rng.choice(["up", "floor"]), rng.choice([None, torch.bfloat16])
    )
    x = samples.weight((rows, cols), rng.choice(samples.DTYPES), seed, wild=seed % 2)
    intervals = samples.random_intervals(rng, x.shape, 3)
    shards = [x.view(-1)[start:stop].clone().to(device) for start, stop in intervals]
    totals = dict(zip(("rowwise", "colwise"), mx.amax_grids(rows, cols, x.dtype, device), strict=True))

    for shard, (start, stop) in zip(shards, intervals, strict=True):
        grids = {plane: guarded(totals[plane].shape, x.dtype, device) for plane in planes}
        mx.partial_amax(shard, *(grids[p][0] if p in planes else None for p in totals), rows, cols, start)
        alone = torch.zeros_like(x)
        alone.view(-1)[start:stop] = shard.cpu()
        for plane, (grid, intact) in grids.items():
            expected = padded(oracle.block_amax(oracle.values(alone), plane), grid.shape)
            np.testing.assert_array_equal(oracle.values(grid), expected)
            assert intact()
            totals[plane] = torch.maximum(totals[plane], grid)

    scales = [mx.compute_scales(grid, recipe) if plane in planes else None for plane, grid in totals.items()]
    for shard, (start, stop) in zip(shards, intervals, strict=True):
        dtype = rng.choice([torch.uint8, recipe.element])
        outs = {plane: guarded(shard.shape, dtype, device, rng.choice([0, start % 16])) for plane in planes}
        mx.partial_cast(
            shard, *(outs[p][0] if p in planes else None for p in totals), *scales, rows, cols, start, recipe
        )
        for plane, (out, intact) in outs.items():
            data, compact = oracle.quantize(x, plane, recipe)
            grid = scales[plane == "colwise"]
            np.testing.assert_array_equal(oracle.raw(grid), padded(compact, grid.shape))
            np.testing.assert_array_equal(oracle.raw(out), data.ravel()[start:stop])
            assert intact()


def test_grids_are_padded():
    assert [tuple(grid.shape) for grid in mx.amax_grids(64, 64)] == [(128, 4), (4, 128)]
    assert [tuple(grid.shape) for grid in mx.amax_grids(129, 130)] == [(256, 8), (8, 256)]


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.uint8, [0x7E, 0x38, 0x7F]), (torch.float8_e5m2, [0x7B, 0x3C, 0x7F])]
)
def test_given_scales_saturate_and_outputs_choose_the_element(device, dtype, expected):
    x = torch.tensor([1e9, 2.0**127, 1.0], device=device)
    scales = torch.zeros(128, 4, dtype=torch.uint8, device=device)
    scales[:3, 0] = torch.tensor([127, 254, 255])
    out = torch.empty(3, dtype=dtype, device=device)
    mx.partial_cast(x, out, None, scales, None, 3, 1, 0)
    assert oracle.raw(out).tolist() == expected


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"shard": torch.ones(64).double()}, TypeError, "shard has dtype"),
        ({"shard": torch.ones(128)[::2]}, ValueError, "shard is not contiguous"),
        ({"shard": torch.ones(8, 8)}, ValueError, "flatten"),
        ({"shard": torch.ones(64, device="meta")}, ValueError, "shard is on device meta"),
        ({"amax_colwise": torch.ones(4, 128).half()}, TypeError, "amax_colwise has dtype"),
        ({"amax_colwise": torch.ones(2, 64)}, ValueError, r"amax_colwise has shape \(2, 64\).*\(4, 128\)"),
        ({"amax_colwise": torch.ones(4, 130)}, ValueError, "padded to multiples"),
        ({"amax_colwise": torch.ones(512)}, ValueError, "amax_colwise has shape"),
        ({"amax_rowwise": None, "amax_colwise": None}, ValueError, "both None"),
        ({"start_offset": -1}, ValueError, "start_offset must be at least 0"),
        ({"start_offset": 4033}, ValueError, "start_offset is out of range"),
        ({"start_offset": 1.0}, TypeError, "start_offset must be an integer"),
        ({"rows": 0}, ValueError, "rows must be at least 1"),
    ],
)
def test_partial_amax_refuses_before_writing(change, error, message):
    grid = torch.full((128, 4), 7.0)
    good = {
        "shard": torch.ones(64),
        "amax_rowwise": grid,
        "amax_colwise": None,
        "rows": 64,
        "cols": 64,
        "start_offset": 0,
    }
    with pytest.raises(error, match=message):
        mx.partial_amax(**good | change)
    assert (grid == 7).all()


@pytest.mark.parametrize(
    ("out", "scale", "error", "message"),
    [
        (torch.ones(63).byte(), torch.ones(4, 128).byte(), ValueError, "out_colwise has shape"),
        (torch.ones(64), torch.ones(4, 128).byte(), TypeError, "out_colwise has dtype"),
        (torch.ones(64).byte(), None, TypeError, "scale_colwise must be"),
        (torch.ones(64).byte(), torch.ones(4, 128), TypeError, "scale_colwise has dtype"),
        (torch.ones(64).byte(), torch.ones(2, 64).byte(), ValueError, "scale_colwise has shape"),
    ],
)
def test_partial_cast_refuses_before_writing(out, scale, error, message):
    first = torch.full((64,), GUARD, dtype=torch.uint8)
    with pytest.raises(error, match=message):
        mx.partial_cast(torch.ones(64), first, out, torch.ones(128, 4).byte(), scale, 64, 64, 0)
    assert (first == GUARD).all()


def three_steps_with_nan_on_each_rank():
    rank, world, device = dist.get_rank(), dist.get_world_size(), rank_device()
    start, stop = samples.even_interval(64 * 64, rank, world)
    for poisoned in range(world):
        x = samples.weight((64, 64), torch.bfloat16)
        x.view(-1)[samples.even_interval(64 * 64, poisoned, world)[0]] = -math.nan
        shard, grids = x.view(-1)[start:stop].to(device), mx.amax_grids(64, 64, x.dtype, device)
        mx.partial_amax(shard, *grids, 64, 64, start)
        with Traffic() as traffic:
            mx.all_reduce_amax([*grids, None])
        assert [call.kind for call in traffic.calls] == ["allreduce"]
        outs = [torch.empty_like(shard, dtype=torch.uint8) for _ in grids]
        mx.partial_cast(shard, *outs, *map(mx.compute_scales, grids), 64, 64, start)
        for plane, out, grid in zip(("rowwise", "colwise"), outs, grids, strict=True):
            data, scales = oracle.quantize(x, plane, mx.Recipe())
            np.testing.assert_array_equal(oracle.raw(out), data.ravel()[start:stop])
            np.testing.assert_array_equal(oracle.raw(mx.compute_scales(grid)), padded(scales, grid.shape))

    with pytest.raises(ValueError, match="ranks disagree"):
        mx.all_reduce_amax(mx.amax_grids(64, 64 + 128 * rank, device=device))
    with pytest.raises(TypeError, match=r"rank 1: grids\[0\] has dtype"):
        mx.all_reduce_amax([torch.zeros(4, 4, dtype=torch.int8 if rank == 1 else torch.float32, device=device)])
    grid = torch.full((4, 4), float(rank), device=device)
    mx.all_reduce_amax([grid], check=False)
    assert (grid == world - 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_across_ranks(backend):
    run_ranks(3, three_steps_with_nan_on_each_rank, backend=backend)


def wait_for_a_rank_that_never_calls():
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timeout"):
            mx.all_reduce_amax([torch.zeros(4)], group)


def test_the_check_gives_up_within_the_timeout_of_its_group():
    run_ranks(2, wait_for_a_rank_that_never_calls)
