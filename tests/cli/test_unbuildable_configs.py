"""A config that gives no model ends a program with one line that names the cause."""

import importlib.util
import json

import pytest
import torch
from programs import ROOT, forked
from safetensors.torch import save_file

LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
DETR = {"model_type": "detr", "architectures": ["DetrForObjectDetection"], "use_timm_backbone": True}
without_timm = pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")


def model_folder(tmp_path, config):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(config)
    save_file({"weight": torch.ones(32, 32)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        pytest.param(json.dumps(DETR | {"backbone": "resnet50"}), "timm", marks=without_timm, id="timm"),
        pytest.param(json.dumps(LLAMA | {"hidden_act": "SILU"}), "hidden_act is 'SILU'", id="activation"),
        pytest.param("{", "config.json is not valid JSON", id="json"),
    ],
)
def test_the_cast(tmp_path, config, cause):
    options = "--format", "mxfp8", "--output", tmp_path / "out"
    assert cause in forked(1, "mxshard.cast_checkpoint", model_folder(tmp_path, config), *options).refusal()
    assert not (tmp_path / "out").exists()


def test_training(tmp_path):
    folder = model_folder(tmp_path, json.dumps(LLAMA | {"hidden_size": "wide"}))
    assert "hidden_size" in forked(1, ROOT / "launch/train.py", "--model", folder).refusal()


def lack_a_package():
    from mxshard.cli import cast_program

    cast_program.open_source = lambda _: importlib.import_module("a_missing_package")


@pytest.mark.parametrize("ranks", [1, 2])
def test_any_missing_package(ranks):
    assert "a_missing_package" in forked(ranks, "mxshard.cast_checkpoint", before=lack_a_package).refusal()
