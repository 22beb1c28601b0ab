"""Fine-tuning from a 16-bit checkpoint, and from one that was quantized, on real ranks."""

from types import SimpleNamespace

import oracle
import pytest
import samples
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import BACKENDS, rank_device, run_ranks
from sharding import masters_of
from starts import DIRECTIONS, Drifting, Run, assert_equal, cast, movement, spread, weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import mxshard as mx
from mxshard.weights.starts.preparing import Starts
from mxshard.weights.starts.ties import move_off_ties

RECIPES = [
    mx.SQUARE,
    mx.Recipe(),
    mx.Recipe(("rowwise",), torch.float8_e5m2),
    mx.Recipe(("square",), rounding="floor"),
    mx.Recipe(("colwise",), round_through=torch.bfloat16),
]


def assert_starts_as_in_16_bits(run, start, dtype):
    first, second = run.step(), run.step()
    assert_equal(first, {name: cast(each) for name, each in start.items()})
    masters = run.masters()
    # Only elements of the rate's own size change: on the ties, one in 32 would.
    assert all((first[name] != second[name])[start[name].abs() > 1e-3].sum() == 0 for name in start)
    assert all((masters[name] != start[name]).any() for name in start)
    assert all(torch.allclose(masters[name], start[name], torch.finfo(dtype).eps / 2, 3e-8) for name in start)
    return masters


def fine_tunes(folder):
    results = []
    for kind in ("fsdp", "zero"):
        run = Run(kind, weights())
        results.append(assert_starts_as_in_16_bits(run, weights(), torch.bfloat16))
        for seed, dtype in enumerate((torch.float16, torch.bfloat16, torch.bfloat16)):
            run.load(weights(seed // 2, dtype))
            results.append(assert_starts_as_in_16_bits(run, weights(seed // 2, dtype), dtype))

        run = Run(kind, weights(), lr=1e-4)
        first = run.step()
        dcp.save(run.state(), checkpoint_id=folder / kind)
        dcp.load((resumed := Run(kind, weights(1), lr=1e-4)).state(), checkpoint_id=folder / kind)
        for _ in range(3):
            assert_equal(resumed.step(), last := run.step())
        assert_equal(resumed.masters(), run.masters())
        assert 0.85 < movement(first, last, 3e-4) < 1.15

        scratch = weights(dtype=torch.float32)
        scratch["0.weight"][5, 5] = 17 / 1024  # a tie by chance
        (run := Run(kind, scratch, lr=2**-20)).step()
        assert_equal(run.masters(), {name: each + DIRECTIONS[name] * 2**-20 for name, each in scratch.items()})
    return results


@pytest.mark.parametrize("backend", BACKENDS)
def test_small_updates_do_not_flip_ties_at_any_world_size(backend, tmp_path):
    results = [run_ranks(world, fine_tunes, tmp_path / str(world), backend=backend)[0] for world in (1, 3)]
    for ours, theirs in zip(*results, strict=True):
        assert_equal(ours, theirs)


def other_ways_to_train():
    start = weights()
    offloaded = Run("fsdp", start, offload_policy=CPUOffloadPolicy(pin_memory=rank_device().type == "cuda"))
    expected = assert_starts_as_in_16_bits(offloaded, start, torch.bfloat16)

    by_hand = Run("fsdp", start)
    for _ in range(2):
        by_hand.model(torch.zeros((), device=rank_device())).backward()
        for param in by_hand.model.parameters():
            param.data.add_(param.grad, alpha=-1e-8)
            param.grad = None
    assert_equal(by_hand.masters(), expected)

    widened = {name: each.clone() for name, each in start.items()}
    widened["0.weight"][:, 300:] = weights(dtype=torch.float32)["0.weight"][:, 300:]
    run = Run("zero", widened)
    assert (run.step()["0.weight"] != run.step()["0.weight"]).float().mean() < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_offloaded_masters_updates_by_hand_and_partly_loaded_weights(backend):
    run_ranks(2, other_ways_to_train, backend=backend)


class Masters(SimpleNamespace):
    """As much of a unit as ties in FP8 need."""

    recipe, pieces, __hash__ = mx.SQUARE, dict, object.__hash__
    transposed = ()


def test_samples_do_not_keep_masters_that_have_left_the_device(device):
    masters = {name: each.to(device) for name, each in weights().items()}
    storages = [StorageWeakRef(each.untyped_storage()) for each in masters.values()]
    (starts := Starts([Masters(masters=masters.copy)])).sample()
    masters.clear()
    assert starts and all(storage.expired() for storage in storages)


def test_ties_are_found_in_a_new_storage_at_a_masters_old_address():
    master = torch.from_numpy(memory := weights(dtype=torch.float32)["0.weight"].numpy())
    (starts := Starts([Masters(masters=lambda: {"weight": master})])).prepare_now()
    samples.reallocate(master, memory, loaded := weights()["0.weight"])
    starts.prepare_now()
    assert not torch.equal(master, loaded) and torch.equal(master.bfloat16().float(), loaded)


def test_preparing_one_unit_samples_no_other_again(monkeypatch):
    units = [Masters(masters={"weight": weights()["0.weight"]}.copy) for _ in range(3)]
    (starts := Starts(units)).sample()
    expected = starts._joined
    monkeypatch.setattr(starts, "_joined", None)
    before = starts._latest.clone()
    starts.prepare_all()
    assert torch.equal(starts._latest, expected()) and not torch.equal(starts._latest, before)


def checkpoints_blocks_that_are_roots():
    (run := Run("fsdp", weights())).step()
    model = nn.Sequential(*(fully_shard(Drifting(*pair).to(rank_device()), mesh=mesh()) for pair in weights().items()))
    mx.enable_fsdp(model)
    loss = torch.zeros((), device=rank_device(), requires_grad=True)
    for block in model:
        loss = checkpoint(block, loss, use_reentrant=True)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-8).step()
    assert_equal(masters_of(model), run.masters())


def regularizes_the_masters():
    run = Run("fsdp", weights())
    penalty = sum(param.to_local().square().sum() for param in run.model.parameters())
    run.model(penalty).backward()


def mesh():
    return init_device_mesh(rank_device().type, (dist.get_world_size(),))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [checkpoints_blocks_that_are_roots, regularizes_the_masters])
def test_watching_for_ties_suits_other_training_loops(backend, case):
    run_ranks(1, case, backend=backend)


@pytest.mark.parametrize("recipe", RECIPES[:4], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moving_ties_keeps_the_bytes_and_the_values_of_every_16_bit_number(recipe, dtype):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    shuffled = numbers[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))].nan_to_num(0, 0, 0)
    for start in (numbers.view(-1, 32), numbers.view(-1, 256), shuffled.view(-1, 64)):
        move_off_ties(moved := start.clone(), start.view(-1).view(torch.int32).numpy(), recipe, list)
        assert (moved != start).sum() > 100
        oracle.assert_exact(mx.quantize(moved, recipe), start, recipe)
        oracle.assert_same_bits(moved.to(dtype), start.to(dtype))


@pytest.mark.parametrize("drift", [1e-6, 1e-5, 3e-5, 1e-4])
def test_the_cast_follows_a_drift_as_far_as_bf16_does_and_no_further_than_the_masters(drift):
    generator = torch.Generator().manual_seed(0)
    start, direction = (torch.randn(2048, 1024, generator=generator) for _ in range(2))
    start = (0.02 * start).bfloat16().float()
    move_off_ties(moved := start.clone(), start[0].view(torch.int32).numpy(), mx.SQUARE, list)
    ours = ((cast(moved + drift * direction) - cast(start)) * direction).mean() / drift
    in_bf16 = (((start + drift * direction).bfloat16() - start) * direction).mean() / drift
    assert 0.98 * in_bf16 < ours < 1.02


def test_the_documented_cure_for_a_shard_caster():
    master, recipe = weights()["0.weight"], mx.Recipe(("square",), round_through=torch.bfloat16)
    caster = mx.ShardCaster([mx.Shard(master.view(-1), master.shape)], recipe)
    before, is_large = cast(master), master.abs() > 1e-3
    master += 1e-8 * DIRECTIONS["0.weight"]
    caster.cast()
    assert torch.equal(caster.gather()[0].dequantize()[is_large], before[is_large])


def four_bits(weight):
    """E2M1 under one scale that is no power of two."""
    values, scale = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.abs().max() / 6
    return (values[(weight.abs()[..., None] / scale - values).abs().argmin(-1)] * scale).copysign(weight)


def starts_from_quantized_weights():
    results = []
    on_columns = {"shard_placement_fn": lambda param: Shard(2 if param.dim() == 3 else 0)}
    layouts = ("zero", {}), ("fsdp", {}), ("fsdp", on_columns)
    for quantized in (cast, four_bits):
        start = {name: quantized(each) for name, each in weights().items()}
        for kind, options in layouts:
            run = Run(kind, start, lr=2e-5, **options)
            run.handle.health()
            assert_equal(first := run.step(), {name: cast(each) for name, each in start.items()})
            assert 0.7 < run.handle.health().summary()["movement_mean"] < 1.3
            results.append(run.masters())
            assert 0.8 < movement(first, run.step(), 2e-5) < 1.2

    for kind in ("fsdp", "zero"):
        run = Run(kind, start, lr=2e-5)
        assert mx.spread_masters(run.source, seed=1) == list(start)
        run.step()
        assert not torch.equal(run.masters()["0.weight"], results[-1]["0.weight"])
        assert mx.spread_masters(run.source) == []
        with pytest.raises(TypeError, match="seed must be an integer"):
            mx.spread_masters(run.source, seed=0 if dist.get_rank() else "1")
    return results


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_start_just_trains_whatever_the_cut(backend):
    results = run_ranks(3, starts_from_quantized_weights, backend=backend)[0]
    for index, result in enumerate(results):
        assert_equal(result, results[index - index % 3])


@pytest.mark.parametrize("recipe", [mx.SQUARE, mx.NVFP4], ids=["MXFP8", "NVFP4"])
def test_weights_that_are_not_cast_or_not_trained_keep_their_values(recipe):
    start = cast(weights()["0.weight"], recipe)
    model = nn.Sequential(*(Drifting("0.weight", start) for _ in range(3)))
    model[2].requires_grad_(False)
    assert mx.spread_masters(model, recipe=recipe) == ["0.weight", "1.weight"]
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, recipe, exclude=["1"], lr=0)
    model(torch.zeros(())).backward()
    optimizer.step()
    assert [torch.equal(each, start) for each in optimizer.full_state_dict().values()] == [False, True, True]


@pytest.mark.parametrize("start", [torch.eye(64), torch.full((64, 64), 0.5), torch.zeros(64, 64)], ids=range(3))
def test_a_constant_start_is_not_taken_for_a_quantized_one(start):
    assert torch.equal(spread(start, mx.SQUARE), start)


@pytest.mark.parametrize("gradient", ["at once", "from a closure", "in a later step"])
@pytest.mark.parametrize("fused", [True, False], ids=["FusedAdamW", "cast_after_step"])
def test_the_optimizers_of_a_shard_caster_spread_what_they_step(fused, gradient):
    start = cast(weights()["0.weight"])
    master, frozen = nn.Parameter(start.clone().view(-1)), start.clone().view(-1)
    caster = mx.ShardCaster([mx.Shard(each, start.shape) for each in (master, frozen)], mx.SQUARE)
    options = {"lr": 2e-5, "weight_decay": 0}
    optimizer = mx.FusedAdamW([master], caster, **options) if fused else torch.optim.AdamW([master], **options)
    if not fused:
        mx.cast_after_step(optimizer, caster)

    def backward():
        master.grad = -DIRECTIONS["0.weight"].view(-1)

    if gradient == "in a later step":
        optimizer.step()
    optimizer.step(backward if gradient == "from a closure" else backward())
    assert 0.8 < movement({"0.weight": start}, {"0.weight": caster.gather()[0].dequantize()}, 2e-5) < 1.2
    assert torch.equal(frozen, start.view(-1))


def loads_into_a_shard_caster(fused, steps_first):
    """Only the last rank holds any of the weight that is loaded."""
    start, is_last = cast(weights()["0.weight"]), dist.get_rank() == dist.get_world_size() - 1
    generator = torch.Generator().manual_seed(0)
    sizes = start.numel() * is_last, start.numel() // dist.get_world_size()
    loaded, other = (nn.Parameter(torch.randn(size, generator=generator).to(rank_device())) for size in sizes)
    shards = [mx.Shard(loaded, start.shape), mx.Shard(other, start.shape, dist.get_rank() * len(other))]
    caster = mx.ShardCaster(shards, mx.SQUARE)
    params = [loaded, other]
    optimizer = mx.FusedAdamW(params, caster, lr=2e-5) if fused else torch.optim.AdamW(params, lr=2e-5)
    if not fused:
        mx.cast_after_step(optimizer, caster)
    if steps_first:
        optimizer.step()
    loaded.data.copy_(start.view(-1)[: len(loaded)])
    caster.cast()
    loaded.grad = -DIRECTIONS["0.weight"].view(-1)[: len(loaded)].to(loaded.device)
    optimizer.step()
    stepped = caster.gather()[0].dequantize().cpu()
    assert 0.8 < movement({"0.weight": start}, {"0.weight": stepped}, 2e-5) < 1.2

    before = loaded.detach().clone()
    loaded.grad = None
    caster.cast()
    optimizer.step()
    assert torch.equal(loaded, before)
    return stepped


def loads_before_and_after_a_step():
    for fused in (True, False):
        assert torch.equal(loads_into_a_shard_caster(fused, True), loads_into_a_shard_caster(fused, False))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shard_casters_masters_are_spread_if_they_are_loaded_after_a_step(backend):
    run_ranks(2, loads_before_and_after_a_step, backend=backend)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_spreading_keeps_the_bytes(device, recipe, dtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(100, 130, generator=generator) * torch.exp2(2 * torch.randn(100, 130, generator=generator) - 8)
    values[:32, :32], values[40, 40], values[70, 70] = 0, torch.nan, -0.0
    start = cast(values, recipe).to(dtype)
    oracle.assert_exact(mx.quantize(moved := spread(start.to(device), recipe), recipe), start, recipe)
    assert (moved.cpu().nan_to_num() != start.nan_to_num()).float().mean() > 0.6


def checks_health():
    start, results = weights(), []
    start["1.weight"][:, ::32, ::32] = 2.0**13  # the rest of each block is then near or under its smallest element
    layouts = [("zero", {}), ("fsdp", {})]
    if dist.get_world_size() == 4:
        mesh = init_device_mesh(rank_device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
        layouts.append(("fsdp", {"mesh": mesh, "shard_placement_fn": lambda param: Shard(param.dim() - 2)}))
    for kind, options in layouts:
        run = Run(kind, start, lr=2e-4, **options)
        first = run.handle.health()
        run.step()
        with torch.inference_mode():
            results.append((first, run.handle.health(), run.handle.health()))
    return results


@pytest.mark.parametrize("backend", BACKENDS)
def test_health_is_the_same_on_every_rank_and_for_every_cut(backend):
    results = [each for world in (1, 4) for rank in run_ranks(world, checks_health, backend=backend) for each in rank]
    assert all(each == results[0] for each in results)
    first, moved, still = results[0]
    start = weights()["0.weight"]
    sound, damaged = first.weights.values()
    assert sound.error == pytest.approx(float((cast(start) - start).norm() / start.norm()), rel=0.05)
    assert sound.flushed == 0 and 0.7 < damaged.flushed < 1
    assert sound.movement is None and still.weights["0.weight"].movement is None
    assert 0.85 < moved.weights["0.weight"].movement < 1.15
    assert moved.summary()["flushed_worst"] == moved.weights["1.weight"].flushed and len(first.summary()) == 4
    assert [line.split()[0] for line in str(moved).splitlines()] == ["weight", "0.weight", "1.weight", "mean"]


def test_health_judges_many_weights_a_few_at_a_time(monkeypatch):
    results = []
    for at_once in (2, 1):
        monkeypatch.setattr("mxshard.weights.health._JUDGED_AT_ONCE", at_once)
        model = nn.Sequential(*(Drifting(*pair) for pair in weights().items()))
        (optimizer := mx.ZeroOptimizer(model, torch.optim.SGD, lr=2e-4)).health()
        model(torch.zeros(())).backward()
        optimizer.step()
        results.append(optimizer.health())
    assert results[0] == results[1] and len(results[0].summary()) == 6


def test_health_of_a_small_weight_is_exact():
    model = nn.Sequential(nn.Linear(100, 70, bias=False))
    model[0].weight.data = cast(weights()["0.weight"][:70, :100])
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=1e-7)
    assert optimizer.health().weights == {"0.weight": (0, 0, None)}
    model[0].weight.sum().backward()
    optimizer.step()
    master = optimizer.full_state_dict()["0.weight"].double()
    error = ((cast(master) - master).norm() / master.norm()).item()
    assert optimizer.health().weights["0.weight"][:2] == (pytest.approx(error), 0)


@pytest.mark.parametrize("scales", [(2, 2), (32, 32)])
def test_a_model_that_is_still_quantized_is_refused(scales):
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.zeros(64, 64, dtype=torch.float8_e4m3fn), requires_grad=False)
    layer.weight_scale_inv = nn.Parameter(torch.ones(scales))
    with pytest.raises(ValueError, match=r"already quantized: 0\.weight .*dequantize=True"):
        mx.ZeroOptimizer(nn.Sequential(layer), torch.optim.SGD)
