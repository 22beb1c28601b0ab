"""Block FP8 and MXFP8, with experts: their bytes against the oracle, and what transformers makes of them."""

import copy
import gc
import json
import re
import weakref

import oracle
import pytest
import torch
from exported import (
    BLOCK_SIDES,
    FORMATS,
    assert_loads_as_decoded,
    assert_same_entries,
    block_matrices,
    expected_of_projections,
    load,
    read_folder,
    small_model,
)
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import mxshard as mx

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")

NEW_FORMATS = "fp8-block", "mxfp8"
each_format = pytest.mark.parametrize("format", NEW_FORMATS)


def mixture():
    """Its outliers make block FP8 change some values."""
    model = small_model("moe", **BLOCK_SIDES)
    for name in block_matrices(model):
        model.get_parameter(name).data[..., ::128, ::128] = 0.9
    return model


def values_changed(model):
    planes = (oracle.quantize(model.get_parameter(name), "square", mx.SQUARE) for name in block_matrices(model))
    return sum(oracle.block_fp8(*plane, "square")[2] for plane in planes)


def export_sharded(folder):
    model, mesh = mixture().to(rank_device()), init_device_mesh(rank_device().type, (3,))
    optimizer = mx.ZeroOptimizer(copy.deepcopy(model), torch.optim.SGD, bucket_size=100_000)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=BF16)
    mx.enable_fsdp(model)
    by_columns = mixture().to(rank_device())
    experts = by_columns.model.layers[0].mlp.experts
    for name, param in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(distribute_tensor(param, mesh, [Shard(2)])))
    for format in NEW_FORMATS:
        expected = expected_of_projections(mixture().state_dict(), format)
        count = values_changed(mixture()) * (format == "fp8-block")
        for source in (model, optimizer, by_columns):
            stream = mx.export_weights(source, format=format, bucket_size=100_000)
            assert stream.report.changed_values == (None if count else 0)
            assert_same_entries(dict(stream), expected)
            assert stream.report.changed_values == count
        report = mx.export(model, folder / format, format=format, file_size=200_000)
        assert_same_entries(read_folder(folder / format), expected)
        assert report == stream.report and report.total_bytes == sum(x.nbytes for x in expected.values())


@pytest.mark.parametrize("backend", BACKENDS)
def test_sharded_experts_export_the_uncut_cast(backend, tmp_path):
    assert values_changed(mixture()) > 0
    run_ranks(3, export_sharded, tmp_path, backend=backend)


@pytest.mark.parametrize("recipe", [mx.SQUARE, mx.Recipe(("rowwise",))], ids=["square", "rowwise"])
def test_transformers_loads_the_values_that_training_saw(recipe, tmp_path):
    model = mixture()
    mx.export(model, tmp_path / "mxfp8", format="mxfp8", recipe=recipe, file_size=200_000)
    assert_loads_as_decoded(tmp_path / "mxfp8", model.config, model.state_dict(), block_matrices(model), recipe)
    report = mx.export(model, tmp_path / "block", format="fp8-block", recipe=recipe)
    assert_same_entries(
        read_folder(tmp_path / "block"), expected_of_projections(model.state_dict(), "fp8-block", recipe)
    )
    exact, moved = (load(tmp_path / name).state_dict() for name in ("mxfp8", "block"))
    assert sum(int((exact[name] != moved[name]).sum()) for name in exact) == report.changed_values > 0


@each_format
def test_a_mixture_takes_little_over_half_of_bf16(format, tmp_path):
    model = small_model("moe", **BLOCK_SIDES | {"hidden_size": 256, "num_experts": 48, "num_hidden_layers": 1})
    mx.export(model, tmp_path / "out", format=format)
    size = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors"))
    assert size <= 0.53 * 2 * model.num_parameters()


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_that_was_loaded_from_stacks_stores_each_expert(format, tmp_path):
    model = mixture()
    model.save_pretrained(tmp_path, save_original_format=False)
    entries = dict(mx.export_weights(type(model).from_pretrained(tmp_path), format=format, experts="mxfp8"))
    assert_same_entries(entries, expected_of_projections(model.state_dict(), format))


@pytest.mark.parametrize(("format", "method", "block"), [("fp8-block", "fp8", [128, 128]), ("mxfp8", "mxfp8", [1, 32])])
def test_the_config_names_what_is_left_out(format, method, block, tmp_path):
    sides = {"whole": (128, 256), "wide": (128, 192), "short": (40, 128), "ragged": (128, 40)}
    model = torch.nn.ModuleDict({name: torch.nn.Linear(cols, rows, bias=False) for name, (rows, cols) in sides.items()})
    report = mx.export(model, tmp_path / "out", format=format)
    left_out = [name for name, shape in sides.items() if shape[0] % block[0] or shape[1] % block[1]]
    assert list(report.decoded) == [f"{name}.weight" for name in left_out]
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"] == {
        "quant_method": method,
        "activation_scheme": "dynamic",
        "weight_block_size": block,
        "scale_fmt": "ue8m0",
        "dequantize": True,
        "modules_to_not_convert": left_out,
        "ignored_layers": left_out,
    }


def test_a_repeated_export_follows_a_change_of_the_model_and_does_not_keep_it():
    model = small_model("moe", **BLOCK_SIDES)
    first, again = (dict(mx.export_weights(model, format="mxfp8")) for _ in range(2))
    assert first.keys() == again.keys()
    experts = model.model.layers[0].mlp.experts
    experts.gate_up_proj, experts.down_proj = (torch.nn.Parameter(each[:2].clone()) for each in experts.parameters())
    gone = first.keys() - dict(mx.export_weights(model, format="mxfp8")).keys()
    assert gone and all(re.search(r"layers\.0\.mlp\.experts\.[2-9]", name) for name in gone)
    alive = weakref.ref(experts)
    del model, experts
    gc.collect()
    assert alive() is None
