"""A NaN or an Inf is never published: by an export, a stream or the checkpoint cast."""

import math

import pytest
import torch
import torch.distributed as dist
from exported import FORMATS, FOUR_BITS, read_folder, small_model
from programs import forked
from ranks import BACKENDS, rank_device, run_ranks
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mxshard as mx
from mxshard.storage.quantized_file import load_quantized

CAST = "mxshard.cast_checkpoint"


def two_layers(faulty=None, value=math.nan):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    if faulty:
        model.state_dict()[faulty].view(-1)[-1] = value
    return model


def files_under(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", [*FORMATS, *FOUR_BITS])
@pytest.mark.parametrize(
    ("name", "value"),
    [("1.weight", math.nan), ("1.weight", -math.inf), ("1.bias", math.nan), ("1.bias", math.inf), ("mask", math.nan)],
)
def test_the_earlier_folder_stays_and_no_stream_starts(name, value, format, tmp_path):
    mx.export(two_layers(), tmp_path / "out", format=format)
    assert read_folder(tmp_path / "out")["mask"].tolist() == [0, -math.inf]
    before = files_under(tmp_path)
    with pytest.raises(ValueError, match=f"NaN or Inf in 1 of the weights: {name}"):
        mx.export(two_layers(name, value), tmp_path / "out", format=format, overwrite=True)
    assert files_under(tmp_path) == before
    with pytest.raises(ValueError, match=f"NaN or Inf in 1 of the weights: {name}"):
        mx.export_weights(two_layers(name, value), format=format)


@pytest.mark.parametrize("name", ["1.weight", "1.bias"])
def test_a_value_that_overflows_as_it_is_stored_is_refused(name, tmp_path):
    model = two_layers(name, torch.finfo(torch.float32).max)
    recipe = mx.Recipe(("square",), round_through=torch.float16)
    with pytest.raises(ValueError, match=f"NaN or Inf in 1 of the weights: {name}"):
        mx.export(model, tmp_path / "out", recipe=recipe)
    assert not files_under(tmp_path)
    with pytest.raises(ValueError, match=f"NaN or Inf in 1 of the weights: {name}"):
        next(mx.export_weights(model, recipe=recipe))


def test_a_nan_in_an_adapter_is_refused():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(two_layers(), peft.LoraConfig(target_modules=["1"]))
    model.get_base_model()[1].lora_A.default.weight.data[0, 0] = math.nan
    with pytest.raises(ValueError, match=r"NaN or Inf in 1 of the weights: lora_A .* of 1\.weight"):
        mx.export_weights(model)


def export_with_a_nan_on_the_last_rank(folder):
    def diverged():
        model = two_layers("1.weight").to(rank_device())
        model[1].requires_grad_(False)
        return model

    sources = [(diverged() if dist.get_rank() else two_layers()).to(rank_device())]
    for frozen in ("masters", "mxfp8"):
        sharded = fully_shard(diverged(), mesh=init_device_mesh(rank_device().type, (2,)))
        mx.enable_fsdp(sharded, frozen=frozen)
        sources += [sharded, mx.ZeroOptimizer(diverged(), torch.optim.SGD, frozen=frozen)]
    for source in sources:
        with pytest.raises(ValueError, match=r"NaN or Inf in 1 of the weights: 1\.weight"):
            mx.export(source, folder, overwrite=True)
        with pytest.raises(ValueError, match=r"NaN or Inf in 1 of the weights: 1\.weight"):
            mx.export_weights(source)


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_ranks_raise(backend, tmp_path):
    mx.export(two_layers(), tmp_path / "out")
    before = files_under(tmp_path)
    run_ranks(2, export_with_a_nan_on_the_last_rank, tmp_path / "out", backend=backend)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize(("name", "value"), [("1.weight", math.nan), ("1.bias", math.inf)])
def test_the_cast_keeps_its_earlier_file(name, value, tmp_path):
    source, output = tmp_path / "source.safetensors", tmp_path / "out"
    save_file(two_layers().state_dict(), source)
    forked(1, CAST, source, "--output", output).ok()
    assert load_quantized(output)["mask"].tolist() == [0, -math.inf]
    save_file(two_layers(name, value).state_dict(), source)
    before = files_under(tmp_path)
    assert f"NaN or Inf in 1 of the weights: {name}" in forked(2, CAST, source, "--output", output).refusal()
    assert files_under(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "value"), [("model.layers.1.mlp.up_proj.weight", math.inf), ("model.norm.weight", math.nan)]
)
def test_the_cast_keeps_its_earlier_folder(name, value, tmp_path):
    model = small_model("llama")
    mx.export(model, tmp_path / "out")
    model.get_parameter(name).data.view(-1)[-1] = value
    model.save_pretrained(tmp_path / "source")
    before = files_under(tmp_path)
    result = forked(1, CAST, tmp_path / "source", "--format", "mxfp8", "--output", tmp_path / "out", "--overwrite")
    assert f"NaN or Inf in 1 of the weights: {name}" in result.refusal()
    assert files_under(tmp_path) == before
