"""ZeroOptimizer on real ranks, against one process that quantizes with the oracle."""

import contextlib
import copy
import gc
import math
import random
import warnings
from pathlib import Path

import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from traffic import Traffic
from zero_support import wait_for_all_ranks

import mxshard as mx
from mxshard.zero.state.flat_slice import boxes

CAST = {"frozen.weight", "up.weight", "down.weight", "experts", "rare.weight", "never.weight"}


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.norm = nn.Embedding(50, 48), nn.LayerNorm(48)
        self.frozen = nn.Linear(48, 48).requires_grad_(False)
        self.up, self.down = nn.Linear(48, 70), nn.Linear(70, 48)
        self.experts, self.gain = nn.Parameter(torch.randn(3, 48, 48) / 8), nn.Parameter(torch.tensor(1.0))
        self.rare, self.never = nn.Linear(48, 48), nn.Linear(48, 48)
        self.head = nn.Linear(48, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.tensor(seed))

    def forward(self, seed, rare=False):
        tokens = torch.randint(50, (16,), generator=torch.Generator().manual_seed(seed)).to(self.calls.device)
        x = self.frozen(self.norm(self.embed(tokens)))
        x = x + checkpoint(lambda x: self.down(self.up(x).tanh()), x, use_reentrant=True)
        x = (x @ self.experts).mean(0) * self.gain
        return nn.functional.cross_entropy(self.head(self.rare(x) if rare else x).float(), tokens.roll(1))


def groups(model):
    params = list(model.parameters())
    return [{"params": [p for p in params if p.dim() > 1]}, {"params": [p for p in params if p.dim() < 2], "lr": 0.002}]


class OneProcess:
    """The same training without mxshard, on gradients that are handed to it."""

    def __init__(self, kind, dtype, recipe, **options):
        self.masters, self.dtype, self.recipe = Model(), dtype, recipe
        self.optimizer = kind(groups(self.masters), **options)

    def weights(self):
        return {
            name: oracle.round_trip(p, self.recipe.planes[0], self.recipe, self.dtype)
            if self.recipe and name in CAST
            else p.detach().to(self.dtype)
            for name, p in self.masters.named_parameters()
        }

    def backward(self, calls):
        """Adds one rank's gradients."""
        model = Model().to(self.dtype)
        model.load_state_dict(self.weights(), strict=False)
        for call in calls:
            model(*call).backward()
        for master, param in zip(self.masters.parameters(), model.parameters(), strict=True):
            if param.grad is not None:
                master.grad = param.grad.float() + (0 if master.grad is None else master.grad)


def assert_holds_the_cast_of_its_masters(model, optimizer, recipe=mx.SQUARE):
    masters, planes = optimizer.full_state_dict(), optimizer.planes()
    assert set(planes) == (CAST if recipe else set()) and model.head.weight is model.embed.weight
    for name, param in model.named_parameters():
        if name in planes:
            oracle.assert_exact(planes[name], masters[name], recipe)
            oracle.assert_same_bits(param, oracle.round_trip(masters[name], recipe.planes[0], recipe, param.dtype))
        else:
            oracle.assert_same_bits(param, masters[name].to(param.dtype))
    return masters


def matches_one_process():
    rank, world = dist.get_rank(), dist.get_world_size()
    rowwise = mx.Recipe(("rowwise",), torch.float8_e5m2)
    for kind, dtype, recipe, options in [
        (torch.optim.AdamW, torch.bfloat16, mx.SQUARE, {}),
        (torch.optim.AdamW, torch.float32, None, {"amsgrad": True}),
        (torch.optim.SGD, torch.float32, rowwise, {"momentum": 0.9}),
    ]:
        model, single = Model(seed=rank), OneProcess(kind, dtype, recipe, lr=0.01, **options)
        optimizer = mx.ZeroOptimizer(
            model, kind, recipe, params=groups(model), param_dtype=dtype, bucket_size=4000, lr=0.01, **options
        )
        assert optimizer.fused == (kind is torch.optim.AdamW and not options) and model.calls == 0
        schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (optimizer, single.optimizer)]
        for step in range(4):
            # Two ranks' gradients have one sum in any order, so the comparison can be exact. They take turns, the
            # others run no backward pass at all, and only one of them uses `rare`.
            calls = {(step + 1) % world: [(step, False), (step + 10, False)], step % world: [(step + 20, step == 1)]}
            for index, call in enumerate(calls.get(rank, [])):
                with optimizer.no_sync() if index + 1 < len(calls[rank]) else contextlib.nullcontext():
                    model(*call).backward()
            optimizer.step()
            model.zero_grad()

            for each in calls.values():
                single.backward(each)
            for master in single.masters.parameters():
                master.grad = None if master.grad is None else master.grad / world
            single.optimizer.step()
            single.optimizer.zero_grad()
            for schedule in schedules:
                schedule.step()
            masters = assert_holds_the_cast_of_its_masters(model, optimizer, recipe)
            for name, expected in single.masters.state_dict().items():
                assert torch.equal(masters[name], expected), (kind, step, name)


@pytest.mark.parametrize("world", [1, 3, *(pytest.param(world, marks=pytest.mark.slow) for world in (2, 4))])
def test_training_matches_one_process(world):
    run_ranks(world, matches_one_process)


def gradients_are_averaged_clipped_and_skipped():
    rank, world, device = dist.get_rank(), dist.get_world_size(), rank_device()
    model = Model().to(device)
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, bucket_size=4000, lr=1.0)
    twin = copy.deepcopy(model)
    for each in range(world):
        for seed in range(each + 1):
            (twin(10 * each + seed, each == 1) / world).backward()
    expected_norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5)

    model(99).backward()
    optimizer.zero_grad()
    before = optimizer.full_state_dict()
    for seed in range(rank + 1):
        model(10 * rank + seed, rank == 1).backward()
    dist.all_reduce(torch.ones(1, device=device))
    torch.testing.assert_close(optimizer.clip_grad_norm_(0.5), expected_norm.cpu())
    optimizer.step()
    after = optimizer.full_state_dict()
    for name, param in twin.named_parameters():
        torch.testing.assert_close(before[name] - after[name], (param * 0 if param.grad is None else param.grad).cpu())

    model = Model().to(device)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for poisoned in range(world):
        model(rank).backward()
        optimizer.step()
        before = assert_holds_the_cast_of_its_masters(model, optimizer)
        (model(rank) * (math.inf if rank == poisoned else 1)).backward()
        assert not optimizer.clip_grad_norm_(1.0).isfinite()
        with pytest.warns(UserWarning, match="skipped a step"):
            optimizer.step()
        assert optimizer.skipped_steps == poisoned + 1
        assert all(torch.equal(value, before[name]) for name, value in optimizer.full_state_dict().items())
    optimizer.skip_nonfinite = False
    (model(rank) * (math.nan if rank == 0 else 1)).backward()
    optimizer.step()
    assert model.up.weight.isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_are_averaged_clipped_and_skipped(backend):
    run_ranks(3, gradients_are_averaged_clipped_and_skipped, backend=backend)


def live_tensor_bytes():
    """The memory of every tensor that this process can still reach."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def memory_and_traffic():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(250, 250, bias=False) for _ in range(6))).bfloat16()
    model_alone = live_tensor_bytes()
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, bucket_size=100_000, keep_planes=True)
    x = torch.randn(2, 250).bfloat16().requires_grad_()
    model(x).sum().backward()  # the first step never overlaps
    optimizer.step()
    with Traffic() as traffic:
        hidden = model[:2](x)
        hidden.register_hook(lambda _: under_way.append(len(traffic.of("reduce_scatter"))))
        under_way = []
        middle = model[2:5](hidden)
        middle.register_hook(lambda _: wait_for_all_ranks("memory"))
        model[5](middle).sum().backward()
        optimizer.step()
        assert len(optimizer.planes()) == 6
    assert under_way == [2] and len(traffic.of("reduce_scatter")) == 3
    ((_, _, gathered),) = traffic.of("allgather")
    assert gathered == optimizer.report().mxfp8_bytes <= 0.52 * 2 * 6 * 250**2
    # Sharded: the master, gradient and two moments in FP32, and the packet. Whole: the planes that are kept.
    expected = 6 * 250**2 * (17 / dist.get_world_size() + 1)
    assert live_tensor_bytes() - model_alone == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_memory_falls_with_the_ranks_and_gathers_halve(world):
    run_ranks(world, memory_and_traffic)


def run_steps(folder, first, last, save_at, how="dcp"):
    model = Model(seed=first).to(rank_device())
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, params=groups(model), bucket_size=3000, lr=0.01)
    file = Path(folder, f"{dist.get_rank()}.pt")
    if first and how == "dcp":
        dcp.load({"optimizer": optimizer}, checkpoint_id=folder)
    elif first:
        optimizer.load_state_dict(torch.load(file))
    for step in range(first, last):
        if step == save_at:
            dcp.save({"optimizer": optimizer}, checkpoint_id=folder)
            torch.save(optimizer.state_dict(), file)
        # Only one rank has a gradient, and it undoes the averaging, so the result is the same on 1, 2 or 4 ranks.
        if dist.get_rank() == 0:
            (model(step, rare=step == 3) * dist.get_world_size()).backward()
        optimizer.step()
        model.calls += 1
        optimizer.param_groups[0]["lr"] *= 0.9
    return assert_holds_the_cast_of_its_masters(model, optimizer)


def assert_equal_states(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        assert torch.equal(value, theirs[name]), name


def interrupted_and_not(folder):
    straight = run_steps(folder, 0, 5, None)
    assert_equal_states(run_steps(folder, 0, 5, 2), straight)
    for how in ("dcp", "torch.save"):
        assert_equal_states(run_steps(folder, 2, 5, None, how), straight)
    return straight, run_steps(folder, 0, 2, None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_resuming_is_bit_exact(tmp_path, backend):
    straight, at_save = run_ranks(2, interrupted_and_not, tmp_path, backend=backend)[0]
    assert_equal_states(run_ranks(3, run_steps, tmp_path, 2, 2, None, backend=backend)[0], at_save)
    if backend == "gloo":
        assert_equal_states(run_ranks(4, run_steps, tmp_path, 2, 5, None)[0], straight)
    plain = Model(seed=5).state_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load({"optimizer": {"model": plain}}, checkpoint_id=tmp_path, no_dist=True)
    assert_equal_states(plain, at_save)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stored_version_1_checkpoint_loads():
    """Two ranks saved it after one step, with gradients of one, from the masters that `expected` starts from."""
    model = nn.Linear(33, 32)
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=9.0, momentum=0.9)
    dcp.load({"optimizer": optimizer}, checkpoint_id=Path(__file__).parents[1] / "data/zero-version-1")
    model(torch.ones(33)).sum().backward()
    optimizer.step()
    expected = {"weight": torch.arange(32 * 33.0).view(32, 33) / 7, "bias": torch.arange(32.0)}
    assert_equal_states(optimizer.full_state_dict(), {name: x - 0.5 - 0.75 for name, x in expected.items()})


class CountsInItsGroups(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected call of")
def test_state_that_a_scheduler_turns_on_or_that_lives_in_the_groups_is_saved(tmp_path):
    def build():
        optimizer = mx.ZeroOptimizer(model := Model(), CountsInItsGroups, lr=0.1)
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)  # sets a momentum
        return model, optimizer

    runs = [build(), build()]
    runs[0][0](0).backward()
    runs[0][1].step()
    dcp.save({"optimizer": runs[0][1]}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": runs[1][1]}, checkpoint_id=tmp_path)
    for model, optimizer in runs:
        model(1).backward()
        optimizer.step()
        assert optimizer.param_groups[0]["count"] == 2
    assert_equal_states(*(optimizer.full_state_dict() for _, optimizer in runs))


def saved_in_the_background(folder):
    optimizer = mx.ZeroOptimizer(model := Model(), torch.optim.AdamW)
    before = optimizer.full_state_dict()
    saving = dcp.async_save({"optimizer": optimizer}, checkpoint_id=folder, process_group=dist.new_group())
    model(0).backward()
    optimizer.step()
    saving.result()
    dcp.load({"optimizer": optimizer}, checkpoint_id=folder)
    assert_equal_states(optimizer.full_state_dict(), before)
    assert not optimizer.state


def test_async_save(tmp_path):
    run_ranks(2, saved_in_the_background, tmp_path)


def test_boxes_cover_a_flat_range_in_order():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        start, stop = sorted(rng.randint(0, math.prod(shape)) for _ in range(2))
        index = torch.arange(math.prod(shape)).view(shape)
        parts = [index[tuple(slice(o, o + n) for o, n in zip(*box, strict=True))] for box in boxes(shape, start, stop)]
        assert [i for part in parts for i in part.flatten().tolist()] == list(range(start, stop))


def refusals():
    rank, model = dist.get_rank(), Model()
    untouched = copy.deepcopy(model.state_dict())
    for change, error, message in [
        ({"optimizer_class": torch.optim.Muon}, ValueError, "Muon orthogonalises whole matrices"),
        ({"optimizer_class": torch.optim.Adafactor}, ValueError, "Adafactor factors"),
        ({"optimizer_class": torch.optim.LBFGS}, ValueError, "LBFGS searches"),
        ({"optimizer_class": torch.optim.SGD(model.parameters())}, TypeError, "not an instance"),
        ({"lr": -1}, ValueError, "learning rate"),
        ({"learning_rate": 1}, TypeError, "learning_rate"),
        ({"select": lambda *_: False}, ValueError, "no weight is selected"),
        ({"select": lambda name, _: name == "experts"}, ValueError, "disagree"),
        ({"recipe": None}, ValueError, "disagree"),
        ({"params": [nn.Parameter(torch.ones(3))]}, ValueError, "not a floating-point parameter of model"),
        ({"params": model.frozen.parameters()}, ValueError, "no parameter requires"),
        ({"param_dtype": torch.int8}, TypeError, "param_dtype"),
        ({"model": Model().to("meta")}, ValueError, "device meta"),
    ]:
        with pytest.raises(error, match=message):
            mx.ZeroOptimizer(**{"model": model, "optimizer_class": torch.optim.AdamW} | (change if rank else {}))
    assert_equal_states(model.state_dict(), untouched)

    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW)
    model.load_state_dict(copy.deepcopy(model).state_dict())
    optimizer.step()
    if rank:
        model.load_state_dict(Model(seed=1).state_dict())
    with pytest.raises(ValueError, match="changed outside ZeroOptimizer"):
        optimizer.step()
    optimizer.load_full_state_dict(Model(seed=1).state_dict())
    optimizer.step()
    assert_equal_states(assert_holds_the_cast_of_its_masters(model, optimizer), Model(seed=1).state_dict())
    assert bool(optimizer.full_state_dict(rank0_only=True)) == (rank == 0)

    state = optimizer.state_dict()
    for call, message in [
        (lambda: optimizer.load_state_dict(state | {"version": 1 + rank}), "has version 2"),
        (lambda: optimizer.load_state_dict({"state": {}, "param_groups": []}), "plain torch optimizer"),
        (lambda: optimizer.load_state_dict(state | {"model": {}}), "lacks this rank's piece"),
        (lambda: optimizer.load_state_dict(state | {"param_groups": ()}), "other parameter groups"),
        (lambda: optimizer.load_full_state_dict({}), "has no"),
        (lambda: optimizer.add_param_group({"params": []}), "buckets are fixed"),
        (lambda: model.frozen.requires_grad_() and optimizer.step(), "was frozen"),
        (lambda: mx.ZeroOptimizer(model, torch.optim.SGD) and optimizer.step(), "replaced by a newer one"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_refusals_reach_every_rank():
    run_ranks(2, refusals)


def test_without_a_process_group(device):
    model = Model().to(device)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, lr=0.01)
    first = optimizer.step(lambda: (loss := model(0), loss.backward())[0])
    assert_holds_the_cast_of_its_masters(model, optimizer)
    assert model(0) < first
    optimizer.remove()
    model(0).backward()
    assert model.up.weight.grad is not None
