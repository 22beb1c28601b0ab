import json
import math
import os
import re
import signal

import pytest
import torch
from oracle import assert_exact, round_trip
from programs import ROOT, command, forked, torchrun, truncate
from safetensors.torch import save_file
from samples import weight

import mxshard as mx
from mxshard.storage import quantized_file as storage
from mxshard.storage.quantized_file import load_quantized

CAST = "mxshard.cast_checkpoint"
WEIGHTS = {
    "a.weight": weight((70, 100)),
    "b.weight": weight((64, 64), torch.bfloat16, 1),
    "experts": weight((3, 40, 33), torch.float16, 2),
    "ragged": weight((33, 65), seed=3),
    "block": weight((32, 32), seed=4),
}
KEPT = {
    "embed.weight": weight((50, 32), torch.bfloat16),
    "norm.weight": weight((64,)),
    "temperature": torch.tensor(0.5),
    "positions": torch.arange(12).view(3, 4),
    "mask": torch.ones(4, 4, dtype=torch.bool),
    "double": weight((4, 4), torch.float64),
    "empty": torch.zeros(0, 8),
    "row": weight((1, 2)),
}
TIED = {"output.weight": "embed.weight", "b_again.weight": "b.weight"}


@pytest.fixture
def folder(tmp_path):
    """A checkpoint in two files, with an index."""
    folder, places = tmp_path / "my model", {}
    folder.mkdir()
    for part in range(2):
        tensors = dict(list((WEIGHTS | KEPT).items())[part::2])
        save_file(tensors, folder / f"part {part}.safetensors", TIED)
        places |= dict.fromkeys(tensors, f"part {part}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def check_output(path, recipe):
    tensors = load_quantized(path)
    assert tensors.keys() == (WEIGHTS | KEPT | TIED).keys()
    for name, whole in WEIGHTS.items():
        assert_exact(tensors[name], whole, recipe)
    torch.testing.assert_close({name: tensors[name] for name in KEPT}, KEPT, rtol=0, atol=0)
    assert all(tensors[name] is tensors[owner] for name, owner in TIED.items())


def test_the_wrapper_casts_under_torchrun(folder):
    args = folder.name, "--verify", "--output", "out put.safetensors", "--batch-elements", 9000
    out = command("bash", ROOT / "launch/cast.sh", *args, cwd=folder.parent, NPROC=3).ok()
    check_output(folder.parent / "out put.safetensors", mx.Recipe())
    assert sorted(os.listdir(folder.parent)) == ["my model", "out put.safetensors"]
    assert "3 ranks" in out and "verified" in out and re.search(r"batches: [2-9]", out)
    assert re.search(r"exchange +[1-9]", out)
    x = WEIGHTS["a.weight"]
    errors = [(round_trip(x, plane, mx.Recipe(), x.dtype) - x).norm() / x.norm() for plane in ("rowwise", "colwise")]
    assert re.search(rf"a.weight +70x100 +{errors[0]:.2%} +{errors[1]:.2%}", out)


@pytest.mark.parametrize(("world", "exchange", "index"), [(4, "grids", False), (2, "seams", True), (1, "seams", False)])
def test_recipe_options(folder, tmp_path, world, exchange, index):
    if index:
        save_file(WEIGHTS, folder / "not in the index.safetensors")
    else:
        (folder / "model.safetensors.index.json").unlink()
    options = "--planes square,colwise --element e5m2 --rounding floor --round-through bf16 --batch-elements 1"
    out = forked(world, CAST, folder, "--exchange", exchange, "--output", tmp_path / "out", *options.split()).ok()
    assert ("is whole: not in the index.safetensors" in out) == index
    check_output(tmp_path / "out", mx.Recipe(("square", "colwise"), torch.float8_e5m2, "floor", torch.bfloat16))


def test_one_file_with_nothing_kept(tmp_path):
    save_file({"embed.weight": KEPT["embed.weight"]}, tmp_path / "in.safetensors")
    forked(2, CAST, tmp_path / "in.safetensors", "--keep", "", "--output", tmp_path / "out").ok()
    assert_exact(load_quantized(tmp_path / "out")["embed.weight"], KEPT["embed.weight"], mx.Recipe())


def cast_names(path):
    return {name for name, tensor in load_quantized(path).items() if isinstance(tensor, mx.MXTensor)}


def test_keep_replaces_the_default_choice_and_reports_what_it_misses(folder, tmp_path):
    out = forked(2, CAST, folder, "--keep", "a, *wte.*,exp*", "--output", tmp_path / "out").ok()
    assert cast_names(tmp_path / "out") == (WEIGHTS.keys() | TIED.keys() | {"embed.weight", "row"}) - {
        "a.weight",
        "experts",
    }
    assert "--keep has '*wte.*', which matches no weight" in out and "pass --exclude instead" in out


def test_exclude_adds_to_the_default_choice_and_an_earlier_cast_is_replaced(folder):
    output = folder / "mxfp8.safetensors"
    storage.save_quantized(output, KEPT)
    out = forked(1, CAST, folder, "--exclude", "b_again,block", "--exclude", "a", "--output", output).ok()
    assert cast_names(output) == {"experts", "ragged"} and "warning   --" not in out and "not read" not in out
    assert "gather    none" in out and "of BF16" not in out


@pytest.mark.slow
def test_a_truncated_file_gets_one_line_under_torchrun(folder):
    truncate(folder / "part 1.safetensors")
    assert f"{folder}/part 1.safetensors is truncated" in torchrun(2, "-m", CAST, folder).refusal()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "part 0.safetensors").unlink(), "part 0.safetensors is missing"),
        (lambda folder: (folder / "part 0.safetensors").write_bytes(b""), "part 0.safetensors is truncated"),
        (lambda folder: truncate(folder / "model.safetensors.index.json"), "index.json is truncated"),
        (lambda folder: save_file({}, folder / "part 0.safetensors"), "part 0.safetensors lacks a.weight"),
        (
            lambda folder: save_file(
                {"scales": torch.ones(2), "qweight": torch.ones(2, 2).int()}, folder / "model.safetensors"
            ),
            "already quantized",
        ),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "holds no .safetensors file"),
        (lambda folder: folder.rename(folder.with_name("gone")), "my model is missing"),
        (lambda folder: storage.save_quantized(folder / "part 0.safetensors", KEPT), "is already cast"),
    ],
)
def test_bad_checkpoints_are_refused(folder, damage, message):
    damage(folder)
    assert message in forked(2, CAST, folder).refusal()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--planes", "diagonal"], "planes must name"),
        (["--batch-elements", "0"], "--batch-elements: must be"),
        (["--keep", "*"], "nothing to cast"),
        (["--output", "{}"], "is a folder"),
        (["--output", "{}/no/out"], "no is missing"),
        (["--output", "{}/part 0.safetensors"], "is a file of the source"),
        (["--output", "{}/model.safetensors.index.json"], "is a file of the source"),
        (["--output", "{}/config.json"], "is a file of the source"),
        (["--output", "{}/model.safetensors"], "would be loaded in place of the source"),
        (["--exclude", "a,c"], "--exclude has 'c', which matches no weight"),
    ],
)
def test_bad_options_are_refused(folder, args, message):
    (folder / "config.json").write_text("{}")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in forked(2, CAST, folder, *(arg.format(folder) for arg in args)).refusal()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def small_machine():
    real = os.sysconf
    os.sysconf = lambda name: 1000 if name == "SC_PHYS_PAGES" else real(name)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2**31 - 1000), "the limit is"), ((2**15, 2**15), "GB on each rank")]
)
def test_size_limits(tmp_path, shape, message):
    path, size = tmp_path / "sparse.safetensors", 2 * math.prod(shape)
    header = json.dumps({"huge": {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}}).encode().ljust(128)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    line = forked(2, CAST, path, "--keep", "", before=small_machine).refusal()
    assert message in line and "huge" in line


def corrupt_rank_1():
    gather = mx.ShardCaster.gather

    def faulty(self):
        tensors = gather(self)
        tensors[-1].colwise.data.view(torch.uint8).view(-1)[-1] ^= int(os.environ["RANK"])
        return tensors

    mx.ShardCaster.gather = faulty


def test_verify_finds_one_wrong_bit_on_one_rank(tmp_path):
    line = forked(2, CAST, "--verify", "--output", tmp_path / "out", before=corrupt_rank_1).refusal()
    assert "on rank 1: layers.1.down.weight is not exact: its colwise data" in line
    assert not list(tmp_path.iterdir())


def die_writing_the_output():
    def write_half(entries, path, metadata):
        save_file(entries, path, metadata)
        if path.name == "out":
            truncate(path)
            os.kill(os.getpid(), signal.SIGKILL)

    storage.save_file = write_half


def test_a_kill_while_writing_leaves_the_earlier_output(folder, tmp_path):
    forked(1, CAST, folder, "--output", tmp_path / "out").ok()
    result = forked(1, CAST, folder, "--output", tmp_path / "out", "--planes", "square", before=die_writing_the_output)
    assert result.status == -signal.SIGKILL
    check_output(tmp_path / "out", mx.Recipe())
