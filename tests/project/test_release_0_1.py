"""Programs written for mxshard 0.1.0, and the files that it wrote. `data/release-0.1/write.py` made the fixtures."""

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

DATA = ROOT / "tests/data/release-0.1"
RECIPE = mx.Recipe(("rowwise", "square"), torch.float8_e5m2, "floor", torch.bfloat16)
WEIGHT = torch.arange(33 * 40.0).view(33, 40) / 7 - 90


@pytest.mark.parametrize(("name", "module"), json.loads((DATA / "names.json").read_text()).items())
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


@pytest.mark.parametrize("file", ["objects.pickle", "objects.pt"])
def test_pickled_objects_load(file):
    stored = torch.load(DATA / file) if file.endswith(".pt") else pickle.loads((DATA / file).read_bytes())
    assert stored["recipe"] == RECIPE and type(stored["plane"]) is mx.Plane
    oracle.assert_exact(stored["tensor"], WEIGHT, RECIPE)
    oracle.assert_same_bits(stored["plane"].dequantize(), oracle.round_trip(WEIGHT, "square", RECIPE, torch.float32))


def resume_zero():
    model = nn.Linear(40, 33, bias=False)
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=9.0, momentum=0.9)
    optimizer.load_state_dict(torch.load(DATA / f"zero-rank-{dist.get_rank()}.pt"))
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    assert torch.equal(optimizer.full_state_dict()["weight"], WEIGHT - 0.5 - 0.75)


def test_zero_state_from_torch_save_loads():
    run_ranks(2, resume_zero)


def shrink_the_built_in_model():
    sys.path.insert(0, str(ROOT / "launch"))
    import llama

    llama.LlamaConfig.__init__.__defaults__ = 256, 32, 1, 2, 2, 32, 10_000.0


@pytest.mark.parametrize("parallel", ["fsdp", "zero"])
def test_a_training_checkpoint_resumes_to_the_same_losses(parallel, tmp_path):
    shutil.copytree(DATA / f"train-{parallel}", tmp_path / "run")
    options = "--parallel", parallel, "--batch", 2, "--seq-len", 8, "--steps", 4, "--text", DATA / "text.txt"
    files = "--checkpoint", tmp_path / "run", "--log-file", tmp_path / "log"
    out = forked(2, ROOT / "launch/train.py", *options, *files, before=shrink_the_built_in_model).ok()
    assert "Resumed from" in out and "Note:" not in out
    ours, released = (
        [json.loads(line)["loss"] for line in log.read_text().splitlines()]
        for log in (tmp_path / "log", DATA / f"train-{parallel}.log")
    )
    # BF16 products differ a little from one CPU to another. Losing the optimizer's state would change far more.
    assert ours == pytest.approx(released[2:], rel=2e-4)


@pytest.mark.parametrize(("name", "length"), [("__1_0.distcp", 32 * 1024), ("__0_0.distcp", 2048), (".metadata", 64)])
def test_a_damaged_training_checkpoint_is_refused(name, length, tmp_path):
    shutil.copytree(DATA / "train-fsdp", tmp_path / "run")
    zero_a_part(tmp_path / "run/step-2" / name, length)
    result = forked(2, ROOT / "launch/train.py", "--checkpoint", tmp_path / "run", before=shrink_the_built_in_model)
    assert f"{name} is damaged" in result.refusal()
