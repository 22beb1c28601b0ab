"""What only a GPU can show: size, streams, graphs and memory."""

import gc

import oracle
import oracle_four_bits
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from turns import cast_in_turns

import mxshard as mx

pytestmark = pytest.mark.gpu


def assert_repeats(actual, period):
    """`actual` is `period` over and over."""
    period = torch.as_tensor(period).to(actual.device).view(-1).view(torch.uint8)
    assert (actual.view(-1).view(torch.uint8).view(-1, len(period)) == period).all()


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[1] < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    base, recipe = samples.weight((96, 32784), torch.bfloat16), mx.Recipe()
    x = base.cuda().repeat(690, 1)
    cut, expected = 2**31 + 12345, {plane: oracle.quantize(base, plane, recipe) for plane in recipe.planes}
    assert x.numel() > cut

    def check(result):
        for name, plane in result.planes.items():
            assert_repeats(plane.data, expected[name][0].copy())
            assert_repeats(plane.scales, expected[name][1].copy())
        return result

    decoded = check(mx.quantize(x)).colwise.dequantize(torch.bfloat16)
    assert_repeats(decoded, oracle.round_trip(base, "colwise", recipe, torch.bfloat16))
    del decoded
    flat = x.view(-1)
    casters, _ = cast_in_turns(
        [[mx.Shard(flat[:cut], x.shape, 0)], [mx.Shard(flat[cut:], x.shape, cut)]], recipe, "seams"
    )
    whole = check(casters[0].gather()[0])

    grids, tail = mx.amax_grids(*x.shape, x.dtype, x.device), flat[cut:].clone()
    mx.partial_amax(flat, *grids, *x.shape, 0)
    outs = [torch.empty_like(tail, dtype=torch.uint8) for _ in grids]
    mx.partial_cast(tail, *outs, *map(mx.compute_scales, grids), *x.shape, cut)
    for out, plane in zip(outs, whole.planes.values(), strict=True):
        assert torch.equal(out, plane.data.view(-1).view(torch.uint8)[cut:])


@pytest.mark.large
def test_four_bits_past_2_to_the_31():
    base = samples.normal_weight((96, 32784), torch.bfloat16)
    flat, shape, cut = base.cuda().repeat(690, 1).view(-1), (96 * 690, 32784), 2**31 + 12345
    codes, scales, _ = oracle_four_bits.quantize(base, mx.NVFP4)
    casters, _ = cast_in_turns([[mx.Shard(flat[:cut], shape)], [mx.Shard(flat[cut:], shape, cut)]], mx.NVFP4, "seams")
    for result in (mx.quantize(flat.view(shape), mx.NVFP4), casters[0].gather()[0]):
        assert_repeats(result.rowwise.data, oracle_four_bits.packed(codes))
        assert_repeats(result.rowwise.scales, scales)
    assert_repeats(result.dequantize(torch.bfloat16), oracle_four_bits.round_trip(base, mx.NVFP4, torch.bfloat16))


def steady_state():
    rank, world = dist.get_rank(), dist.get_world_size()
    both = mx.Recipe()
    for recipe, exchange in (both, "seams"), (both, "grids"), (mx.NVFP4, "seams"), (mx.NVFP4_SQUARE, "seams"):
        make = samples.weight if recipe == both else samples.normal_weight
        weights = [make(shape, torch.float32, 0) for shape in [(400, 256), (2, 33, 50)]]
        shards = [samples.shard_of(w, *samples.even_interval(w.numel(), rank, world), "cuda") for w in weights]
        caster = mx.ShardCaster(shards, recipe, exchange=exchange)
        caster.cast()
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda.set_sync_debug_mode("error")
        caster.cast()
        torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            caster.cast()
        side = torch.cuda.Stream()
        for run in (graph.replay, caster.cast):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the old masters
                for shard, whole in zip(shards, weights, strict=True):
                    shard.master.mul_(-1.5)
                    whole.mul_(-1.5)
                run()
                for result, whole in zip(caster.gather(), weights, strict=True):
                    oracle.assert_exact(result, whole, recipe)


@pytest.mark.parametrize("world", [1, 3])
def test_casts_allocate_nothing_never_wait_and_run_in_graphs_and_on_side_streams(world):
    run_ranks(world, steady_state, backend="nccl")


def memory_after_many_steps(parallel):
    model = nn.Sequential(nn.Linear(96, 100), nn.Linear(100, 96)).cuda()
    if parallel == "fsdp":
        mx.enable_fsdp(fully_shard(model, reshard_after_forward=True))
        optimizer = torch.optim.AdamW(model.parameters())
    else:
        optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW)
    x, readings = torch.randn(4, 96, device="cuda"), []
    for step in range(1, 1021):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (20, 1020):
            torch.cuda.synchronize()
            gc.collect()
            readings.append(torch.cuda.memory_allocated())
    assert readings[0] == readings[1]


@pytest.mark.parametrize("parallel", ["fsdp", "zero"])
def test_a_thousand_steps_leave_memory_flat(parallel):
    run_ranks(2, memory_after_many_steps, parallel, backend="nccl")
