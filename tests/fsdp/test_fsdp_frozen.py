"""frozen="mxfp8" under FSDP2, on real ranks."""

import io

import adapted
import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from adapted import FROZEN, assert_holds_the_cast, build, live_bytes, loss_of, train
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16, masters_of, mlp, shard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from traffic import Traffic

import mxshard as mx
from mxshard.compute import choice as compute
from mxshard.fsdp import passes
from mxshard.weights.stored_planes import stored_plane


def assert_same_as_masters(recipe=mx.SQUARE, products="decoded", dtype=torch.float32, wrap=lambda m: m, **options):
    compute.SHORTEST_SIDE = 32
    originals, losses = build(dtype=dtype).state_dict(), {}
    for frozen in ("masters", "mxfp8"):
        model = shard(wrap(build(dtype=dtype)), **options)
        report = mx.enable_fsdp(model, recipe, compute=products, frozen=frozen).report()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        losses[frozen] = train(model, optimizer, dtype)
    assert losses["mxfp8"] == losses["masters"]
    assert report.frozen == FROZEN and "held as bytes" in str(report) and bool(report.fp8) == (products == "fp8")
    assert_holds_the_cast(model, originals, recipe)
    state = masters_of(model)
    for name in FROZEN:
        oracle.assert_same_bits(state[name], oracle.round_trip(originals[name], *recipe.planes, recipe, dtype).cpu())


def experts_by_rows(param):
    return Shard(int(param.dim() == 3))


def trains_alike():
    assert_same_as_masters(mp_policy=BF16)  # the last rank holds none of the experts
    assert_same_as_masters(products="fp8", dtype=torch.bfloat16, shard_placement_fn=experts_by_rows)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bytes_are_the_uncut_cast_and_the_loss_is_that_of_masters(backend):
    run_ranks(3, trains_alike, backend=backend)


def other_set_ups():
    def compiled(model):
        model[0].compile(backend="aot_eager")
        return model

    assert_same_as_masters(mx.Recipe(("rowwise",), torch.float8_e5m2), reshard_after_forward=False)
    assert_same_as_masters(mx.Recipe(("colwise",), rounding="floor"), shard_placement_fn=experts_by_rows)
    assert_same_as_masters(wrap=compiled)
    for sides in ((2, 2), (4, 1)):
        assert_same_as_masters(mesh=init_device_mesh(rank_device().type, sides, mesh_dim_names=("replicate", "shard")))

    mesh = init_device_mesh(rank_device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    offload = CPUOffloadPolicy(pin_memory=rank_device().type == "cuda")
    for is_parallel, options in [
        (True, {}),
        (False, {"offload_policy": offload}),
        (False, {"shard_placement_fn": lambda param: Shard(int(param.shape[1] == 128))}),
    ]:
        originals, outputs = mlp((80, 128))[0].state_dict(), []
        for frozen in ("masters", "mxfp8"):
            model = mlp((80, 128))[0].to(rank_device()).requires_grad_(False)
            fully_shard(parallelize_module(model, mesh["tp"], plan if is_parallel else {}), mesh=mesh["dp"], **options)
            handle = mx.enable_fsdp(model, frozen=frozen)
            outputs.append(model(torch.ones(2, 80, device=rank_device())) * 1)
        assert torch.equal(*outputs)
        for name, value in model.state_dict().items():
            oracle.assert_exact(mx.MXTensor(square=stored_plane(value)), originals[name], mx.SQUARE)
        handle.remove()
        assert torch.equal(model(torch.ones(2, 80, device=rank_device())), outputs[0])


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.slow), BACKENDS[1]])
def test_other_recipes_meshes_and_placements(backend):
    run_ranks(4, other_set_ups, backend=backend)


def keeps_only_bytes():
    adapted.start_counting_bytes()
    model, bf16_bytes = adapted.wide_base()
    handle = mx.enable_fsdp(shard(model), frozen="mxfp8")
    x = torch.ones(1, device=rank_device(), dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, Traffic() as traffic:
        model(x).sum().backward()
    ranges = {event.name for event in profile.events()}
    assert "mxshard::decode" in ranges and "mxshard::cast" not in ranges and not traffic.of("allreduce")
    assert (
        sum(call.nbytes for call in traffic.of("allgather") if call.dtype == torch.uint8) == handle.report().mxfp8_bytes
    )
    del profile
    state = model.state_dict()  # it decodes nothing until it is read
    if x.is_cpu:  # a GPU also has the kernels' tables, which do not shrink with so small a model
        assert 0.5 <= live_bytes() / (bf16_bytes / dist.get_world_size()) <= 0.53
    packet = state["1.0.weight"].to_local().codes.untyped_storage()
    assert packet.nbytes() <= 0.53 * bf16_bytes / dist.get_world_size()


def enabled(seed=0):
    model = shard(build(seed))
    return model, mx.enable_fsdp(model, frozen="mxfp8")


def saves_and_loads(folder):
    model, handle = enabled()
    train(model, torch.optim.SGD(model.parameters(), lr=0.5), steps=1)
    loss, whole = loss_of(model).item(), StateDictOptions(full_state_dict=True)
    dcp.save(model.state_dict(), checkpoint_id=folder / "saved")
    staging_group = dist.new_group(backend="gloo")
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "staged", process_group=staging_group).result()
    torch.save(model.state_dict(), file := io.BytesIO())
    assert b"mxshard" not in file.getvalue()
    for load in (
        lambda fresh: dcp.load(fresh.state_dict(), checkpoint_id=folder / "saved"),
        lambda fresh: dcp.load(fresh.state_dict(), checkpoint_id=folder / "staged"),
        lambda fresh: fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False), assign=True),
        lambda fresh: set_model_state_dict(fresh, get_model_state_dict(model, options=whole), options=whole),
    ):
        load(fresh := enabled()[0])
        assert loss_of(fresh).item() == loss
        assert_holds_the_cast(fresh, build().state_dict())

    other = enabled(seed=1)[0]
    before, state = loss_of(other).item(), {key: value.clone() for key, value in other.state_dict().items()}
    state["0.lora_a.weight"].zero_()
    state["1.up.weight"].to_local().mul_(1 + dist.get_rank())
    with pytest.raises(ValueError, match=r"1.up.weight in state_dict is not .* first call remove"):
        other.load_state_dict(state)
    assert loss_of(other).item() == before
    with pytest.raises(dcp.CheckpointException, match="holds as MXFP8 bytes"):
        dcp.load(other.state_dict(), checkpoint_id=folder / "saved")

    weight = model[0].up.weight
    handle.remove()
    assert model[0].up.weight is weight and type(weight.to_local()) is torch.Tensor
    with torch.no_grad():  # FSDP2's own gather now sends the decoded values
        model[1].down.weight.zero_()
        fresh[1].down.weight.zero_()
    assert loss_of(model).item() == loss_of(fresh).item()
    mx.enable_fsdp(model, frozen="mxfp8")
    assert loss_of(model).item() == loss_of(fresh).item()


def refusals():
    for model, options, message in [
        (build(), {"frozen": True}, "frozen must be"),
        (build(), {"frozen": "mxfp8", "recipe": mx.Recipe()}, "keeps one plane"),
        (build(), {"frozen": ("masters", "mxfp8")[dist.get_rank()]}, "disagree on frozen"),
        (build().requires_grad_(dist.get_rank() == 1), {"frozen": "mxfp8"}, "has it frozen, rank 1 has it cast"),
        (build().to("meta"), {"frozen": "mxfp8"}, "is on the meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.enable_fsdp(shard(model), **options)
    with pytest.warns(UserWarning, match="no cast weight is frozen"):
        mx.enable_fsdp(shard(mlp((64, 64))), frozen="mxfp8")

    model = enabled()[0]
    with pytest.raises(ValueError, match="already on"):
        mx.enable_fsdp(model, frozen="mxfp8")
    with pytest.raises(RuntimeError, match="first call remove"):
        model[0].up.weight.data.to_local()[0, :2].zero_()
    model[1].up.weight.requires_grad_(dist.get_rank() == 1)
    with pytest.raises(ValueError, match=r"ranks \[1\] of the shard group unfroze") as raised:
        loss_of(model)
    assert ("1.up.weight cannot be unfrozen" in str(raised.value)) == (dist.get_rank() == 1)

    model = shard(build(dtype=torch.bfloat16))
    mx.enable_fsdp(model, frozen="mxfp8")
    with pytest.raises(ValueError, match="was moved, converted or replaced"):
        loss_of(model.float())

    # After its first passes a GPU's host learns of it late. No rank may reduce a gradient of its own meanwhile.
    passes._WAITING_DEVICES.clear()
    model = enabled()[0]
    train(model, optimizer := torch.optim.SGD(model.parameters()))
    model[0].up.weight.requires_grad_(dist.get_rank() == 1)
    with pytest.raises(ValueError, match="unfroze"):
        train(model, optimizer)


def life_cycle(folder):
    keeps_only_bytes()
    saves_and_loads(folder)
    refusals()


@pytest.mark.parametrize("backend", BACKENDS)
def test_memory_checkpoints_removal_and_refusals(backend, tmp_path):
    run_ranks(2, life_cycle, tmp_path, backend=backend)
