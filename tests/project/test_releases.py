"""The files that the released commits wrote. `data/write_release.py` made them."""

import json
import pickle
import pickletools
import shutil
import sys
import typing
import zipfile

import oracle
import pytest
import torch
import torch.distributed as dist
from programs import ROOT, command, forked, zero_a_part
from ranks import run_ranks
from safetensors.torch import load_file
from torch import nn

import mxshard as mx

FIRST, SECOND, THIRD = RELEASES = [ROOT / f"tests/data/release-{name}" for name in ("0.1", "3291288", "9543b19")]
each_release = pytest.mark.parametrize("data", RELEASES, ids=lambda folder: folder.name)
RECIPE = mx.Recipe(("rowwise", "square"), torch.float8_e5m2, "floor", torch.bfloat16)
WEIGHT = torch.arange(33 * 40.0).view(33, 40) / 7 - 90


def load(path):
    readers = {".pt": torch.load, ".safetensors": mx.load_quantized}
    return readers[path.suffix](path) if path.suffix in readers else pickle.loads(path.read_bytes())


@each_release
@pytest.mark.parametrize("file", ["objects.pickle", "objects.pt"])
def test_pickled_objects_load(data, file):
    stored = load(data / file)
    assert stored["recipe"] == RECIPE and type(stored["plane"]) is mx.Plane
    oracle.assert_exact(stored["tensor"], WEIGHT, RECIPE)
    oracle.assert_same_bits(stored["plane"].dequantize(), oracle.round_trip(WEIGHT, "square", RECIPE, torch.float32))


@pytest.mark.parametrize("file", ["four-bits.pickle", "four-bits.pt", "four-bits.safetensors"])
@pytest.mark.parametrize("recipe", ["NVFP4", "MXFP4"])
def test_four_bits_load(file, recipe):
    oracle.assert_exact(load(THIRD / file)[recipe], WEIGHT[:, :39].clone(), getattr(mx, recipe))


@each_release
@pytest.mark.parametrize("weights_only", [True, False])
def test_shards_and_reports_load(data, weights_only):
    stored = torch.load(data / "others.pt", weights_only=weights_only)
    assert type(stored["shard"]) is mx.Shard and torch.equal(stored["shard"].master, WEIGHT[:2])
    assert type(stored["cast"]) is mx.MXShard and type(stored["cast"].square) is mx.Fragment
    assert stored["report"].cast == {"weight": (33, 32)} and "Cast to MXFP8: 1" in str(stored["report"])
    if data == THIRD:
        assert type(stored["health"].weights["weight"]) is mx.WeightHealth and "weight" in str(stored["health"])


def test_a_pickle_imports_mxshard_by_itself():
    """Its first class is in a package that is gone."""
    script = "import pickle, sys; print(*pickle.load(open(sys.argv[1], 'rb')))"
    out = command(sys.executable, "-c", script, SECOND / "reports.pickle", cwd=ROOT).ok()
    assert "1 weights as MXFP8" in out and "Cast to MXFP8: 1" in out


def test_new_pickles_hold_only_public_names(tmp_path):
    files = "objects.pt", "others.pt", "reports.pickle", "zero-rank-0.pt"
    torch.save([load(THIRD / file) for file in files], tmp_path / "again.pt")
    with zipfile.ZipFile(tmp_path / "again.pt") as archive:
        operations = pickletools.genops(archive.read("again/data.pkl"))
    names = {argument for operation, argument, _ in operations if operation.name == "GLOBAL" and "mxshard" in argument}
    assert len(names) == 11 and names <= {f"mxshard {name}" for name in mx.__all__}
    assert torch.load(tmp_path / "again.pt")[0]["recipe"] == RECIPE
    assert typing.get_type_hints(mx.Recipe)["element"] is torch.dtype


@pytest.mark.parametrize("data", [SECOND, THIRD], ids=lambda folder: folder.name)
def test_an_export_can_be_replaced_by_one_with_the_same_weights(data, tmp_path):
    shutil.copytree(data / "export", tmp_path / "export")
    model = nn.Sequential(nn.Linear(32, 33, bias=False))
    model[0].weight.data = WEIGHT[:, :32].clone()
    report = mx.export(model, tmp_path / "export", overwrite=True)
    released_report, _ = load(data / "reports.pickle")
    assert str(report) == str(released_report)
    ours, released = (load_file(each / "export/model-00001-of-00001.safetensors") for each in (tmp_path, data))
    assert ours.keys() == released.keys()
    for name, tensor in released.items():
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8))


def test_a_pickled_model_that_held_bytes_loads_and_can_be_pickled_again():
    model = pickle.loads(pickle.dumps(torch.load(THIRD / "model.pt", weights_only=False)))
    expected = oracle.round_trip(WEIGHT[:, :32], "square", mx.SQUARE, torch.float32)
    oracle.assert_same_bits(model.state_dict()["0.weight"], expected)


@pytest.mark.parametrize("frozen", ["nvfp4", "mxfp4"])
def test_zero_keeps_the_blocks_of_frozen_experts_as_they_were_saved(frozen):
    model, recipe = nn.ModuleDict({"experts": nn.Module(), "head": nn.Linear(2, 2)}), getattr(mx, frozen.upper())
    model.experts.is_transposed = True
    model.experts.down_proj = nn.Parameter(WEIGHT[None, :32, :32].cos(), requires_grad=False)
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, frozen=frozen)
    own = optimizer.full_state_dict()

    def cast(values):
        return oracle.round_trip(values.contiguous(), "rowwise", recipe, torch.float32)

    # A load casts the decoded values. That keeps the codes, but may move the last bit of NVFP4's global scale.
    optimizer.load_state_dict(torch.load(THIRD / "zero-experts.pt")[frozen])
    saved = cast(WEIGHT[None, :32, :32].sin())
    oracle.assert_same_bits(optimizer.full_state_dict()["experts.down_proj"], cast(saved))
    optimizer.load_full_state_dict(own)
    oracle.assert_same_bits(optimizer.full_state_dict()["experts.down_proj"], cast(own["experts.down_proj"].mT).mT)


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
