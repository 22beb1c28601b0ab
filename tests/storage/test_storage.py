import json
from pathlib import Path

import pytest
import torch
from oracle import assert_exact
from programs import truncate
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples import ALL_PLANES, weight

import mxshard as mx
from mxshard.storage.quantized_file import load_quantized, save_quantized

VERSION_1 = Path(__file__).parents[1] / "data/version-1.safetensors"


def test_a_file_of_version_1_keeps_loading():
    tensors = load_quantized(VERSION_1)
    ramp = torch.arange(33 * 40).view(33, 40) / 64 - 9
    assert tensors.keys() == {"ramp", "twin", "stack", "count"}
    assert_exact(tensors["ramp"], ramp, ALL_PLANES)
    assert_exact(tensors["stack"], ramp.view(3, 11, 40), mx.Recipe(("colwise",), torch.float8_e5m2))
    assert tensors["twin"] is tensors["ramp"]
    assert torch.equal(tensors["count"], torch.tensor(7))


def test_round_trip(tmp_path):
    path, x, plain = tmp_path / "a b.safetensors", weight((2, 40, 70), wild=True), weight((5, 6))
    tensors = {"x": mx.quantize(x), "plain": plain, "tied": plain.detach(), "turned": plain.T, "none": plain[:0]}
    save_quantized(str(path), tensors, {"note": "kept"})
    loaded = load_quantized(str(path))
    assert_exact(loaded.pop("x"), x, mx.Recipe())
    assert loaded["tied"] is loaded["plain"]
    torch.testing.assert_close(loaded, {name: tensors[name] for name in tensors.keys() - {"x"}}, rtol=0, atol=0)
    assert safe_open(path, "pt").metadata()["note"] == "kept"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ([torch.ones(1)], TypeError, "tensors must be a dict"),
        ({1: torch.ones(1)}, TypeError, "must be strings"),
        ({"x": 3}, TypeError, r"tensors\['x'\] must be"),
        ({"x": torch.ones(2, device="meta")}, TypeError, "on the meta device"),
        ({"x": torch.eye(2).to_sparse()}, TypeError, "pass a dense tensor"),
        ({"x": torch.ones(2, dtype=torch.complex128)}, TypeError, "safetensors cannot store"),
        ({"x": mx.MXTensor()}, TypeError, "with a plane"),
        ({"x": mx.quantize(torch.ones(2, 2)), "x:rowwise.data": torch.ones(1)}, ValueError, "rename one"),
    ],
)
def test_bad_tensors_are_refused(tmp_path, tensors, error, message):
    with pytest.raises(error, match=message):
        save_quantized(tmp_path / "out", tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("version", "has format version 3"),
        ("foreign", "was not written by mxshard"),
        ("entry", "is damaged"),
        ("shape", "is damaged"),
        ("truncated", "is truncated"),
        ("missing", "is missing"),
    ],
)
def test_bad_files_are_named(tmp_path, fault, message):
    path, entries = tmp_path / "bad.safetensors", load_file(VERSION_1)
    contents = json.loads(safe_open(VERSION_1, "pt").metadata()["mxshard"])
    if fault == "version":
        contents = {"version": 3}
    elif fault == "entry":
        del entries["ramp:square.scales"]
    elif fault == "shape":
        entries["ramp:square.scales"] = entries["ramp:square.scales"][:1]
    if fault != "missing":
        save_file(entries, path, None if fault == "foreign" else {"mxshard": json.dumps(contents)})
    if fault == "truncated":
        truncate(path)
    with pytest.raises((OSError, ValueError), match=f"bad.safetensors {message}"):
        load_quantized(path)


def test_views_that_overlap_are_saved(tmp_path):
    fused = weight((96, 32))
    tensors = {"fused": fused, "first": fused[:32], "middle": fused[16:48], "last": fused[64:], "flat": fused.view(-1)}
    save_quantized(tmp_path / "out", tensors)
    torch.testing.assert_close(load_quantized(tmp_path / "out"), tensors, rtol=0, atol=0)


def test_metadata_must_be_text(tmp_path):
    with pytest.raises(TypeError, match="metadata must be a dict whose keys and values are strings"):
        save_quantized(tmp_path / "out", {"x": torch.ones(1)}, {"step": 3})
