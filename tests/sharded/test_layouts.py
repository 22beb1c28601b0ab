"""Seeded random layouts against the oracle, with the ranks taking turns in one process so that thousands can run.

MXSHARD_LAYOUTS sets how many.
"""

import os
import random

import numpy as np
import oracle
import pytest
import samples
import torch
from turns import cast_in_turns

import mxshard as mx
from mxshard.formats.blocks import Stack
from mxshard.sharded import stages
from mxshard.sharded.plan import Cuts, find_seams
from mxshard.tensors import windows

LAYOUTS = int(os.environ.get("MXSHARD_LAYOUTS", 64))
BATCHES = 16


def check_layout(seed, device, recipes):
    rng = random.Random(seed)
    world, recipe, exchange = rng.randint(1, 5), rng.choice(recipes), rng.choice(["seams", "seams", "grids"])
    weights = [
        samples.weight(samples.random_shape(rng), rng.choice(samples.DTYPES), seed + i, wild=rng.random() < 0.3)
        for i in range(rng.randint(1, 3))
    ]
    intervals = [samples.random_intervals(rng, w.shape, world) for w in weights]
    if seed % 3 == 0:  # a layer that repeats, cut in the same way
        weights.append(samples.weight(weights[0].shape, weights[0].dtype, seed + 9))
        intervals.append(intervals[0])
    shards = [
        [samples.shard_of(w, *cut[r], device) for w, cut in zip(weights, intervals, strict=True)] for r in range(world)
    ]
    casters, fragments = cast_in_turns(shards, recipe, exchange)
    for index, (result, whole) in enumerate(zip(rng.choice(casters).gather(), weights, strict=True)):
        oracle.assert_exact(result, whole, recipe)
        for name, plane in result.planes.items():
            expected = oracle.raw(plane.scales).reshape(-1, plane.scales.shape[-1])
            merged = np.zeros_like(expected)
            for own, (start, stop) in zip(fragments, intervals[index], strict=True):
                fragment = getattr(own[index], name)
                np.testing.assert_array_equal(oracle.raw(fragment.data), oracle.raw(plane.data).ravel()[start:stop])
                rows = merged[fragment.first_row :][: len(fragment.scales)]
                np.maximum(rows, oracle.raw(fragment.scales), out=rows)
            np.testing.assert_array_equal(merged, expected)

    # Nothing around the fragments is written.
    caster = rng.choice(casters)
    caster._packet.fill_(0xA5)
    for own in caster.cast():
        for fragment in filter(None, vars(own).values()):
            fragment.data.view(torch.uint8).fill_(0xA5)
            fragment.scales.view(torch.uint8).fill_(0xA5)
    assert (caster._packet == 0xA5).all()


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_layouts(batch, device, monkeypatch, pytestconfig):
    if batch % 2:  # small weights then take the branches that large ones do
        monkeypatch.setattr(stages, "_FEW_TILES", 0)
        monkeypatch.setattr(windows, "WINDOW", 2048)
    rng = random.Random(batch)
    # Each recipe compiles its own kernels.
    recipes = [samples.random_recipe(rng) for _ in range(1 if device.type == "cuda" else 50)]
    interpreted = device.type == "cpu" and mx.runtime.dispatch.uses_triton(device)
    if interpreted and batch > 10 and not pytestconfig.getoption("slow"):
        pytest.skip("slow; pass --slow")
    for seed in range(batch, LAYOUTS // (4 if interpreted else 1), BATCHES):
        check_layout(seed, device, recipes)


@pytest.mark.parametrize("plane", samples.PLANES)
def test_the_exchange_holds_exactly_the_blocks_with_several_owners(plane):
    rng = random.Random(0)
    for _ in range(300):
        shape, world = samples.random_shape(rng), rng.randint(1, 6)
        intervals = samples.random_intervals(rng, shape, world)
        owner = np.zeros(shape)
        for rank, (start, stop) in enumerate(intervals):
            owner.reshape(-1)[start:stop] = rank
        shared = oracle.block_amax(owner, plane) != world - oracle.block_amax(world - owner, plane)
        cuts = Cuts([shape], *np.array(intervals).T[:, :, None])
        assert find_seams(cuts, 0, oracle.BLOCKS[plane]).total == shared.sum()


@pytest.mark.parametrize("shape", [(1, 10**8), (10**7, 1), (10**6, 3, 3), (40_000, 40_000)])
def test_the_torch_path_works_on_bounded_windows_that_cover_the_weight(shape):
    stack = Stack.of(shape)
    sizes = [
        len(window.rows) * len(window.cols) for window in windows.windows(stack, 0, stack.numel, torch.device("cpu"))
    ]
    assert sum(sizes) == stack.numel and max(sizes) <= 16 * windows.WINDOW
