"""Training on weights of four bits under FSDP2, and a frozen base in four bits."""

import oracle
import oracle_four_bits
import pytest
import samples
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from four_bit_models import build, decoded, inputs, output_under, partners
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16, masters_of, mlp, shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from traffic import Traffic

import mxshard as mx
from mxshard.weights.stored_planes import stored_plane


def by_rows(param):
    return Shard(int(param.dim() == 3))


def by_columns(param):
    return Shard(param.dim() - 1 if param.shape[-1] == 96 else 0)


def train_and_compare(recipe, dtype=torch.float32, **options):
    model = shard(build(), **options)
    handle, optimizer = mx.enable_fsdp(model, recipe), torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(2):
        masters, x = masters_of(model), inputs(step + dist.get_rank(), dtype)
        with Traffic() as traffic:
            (output := model(x)).float().square().mean().backward()
        assert torch.equal(output, output_under(masters | decoded(masters, recipe, dtype), x))
        optimizer.step()
        optimizer.zero_grad()
    return handle.report(), traffic


def trains():
    report, traffic = train_and_compare(mx.NVFP4, torch.bfloat16, mp_policy=BF16)
    assert str(report).startswith("Cast to NVFP4: 14") and set(report.formats.values()) == {"NVFP4"}
    if dist.get_world_size() > 1:
        assert [call.nbytes for call in traffic.of("allreduce")] == [report.exchange_bytes]
    train_and_compare(mx.NVFP4_SQUARE, shard_placement_fn=by_rows)
    train_and_compare(mx.NVFP4, shard_placement_fn=by_columns, reshard_after_forward=False)
    train_and_compare(mx.MXFP4, shard_placement_fn=by_columns)
    train_and_compare(samples.FOUR_BITS["mxfp4-square-floor"])
    train_and_compare(mx.NVFP4, offload_policy=CPUOffloadPolicy(pin_memory=rank_device().type == "cuda"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("world", [1, 3])
def test_the_model_trains_on_the_uncut_cast(world, backend):
    run_ranks(world, trains, backend=backend)


def follows_a_change_inside_a_pass():
    model = shard(build())
    mx.enable_fsdp(model, mx.NVFP4)
    master = model[1].q_proj.weight
    model[0].register_forward_hook(lambda *_: (master.data.mul_(4), None)[1])
    with pytest.warns(UserWarning, match="Masters were changed inside"):
        output = model(inputs())
    masters = masters_of(model)
    assert torch.equal(output, output_under(masters | decoded(masters, mx.NVFP4), inputs()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stale_global_scale_is_noticed(backend):
    run_ranks(2, follows_a_change_inside_a_pass, backend=backend)


def freezes(folder):
    originals = build().state_dict()
    for number, (frozen, recipe, options) in enumerate(
        [
            ("nvfp4", mx.NVFP4, {}),
            ("nvfp4", mx.NVFP4, {"shard_placement_fn": by_columns}),
            ("nvfp4", mx.NVFP4_SQUARE, {"shard_placement_fn": by_rows}),
            ("mxfp4", mx.MXFP4, {}),
        ]
    ):
        model = shard(build(frozen=True), **options)
        handle = mx.enable_fsdp(model, recipe if recipe is mx.NVFP4_SQUARE else mx.SQUARE, frozen=frozen)
        expected = originals | decoded(originals, recipe)
        (output := model(inputs())).sum().backward()
        assert torch.equal(output, output_under(expected, inputs()))
        for name, value in model.state_dict().items():
            oracle.assert_same_bits(value.full_tensor(), expected[name])
            if value.dim() > 1:
                stored = mx.MXTensor(**{recipe.planes[0]: stored_plane(value)})
                others = [originals[each] for each in partners(name, originals)]
                oracle_four_bits.assert_exact(stored, originals[name], recipe, others)
        staging = dist.new_group(backend="gloo")
        dcp.async_save(model.state_dict(), checkpoint_id=folder / str(number), process_group=staging).result()
        dcp.load(state := model.state_dict(), checkpoint_id=folder / str(number))
        model.load_state_dict(state)
        handle.remove()
        assert torch.equal(model(inputs()), output)

    # What is trained stays in MXFP8, and shares no global scale.
    model = shard(build(frozen=("q_proj", "v_proj", "experts")))
    report = mx.enable_fsdp(model, compute="auto", frozen="nvfp4").report()
    expected = {name: oracle.round_trip(originals[name], "square", mx.SQUARE, torch.float32) for name in report.cast}
    expected |= decoded({name: originals[name] for name in report.frozen}, mx.NVFP4)
    assert torch.equal(model(inputs()), output_under(originals | expected, inputs()))
    assert str(report).startswith("Cast to NVFP4: 6, and to MXFP8: 8") or "to MXFP8: 8, and to NVFP4: 6" in str(report)
    assert {report.decoded[name] for name in report.frozen} == {"it has four bits"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_base_holds_the_uncut_cast(backend, tmp_path):
    run_ranks(3, freezes, tmp_path, backend=backend)


def is_small():
    for frozen in ("nvfp4", "mxfp4"):
        model = shard(mlp((512, 1024)).to(rank_device(), torch.bfloat16).requires_grad_(False))
        report = mx.enable_fsdp(model, frozen=frozen).report()
        with Traffic() as traffic:
            model(torch.ones(1, 512, device=rank_device(), dtype=torch.bfloat16, requires_grad=True)).sum().backward()
        assert sum(call.nbytes for call in traffic.calls) == report.mxfp8_bytes <= 0.29 * report.bf16_bytes
        packet = model.state_dict()["0.0.weight"].to_local().codes.untyped_storage()
        assert packet.nbytes() <= 0.29 * sum(each.nbytes for each in model.parameters()) / dist.get_world_size()


def test_a_frozen_base_takes_under_three_tenths_of_bf16():
    run_ranks(2, is_small)


def refuses():
    model = shard(build())
    with pytest.raises(ValueError, match="products of NVFP4 weights are decoded"):
        mx.enable_fsdp(model, mx.NVFP4, compute="auto")
    with pytest.raises(ValueError, match='use frozen="mxfp4"'):
        mx.enable_fsdp(model, mx.MXFP4, frozen="mxfp8")
    with pytest.raises(ValueError, match=r"0.q_proj.weight and 0.k_proj.weight must share .* freeze both"):
        mx.enable_fsdp(shard(build(frozen=("k_proj",))), mx.NVFP4, frozen="nvfp4")
    model = build()
    shard(model[0])
    with pytest.raises(ValueError, match="one fully_shard call"):
        mx.enable_fsdp(fully_shard(model, mesh=model[0].gain.device_mesh), mx.NVFP4)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(parallelize_module(mlp((64, 128))[0], mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"])
    with pytest.raises(ValueError, match="tensor parallelism cuts a matrix"):
        mx.enable_fsdp(model, mx.NVFP4)
    assert len(mx.enable_fsdp(model, mx.MXFP4).report().cast) == 2


def test_what_is_not_supported_is_refused():
    run_ranks(2, refuses)
