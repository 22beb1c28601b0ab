"""The entries of an export against the oracle, however the model is sharded."""

import copy
import errno
import json
import os
import random
import shutil
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from exported import SLOW_ON_GLOO, assert_same_entries, expected_entries, read_folder
from ranks import BACKENDS, rank_device, run_ranks
from samples import random_recipe, weight
from sharding import BF16, shard
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from traffic import Traffic

import mxshard as mx
from mxshard.compute import choice as compute
from mxshard.exporting import exporter, folder_writer
from mxshard.runtime import dispatch

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")

UPS, DOWNS = ({f"blocks.{index}.{part}.weight" for index in range(2)} for part in ("up", "down"))
FLOOR = mx.Recipe(("rowwise", "colwise"), rounding="floor")


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(96), nn.Linear(96, hidden), nn.Linear(hidden, 96, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, hidden=160):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(3, 96), nn.Sequential(Block(hidden), Block(hidden))
        self.register_buffer("count", torch.tensor(7))
        self.register_buffer("cache", torch.ones(3), persistent=False)

    def forward(self, tokens):
        return self.blocks(self.embed(tokens)).float().square().mean()


def step(model, optimizer):
    loss = model(torch.tensor([dist.get_rank() % 3, 1] * 16, device=rank_device()))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def streamed(source, **options):
    stream = mx.export_weights(source, **options)
    entries = dict(stream)
    assert {tensor.device for tensor in entries.values()} == {
        rank_device() if dist.is_initialized() else torch.device("cpu")
    }
    assert sum(tensor.nbytes for tensor in entries.values()) == stream.report.total_bytes
    return entries


def sharded_masters(model):
    state = {name: x.to(rank_device()) for name, x in model.state_dict().items()}
    return {name: (x.full_tensor() if hasattr(x, "full_tensor") else x).cpu() for name, x in state.items()}


def training_under_fsdp(folder):
    """It follows the selection and the recipe, and training goes on as if there had been no export."""
    losses = []
    for exports in (False, True):
        model = shard(Model(), mp_policy=BF16)
        mx.enable_fsdp(model, FLOOR, exclude="blocks.1.up")
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        losses.append([])
        for _ in range(2):
            losses[-1].append(step(model, optimizer))
            if exports:
                entries = streamed(model, bucket_size=35_000)
                for _ in mx.export_weights(model, bucket_size=35_000):  # a forward pass is no change of the weights
                    with torch.no_grad():
                        model(torch.tensor([0], device=rank_device()))
    assert losses[0] == losses[1]
    masters, cast = sharded_masters(model), UPS - {"blocks.1.up.weight"} | DOWNS
    assert_same_entries(entries, expected_entries(masters, cast, recipe=FLOOR))
    with torch.no_grad():
        model(torch.tensor([0], device=rank_device()))
    model.blocks[0].unshard()  # its modules now hold gathered copies
    mx.export(model, folder / "fsdp", exclude="blocks.0.down", file_size=20_000)
    cast.remove("blocks.0.down.weight")
    assert_same_entries(read_folder(folder / "fsdp"), expected_entries(masters, cast, recipe=FLOOR))
    with pytest.raises(ValueError, match="but source trains with"):
        mx.export_weights(model, recipe=mx.SQUARE)


def training_under_zero(folder):
    model = Model().to(rank_device())
    model.blocks[0].up.requires_grad_(False)
    options = {"param_dtype": torch.bfloat16, "bucket_size": 20_000, "exclude": "blocks.1.down", "lr": 0.05}
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, **options)
    for _ in range(2):
        step(model, optimizer)
        expected = expected_entries(optimizer.full_state_dict(), UPS | {"blocks.0.down.weight"})
        assert_same_entries(streamed(optimizer, bucket_size=16_000), expected)
    mx.export(optimizer, folder / "zero")
    assert_same_entries(read_folder(folder / "zero"), expected)
    assert_same_entries(streamed(model), expected)
    stream = mx.export_weights(optimizer)
    step(model, optimizer)
    with pytest.raises(RuntimeError, match="the optimizer has stepped"):
        next(stream)
    with torch.no_grad():
        model.blocks[0].down.weight.add_(dist.get_rank())
    with pytest.raises(ValueError, match="was changed outside ZeroOptimizer"):
        mx.export_weights(optimizer)


def other_layouts():
    device, mesh = rank_device(), init_device_mesh(rank_device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    expected = expected_entries(Model().state_dict(), UPS | DOWNS)
    assert_same_entries(streamed(shard(Model(), mesh)), expected)
    assert_same_entries(streamed(shard(Model(), shard_placement_fn=lambda p: Shard(p.dim() - 1))), expected)
    assert_same_entries(streamed(shard(Model(), offload_policy=CPUOffloadPolicy(pin_memory=False))), expected)
    wrapped = Model().to(device)
    wrapped.blocks[0] = torch.compile(checkpoint_wrapper(wrapped.blocks[0]))
    assert_same_entries(streamed(torch.compile(nn.parallel.DistributedDataParallel(wrapped))), expected)
    for hidden in (73, 160, 128):  # enable_fsdp takes only 128, whose halves split no block
        model = Model(hidden).to(device)
        expected = expected_entries(Model(hidden).state_dict(), UPS if hidden % 32 else UPS | DOWNS, DOWNS)
        for block in model.blocks:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        shard(model, mesh["dp"])
        if hidden == 128:
            mx.enable_fsdp(model)
        assert_same_entries(streamed(model), expected)
    model = Model()
    fully_shard(model.embed, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
    expected = expected_entries(Model().state_dict(), UPS | DOWNS, fp32={"embed.weight"})
    assert_same_entries(streamed(shard(model, mesh, mp_policy=BF16)), expected)


def only_bytes_travel_a_bucket_at_a_time():
    model = shard(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))))
    stream = mx.export_weights(model, bucket_size=512**2)
    with Traffic() as traffic:
        next(stream)
        assert len(traffic.calls) == 2  # the bucket that is being read, and the next
        assert len(list(stream)) == 7 and len(traffic.calls) == 4
    assert all(gather.dtype == torch.uint8 and gather.nbytes < 1.01 * 512**2 for gather in traffic.calls)


def random_layouts(seed, cases):
    rng, device = random.Random(seed), rank_device()
    meshes = [init_device_mesh(device.type, shape) for shape in [(4,), (2, 2)]]
    for case in range(cases):
        mesh, recipe, model, masters = rng.choice(meshes), random_recipe(rng), nn.ModuleDict(), {}
        for name in "abc":
            shape = (
                *[rng.randint(1, 5)] * (name == "c"),
                rng.randint(1, 100),
                rng.choice([32, 96, rng.randint(1, 99)]),
            )
            master = masters[f"{name}.weight"] = weight(shape, seed=case)
            placements = [rng.choice([Replicate(), *map(Shard, range(len(shape)))]) for _ in range(mesh.ndim)]
            model[name] = nn.Linear(1, 1, bias=False)
            model[name].weight = nn.Parameter(
                distribute_tensor(master.to(device), mesh, placements, src_data_rank=None)
            )
        fits = recipe.element == torch.float8_e4m3fn and recipe.planes[0] != "colwise"
        mxfp8 = {name for name, master in masters.items() if fits and master.shape[-1] % 32 == 0}
        entries = streamed(model, select=lambda *_: True, recipe=recipe, bucket_size=rng.choice([1, 10**6]))
        assert_same_entries(entries, expected_entries(masters, mxfp8, masters, recipe))


def training_and_random_layouts(folder):
    warnings.simplefilter("ignore")
    training_under_fsdp(folder)
    training_under_zero(folder)
    only_bytes_travel_a_bucket_at_a_time()
    random_layouts(seed=0, cases=4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sharded_models_export_the_uncut_cast(backend, tmp_path):
    run_ranks(4, training_and_random_layouts, tmp_path, backend=backend)


def more_layouts():
    warnings.simplefilter("ignore")
    other_layouts()
    random_layouts(seed=1, cases=16)


@pytest.mark.parametrize("backend", SLOW_ON_GLOO)
def test_hybrid_and_tensor_parallel_layouts_offloading_and_wrappers(backend):
    run_ranks(4, more_layouts, backend=backend)


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def failures_on_one_rank(folder):
    rank, model = dist.get_rank(), shard(Model())
    with pytest.raises(ValueError, match=r"ranks disagree on blocks\.0\.up\.weight"):
        mx.export_weights(model, exclude=["blocks.0"][:rank])
    with pytest.raises(ValueError, match="ranks disagree on folder"):
        mx.export(model, folder / str(rank))
    with pytest.raises(TypeError, match="on rank 1: folder must be a path"):
        mx.export(model, None if rank else folder / "out")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=r"on rank 0: .*No space left"):
        patch.setattr(folder_writer, "save_file", fill_the_disk)
        mx.export(model, folder / "out", file_size=1, bucket_size=1)

    for entries_read in (0, 3):
        stream = mx.export_weights(model, bucket_size=1)
        if rank:
            assert len([next(stream) for _ in range(entries_read)]) == entries_read
            del stream
        else:
            with pytest.raises(RuntimeError, match="rank 1 has stopped reading it"):
                list(stream)
    optimizer = mx.ZeroOptimizer(Model().to(rank_device()), torch.optim.SGD)
    for source in (model, optimizer):
        state, stream = copy.deepcopy(source.state_dict()), mx.export_weights(source, bucket_size=1)
        next(stream)
        source.load_state_dict(state)
        with pytest.raises(RuntimeError, match="weights were loaded or swapped"):
            list(stream)
    for _ in mx.export_weights(model, bucket_size=1):
        break
    assert_same_entries(streamed(model), expected_entries(Model().state_dict(), UPS | DOWNS))

    alone = [dist.new_group([each]) for each in range(2)][rank]
    assert len(streamed(Model().to(rank_device()), group=alone)) == 14
    with pytest.raises(ValueError, match=f"group lacks rank {1 - rank}"):
        mx.export_weights(model, group=alone)
    assert "transformers" not in sys.modules


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_raise_together_and_can_go_on(backend, tmp_path):
    run_ranks(2, failures_on_one_rank, tmp_path, backend=backend)
    assert not os.listdir(tmp_path)


def training_with_fp8_products():
    compute.SHORTEST_SIDE = 32
    sharded, whole = shard(Model(), mp_policy=BF16), Model().to(rank_device())
    assert mx.enable_fsdp(sharded, compute="fp8").report().fp8
    step(sharded, torch.optim.SGD(sharded.parameters(), lr=0.1))
    assert_same_entries(streamed(sharded), expected_entries(sharded_masters(sharded), UPS | DOWNS))
    optimizer = mx.ZeroOptimizer(whole, torch.optim.SGD, compute="fp8", param_dtype=torch.bfloat16, lr=0.1)
    step(whole, optimizer)
    assert_same_entries(streamed(optimizer), expected_entries(optimizer.full_state_dict(), UPS | DOWNS))


@pytest.mark.parametrize("backend", SLOW_ON_GLOO)
def test_a_model_that_multiplies_in_fp8(backend):
    run_ranks(2, training_with_fp8_products, backend=backend)


def sharded_cast_on_kernels():
    dispatch.TRITON_DEVICES = {"cpu"}
    expected = expected_entries(Model().state_dict(), UPS | DOWNS)
    assert_same_entries(streamed(shard(Model())), expected)
    assert_same_entries(streamed(shard(Model(), shard_placement_fn=lambda p: Shard(p.dim() - 1))), expected)
    assert_same_entries(streamed(mx.ZeroOptimizer(Model(), torch.optim.SGD), bucket_size=1), expected)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the NCCL tests run the kernels")
def test_the_kernels_under_the_interpreter():
    run_ranks(2, sharded_cast_on_kernels)


def test_what_the_layout_cannot_hold_is_decoded_and_reported(tmp_path):
    sides = {"short": (40, 64), "ragged": (64, 40), "a": (32, 32), "b": (32, 32)}
    sides |= dict.fromkeys(["q_proj", "k_proj", "v_proj"], (32, 32))
    model = nn.ModuleDict({name: nn.Linear(cols, rows, bias=False) for name, (rows, cols) in sides.items()})
    model.b.weight, model.stack = model.a.weight, nn.Parameter(weight((2, 32, 32)))
    with pytest.warns(UserWarning) as caught:
        report = mx.export(model, tmp_path / "out", exclude="k_proj", dynamic_activations=True)
    reasons = {"ragged.weight": "multiple of 32", "a.weight": "tied", "stack": "linear layer"}
    reasons |= dict.fromkeys(["q_proj.weight", "v_proj.weight"], "engines fuse it")
    assert report.decoded.keys() == reasons.keys() and all(reasons[name] in report.decoded[name] for name in reasons)
    assert len(caught) == 4 and "1 weights as MXFP8, 5 decoded" in str(report)
    expected = expected_entries(model.state_dict(), {"short.weight"}, {*reasons, "b.weight"})
    assert_same_entries(read_folder(tmp_path / "out"), expected)
    weights = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
    weights |= {"dynamic": False, "scale_dtype": "torch.uint8"}
    group = {"targets": ["Linear"], "format": "mxfp8-quantized", "weights": weights}
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"] == {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized",
        "quantization_status": "compressed",
        "ignore": list(sides)[1:],
        "config_groups": {"group_0": group | {"input_activations": weights | {"dynamic": True}}},
    }


def test_fp32_parts_of_a_bf16_model_stay_and_entries_are_copies():
    model = Model().bfloat16()
    model.blocks[0].norm.float()
    expected = copy.deepcopy(expected_entries(model.state_dict(), UPS | DOWNS, fp32={"blocks.0.norm.weight"}))
    entries = streamed(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same_entries(entries, expected)


def test_only_an_earlier_export_is_replaced_and_only_on_request(tmp_path, monkeypatch):
    folder, model = tmp_path / "runs" / "out", Model()
    mx.export(model, folder, file_size=1)
    assert len(list(folder.glob("model-000??-of-00010.safetensors"))) == 10
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    with pytest.raises(FileExistsError, match="pass overwrite=True"):
        mx.export(model, folder)
    with pytest.raises(FileExistsError, match="is not an earlier export"):
        mx.export(model, folder.parent, overwrite=True)
    with pytest.raises(FileExistsError, match="is a file"):
        mx.export(model, folder / "config.json", overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(folder_writer, "save_file", fill_the_disk)
        mx.export(model, folder, exclude="*.up", overwrite=True)
    assert_same_entries(read_folder(folder), expected_entries(model.state_dict(), UPS | DOWNS))
    mx.export(model, folder, exclude="*.up", overwrite=True)
    assert_same_entries(read_folder(folder), expected_entries(model.state_dict(), DOWNS))
    assert os.listdir(folder.parent) == ["out"]


@pytest.mark.parametrize(
    "name",
    ["last.pth.tar", "state-00001-of-00002.safetensors", "model.safetensors", "1_run/model-00001-of-00002.safetensors"],
)
def test_an_export_is_not_replaced_while_it_holds_a_checkpoint(tmp_path, name):
    mx.export(Model(), folder := tmp_path / "out")
    (added := folder / name).parent.mkdir(exist_ok=True)
    for path in (added, folder / "tokenizer.json", folder / "._wrapper.safetensors"):
        path.write_text("saved")
    with pytest.raises(FileExistsError, match=f"would delete {added}"):
        mx.export(Model(), folder, exclude="*.up", overwrite=True)
    assert added.read_text() == "saved"
    added.unlink()
    mx.export(Model(), folder, exclude="*.up", overwrite=True)
    assert_same_entries(read_folder(folder), expected_entries(Model().state_dict(), DOWNS))


def test_a_folder_keeps_its_mode_and_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "private").mkdir(0o700)
    for overwrite in (False, True):
        mx.export(Model(), "~/private", overwrite=overwrite)
        assert (tmp_path / "private").stat().st_mode & 0o777 == 0o700 and read_folder(tmp_path / "private")


def die_between_the_renames(folder):
    rename = Path.rename
    Path.rename = lambda path, to: os.kill(os.getpid(), signal.SIGKILL) if to == folder else rename(path, to)
    alone = [dist.new_group([each]) for each in range(2)][dist.get_rank()]
    if dist.get_rank():
        mx.export(Model(), folder, exclude="*.up", overwrite=True, group=alone)
    else:
        with pytest.raises(RuntimeError):
            dist.barrier()


def test_a_kill_during_an_overwrite_leaves_the_earlier_export_outside_the_draft(tmp_path):
    mx.export(Model(), tmp_path / "out")
    run_ranks(2, die_between_the_renames, tmp_path / "out", dying=[1])
    (draft,) = tmp_path.glob(".*.partial")
    shutil.rmtree(draft)
    (earlier,) = tmp_path.iterdir()
    assert_same_entries(read_folder(earlier), expected_entries(Model().state_dict(), UPS | DOWNS))


def swap_values(model):
    for param in model.parameters():
        param.data = param.data + 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict({name: x + 1 for name, x in model.state_dict().items()}),
        lambda model: model.blocks[1].down.weight.data.mul_(2),
        swap_values,
    ],
)
def test_a_stream_does_not_mix_old_and_new_weights(change):
    stream = mx.export_weights(model := Model(), bucket_size=1)
    next(stream)
    change(model)
    with pytest.raises(RuntimeError, match="weights were loaded or swapped"):
        list(stream)


@pytest.mark.parametrize(
    "names",
    [
        *("query key value", "in_proj_qkv in_proj_z", "in_proj_b in_proj_a", "wq wk wv", "wk weights_proj"),
        *("q_proj k_proj v_proj g_proj", "q_proj f_a_proj b_proj", "wq_a wkv", "q_a_proj kv_proj", "wkv wgate"),
    ],
)
def test_the_partners_of_an_excluded_layer_are_decoded(names):
    *partners, excluded = names.split()
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in (*partners, excluded, "dense")})
    report = mx.export_weights(model, exclude=excluded).report
    assert report.mxfp8 == ("dense.weight",) and report.decoded.keys() == {f"{name}.weight" for name in partners}


def test_a_long_export_shows_progress(tmp_path, monkeypatch, capsys):
    mx.export(Model(), tmp_path / "short")
    assert not capsys.readouterr().err
    monkeypatch.setattr(exporter, "_QUIET_SECONDS", 0)
    mx.export(Model(), tmp_path / "long", bucket_size=1)
    assert "0/10" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": {}}, "source must be a torch.nn.Module"),
        ({"source": nn.ReLU()}, "source has no parameters"),
        ({"source": nn.Linear(32, 32, device="meta")}, "weight is on the meta device"),
        ({"source": nn.Linear(32, 32).to(torch.float8_e4m3fn)}, "already quantized"),
        ({"exclude": "nothing"}, "matches no weight"),
        ({"select": lambda *_: True}, "not a matrix"),
        ({"recipe": "square"}, "recipe must be"),
        ({"format": "fp8"}, "format must be one of 'compressed-tensors', 'fp8-block', 'mxfp8'"),
        ({"folder": "s3://bucket/x"}, "folder s3://bucket/x is not a local path"),
        ({"experts": "fp8"}, "experts must be"),
        ({"experts": "mxfp8", "format": "nvfp4"}, "experts must be 'decoded', 'nvfp4' or None"),
        ({"recipe": mx.NVFP4}, 'use format="nvfp4"'),
        ({"recipe": mx.MXFP4, "format": "nvfp4"}, 'use format="mxfp4"'),
        ({"dynamic_activations": True, "format": "nvfp4"}, "from a calibration"),
        ({"dynamic_activations": "no"}, "dynamic_activations must be"),
        ({"overwrite": "no"}, "overwrite must be"),
        ({"tokenizer": "gpt2"}, "tokenizer must have save_pretrained"),
        ({"bucket_size": 0}, "bucket_size must be"),
        ({"file_size": "5GB"}, "file_size must be"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.export(**{"source": Model(), "folder": tmp_path / "new" / "out"} | options)
    assert not os.listdir(tmp_path)


def parts_of_a_model():
    model = fully_shard(Model(), mesh=init_device_mesh(rank_device().type, (2,)), mp_policy=BF16)
    mx.enable_fsdp(model, FLOOR, exclude="blocks.0.up")
    expected = expected_entries(Model().blocks[0].state_dict(), {"down.weight"}, recipe=FLOOR)
    assert_same_entries(streamed(model.blocks[0]), expected)
    del model.blocks[1].up  # as when adapters are merged
    assert "blocks.1.down.weight_scale" in streamed(model)

    model = Model().to(rank_device())
    model.blocks[0].requires_grad_(False)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, mx.Recipe(("colwise",)), frozen="mxfp8")
    with pytest.warns(UserWarning, match="stored decoded"):
        assert "up.weight_scale" not in streamed(model.blocks[0])
    optimizer.remove()
    assert "up.weight_scale" in streamed(model.blocks[0])


def test_a_part_of_a_model_follows_its_training():
    run_ranks(2, parts_of_a_model)


def frozen_weights():
    """A second cast of the decoded values would give other scales than the oracle's cast of the originals."""
    compute.SHORTEST_SIDE = 32
    for is_zero, frozen, products in [(0, "mxfp8", "decoded"), (1, "mxfp8", "fp8"), (1, "masters", "decoded")]:
        model = Model().to(rank_device())
        model.blocks[0].up.weight.data[:32, :32].clamp_(-0.01, 0.01)[0, 0] = 0.22
        model.blocks[0].bfloat16().requires_grad_(False)
        model.blocks[1].requires_grad_(frozen == "masters")
        masters, options = copy.deepcopy(model).cpu().state_dict(), {"frozen": frozen, "compute": products}
        if is_zero:
            source = mx.ZeroOptimizer(model, torch.optim.AdamW, param_dtype=torch.bfloat16, **options)
        else:
            mx.enable_fsdp(source := shard(model, mp_policy=BF16), **options)
        for _ in range(2):
            assert_same_entries(entries := streamed(source), expected_entries(masters, UPS | DOWNS))
            for name in UPS:
                entries[name].view(torch.uint8).zero_()


@pytest.mark.parametrize("backend", BACKENDS)
def test_frozen_weights_come_out_as_they_are_held(backend):
    run_ranks(2, frozen_weights, backend=backend)
