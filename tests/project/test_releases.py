"""Programs written for the released commits, and the files that they wrote. `data/write_release.py` made those."""

import importlib
import json
import pickle
import shutil
import sys

import oracle
import pytest
import torch
import torch.distributed as dist
from programs import ROOT, command, forked, zero_a_part
from ranks import run_ranks
from torch import nn

import mxshard as mx

FIRST, SECOND = RELEASES = ROOT / "tests/data/release-0.1", ROOT / "tests/data/release-3291288"
each_release = pytest.mark.parametrize("data", RELEASES, ids=lambda folder: folder.name)
RECIPE = mx.Recipe(("rowwise", "square"), torch.float8_e5m2, "floor", torch.bfloat16)
WEIGHT = torch.arange(33 * 40.0).view(33, 40) / 7 - 90


@pytest.mark.parametrize(
    ("name", "module"), [pair for data in RELEASES for pair in json.loads((data / "names.json").read_text()).items()]
)
def test_a_public_name_imports_from_where_it_was_defined(name, module):
    assert getattr(importlib.import_module(module), name) is getattr(mx, name)


def test_every_form_of_import_finds_an_old_path():
    script = """
import mxshard.caster, mxshard.matmul, mxshard.zero.piece
import mxshard
from mxshard import storage
from mxshard.matmul import matmul
from mxshard.rows import *
from mxshard.world import Parser
assert mxshard.matmul is matmul and quantize_rows is mxshard.quantize_rows and ROWWISE.planes == ("rowwise",)
assert mxshard.caster.ShardCaster is mxshard.ShardCaster and storage.load_quantized is mxshard.load_quantized
print(mxshard.zero.piece.Piece.__name__)
"""
    assert command(sys.executable, "-c", script, cwd=ROOT).ok().strip() == "FlatSlice"


@each_release
@pytest.mark.parametrize("file", ["objects.pickle", "objects.pt"])
def test_pickled_objects_load(data, file):
    stored = torch.load(data / file) if file.endswith(".pt") else pickle.loads((data / file).read_bytes())
    assert stored["recipe"] == RECIPE and type(stored["plane"]) is mx.Plane
    oracle.assert_exact(stored["tensor"], WEIGHT, RECIPE)
    oracle.assert_same_bits(stored["plane"].dequantize(), oracle.round_trip(WEIGHT, "square", RECIPE, torch.float32))


def test_the_imports_of_the_released_training_program_work():
    for line in (SECOND / "imports.txt").read_text().splitlines():
        module, names = line.removeprefix("from ").split(" import ")
        assert all(hasattr(importlib.import_module(module), name) for name in names.split(", ")), line


def test_an_export_has_the_released_bytes_and_reports_and_can_be_replaced(tmp_path):
    shutil.copytree(SECOND / "export", tmp_path / "export")
    model = nn.Sequential(nn.Linear(32, 33, bias=False))
    model[0].weight.data = WEIGHT[:, :32].clone()
    reports = mx.export(model, tmp_path / "export", overwrite=True), mx.ZeroOptimizer(model, torch.optim.SGD).report()
    assert reports == pickle.loads((SECOND / "reports.pickle").read_bytes())
    ours, released = (
        {path.name: path.read_bytes() for path in (each / "export").iterdir()} for each in (tmp_path, SECOND)
    )
    assert ours == released


def resume_zero(data):
    model = nn.Linear(40, 33, bias=False)
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=9.0, momentum=0.9)
    optimizer.load_state_dict(torch.load(data / f"zero-rank-{dist.get_rank()}.pt"))
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    assert torch.equal(optimizer.full_state_dict()["weight"], WEIGHT - 0.5 - 0.75)


@each_release
def test_zero_state_from_torch_save_loads(data):
    run_ranks(2, resume_zero, data)


def shrink_the_built_in_model():
    sys.path.insert(0, str(ROOT / "launch"))
    import llama

    llama.LlamaConfig.__init__.__defaults__ = 256, 32, 1, 2, 2, 32, 10_000.0


@each_release
@pytest.mark.parametrize("parallel", ["fsdp", "zero"])
def test_a_training_checkpoint_resumes_to_the_same_losses(data, parallel, tmp_path):
    shutil.copytree(data / f"train-{parallel}", tmp_path / "run")
    options = "--parallel", parallel, "--batch", 2, "--seq-len", 8, "--steps", 4, "--text", data / "text.txt"
    files = "--checkpoint", tmp_path / "run", "--log-file", tmp_path / "log"
    out = forked(2, ROOT / "launch/train.py", *options, *files, before=shrink_the_built_in_model).ok()
    assert "Resumed from" in out and "Note:" not in out
    ours, released = (
        [json.loads(line)["loss"] for line in log.read_text().splitlines()]
        for log in (tmp_path / "log", data / f"train-{parallel}.log")
    )
    # BF16 products differ a little from one CPU to another. Losing the optimizer's state would change far more.
    assert ours == pytest.approx(released[2:], rel=2e-4)


@pytest.mark.parametrize(("name", "length"), [("__1_0.distcp", 32 * 1024), ("__0_0.distcp", 2048), (".metadata", 64)])
def test_a_damaged_training_checkpoint_is_refused(name, length, tmp_path):
    shutil.copytree(FIRST / "train-fsdp", tmp_path / "run")
    zero_a_part(tmp_path / "run/step-2" / name, length)
    result = forked(2, ROOT / "launch/train.py", "--checkpoint", tmp_path / "run", before=shrink_the_built_in_model)
    assert f"{name} is damaged" in result.refusal()
