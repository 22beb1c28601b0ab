"""Which files of a folder are read, and which checkpoints are refused."""

import fnmatch
import json

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from mxshard.storage.checkpoint import open_source

INDEX = "model.safetensors.index.json"
PARTS = [f"model-0000{number}-of-00003.safetensors" for number in range(4)]


def fill(folder, names):
    """Each file holds one tensor, named as the file is. Each index lists the numbered files from 1 to 3."""
    for name in names:
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps({"weight_map": {part: part for part in PARTS[1:]}}))
        else:
            save_file({name: torch.ones(2, 2)}, folder / name)
    return str(folder)


@pytest.mark.parametrize(
    ("read", "ignored"),
    [
        (PARTS[1:], []),
        (PARTS[:3], []),
        (PARTS[1:], [INDEX, "consolidated.safetensors", "other.safetensors.index.json"]),
        (PARTS[1:], ["consolidated.safetensors", "._model.safetensors"]),
        (["consolidated.safetensors"], []),
        (["model.safetensors"], [INDEX]),
        (["model.safetensors"], ["config.json", "adapter_model.safetensors", PARTS[1]]),
        (["unet.safetensors"], ["unet.safetensors.index.json"]),
        (["model.safetensors", "vision.safetensors"], []),
    ],
)
def test_ordinary_folders(tmp_path, read, ignored):
    assert list(open_source(fill(tmp_path, read + ignored)).tensors) == read


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        ([PARTS[1], PARTS[3]], "", f"{PARTS[2]} is missing"),
        (PARTS[1:3], "", f"{PARTS[3]} is missing"),
        (PARTS[2:], "", f"{PARTS[1]} is missing"),
        (["unet-00001-of-00002.fp16.safetensors"], "", "unet-00002-of-00002.fp16.safetensors is missing"),
        (PARTS[1:], PARTS[1], "is one of 3 files of a checkpoint; pass their folder"),
        (["a.safetensors.index.json", "b.safetensors.index.json"], "", "several indexes"),
        (["model.safetensors", "config.json", "adapter_config.json"], "", "holds an adapter"),
    ],
)
def test_incomplete_or_ambiguous_sources_are_refused(tmp_path, names, source, message):
    fill(tmp_path, names)
    with pytest.raises((OSError, ValueError), match=message):
        open_source(str(tmp_path / source))


@pytest.mark.parametrize("published", [["consolidated.safetensors"], ["model.safetensors", "consolidated.safetensors"]])
def test_one_copy_of_a_hub_model_is_downloaded(tmp_path, monkeypatch, published):
    def download(name, allow_patterns, ignore_patterns):
        return fill(
            tmp_path, [file for file in published if not any(fnmatch.fnmatch(file, p) for p in ignore_patterns)]
        )

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert list(open_source("someone/model").tensors) == [path.name for path in tmp_path.iterdir()] == published[:1]


@pytest.mark.parametrize(
    "dtypes",
    [
        {"up.weight": torch.float8_e4m3fn, "up.weight_scale_inv": torch.float32},
        {"up.qweight": torch.int32, "up.scales": torch.float16},
        {"up.weight": torch.int8, "up.SCB": torch.float32},
        {"up.weight_packed": torch.uint8, "up.weight_scale": torch.bfloat16},
        {"experts.up_blocks": torch.uint8, "experts.up_scales": torch.uint8},
        {"up.codes": torch.int16, "up.scales": torch.float16},
        {"up.weight.absmax": torch.float32, "up.weight": torch.bfloat16},
    ],
)
def test_quantized_sources_are_refused(tmp_path, dtypes):
    save_file({name: torch.ones(32, 32).to(dtype) for name, dtype in dtypes.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"already quantized: it holds ({'|'.join(dtypes)}),"):
        open_source(str(tmp_path))


def test_masks_indices_and_learned_scales_are_not_quantization(tmp_path):
    dtypes = {"attn.bias": torch.uint8, "position_ids": torch.int64, "scales": torch.float32, "attn.scale": torch.half}
    save_file({name: torch.ones(4, 4).to(dtype) for name, dtype in dtypes.items()}, tmp_path / "model.safetensors")
    assert open_source(str(tmp_path)).tensors.keys() == dtypes.keys()


def test_only_ties_are_taken_from_the_metadata(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "model.safetensors", {"main_tensor": "0.weight", "modelspec.title": "0.weight"})
    tensors = open_source(str(tmp_path)).tensors
    assert tensors.keys() == {"0.weight", "1.weight"} and tensors["0.weight"] is tensors["1.weight"]


@pytest.mark.parametrize("dtype", ["F6_E2M3", "Q6"])
def test_an_unknown_dtype_is_named(tmp_path, dtype):
    header = json.dumps({"x": {"dtype": dtype, "shape": [4, 4], "data_offsets": [0, 12]}}).encode().ljust(128)
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(12))
    with pytest.raises(ValueError, match=f"model.safetensors .*{dtype}"):
        open_source(str(tmp_path))
