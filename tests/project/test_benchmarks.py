"""Benchmarks still run, at the small sizes that they take on the CPU. No time is asserted."""

import json
import sys

import pytest
from programs import ROOT, command, torchrun

from benchmarks.held_out_loss import speed_up_at_equal_loss


@pytest.mark.slow
def test_the_export_benchmark_times_every_format_of_eight_bits(tmp_path):
    torchrun(2, "-m", "benchmarks.export", "--device", "cpu", "--output", tmp_path, cwd=ROOT).ok()
    results = json.loads((tmp_path / "export-2.json").read_text())
    for model in "dense", "experts":
        assert list(results[model]) == ["model", "full_tensor", "fp8-block", "mxfp8", "compressed-tensors"]


@pytest.mark.slow
def test_the_loading_benchmark_loads_and_trains(tmp_path):
    options = "--layers", "1", "--experts", "8", "--vocabulary", "512", "--tokens", "8", "--output", tmp_path
    command(sys.executable, "-m", "benchmarks.loading", *options, cwd=ROOT).ok()
    loads = json.loads((tmp_path / "loading-1.json").read_text())["loads"]
    assert loads["nvfp4"]["model_bytes"] < loads["bf16, by transformers"]["model_bytes"]
    assert loads["nvfp4"]["losses"][-1] < loads["nvfp4"]["losses"][0]


def shrunk(program, folder, *options, ranks=1):
    words = "-m", f"benchmarks.{program}", *options, "--shrink", "--device", "cpu", "--output", folder
    (torchrun(ranks, *words, cwd=ROOT) if ranks > 1 else command(sys.executable, *words, cwd=ROOT)).ok()
    (file,) = folder.glob("*.json")
    return json.loads(file.read_text())


@pytest.mark.slow
def test_every_interface_takes_its_steps_with_and_without_mxshard(tmp_path):
    names = "loop", "Trainer", "SFT", "DPO", "GRPO", "Lightning", "ZeroOptimizer"
    results = shrunk("whole_models", tmp_path, "--suite", "interfaces", "--varying", "--steps", 2, "--models", *names)
    for name in names:
        rows = results[f"{name}, varying"]["32 tokens"]
        assert list(rows) == ["BF16", "auto", "auto+AdamW"]
        assert all(len(row["all_ms"]) == len(row["warm_up_ms"]) == 2 for row in rows.values())
    for name in "loop", "Trainer", "SFT", "Lightning":
        rows = results[f"{name}, varying"]["32 tokens"]
        assert rows["auto"]["loss"] != rows["BF16"]["loss"]


@pytest.mark.slow
def test_real_ranks_receive_fewer_bytes_with_each_cast(tmp_path):
    results = shrunk("whole_models", tmp_path, "--suite", "link", "--steps", 1, ranks=2)
    for model, set_ups in {
        "FSDP2": ("BF16", "decoded", "gradients"),
        "ZeRO": ("BF16", "decoded", "gradients"),
        "LoRA": ("BF16", "frozen", "frozen-mxfp4"),
    }.items():
        first, second, third = (results[model]["32 tokens"][name]["received_bytes"] for name in set_ups)
        assert first > second > third > 0


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_benchmark_trains_through_fused_layers(ranks, tmp_path):
    results = shrunk("held_out_loss", tmp_path, "large", "--set-ups", "BF16", "everything", ranks=ranks)
    bf16, everything = results["runs"]
    assert everything["layers"] == ["fused"] and everything["fp8_weights"] == 14
    assert all(run["curve"][-1]["loss"] < run["curve"][0]["loss"] for run in (bf16, everything))
    assert len(results["against_bf16"]) == 2
    assert all(0 < abs(row["mean"]) < 1 for row in results["against_bf16"].values())


def test_the_speed_up_at_equal_loss_is_taken_at_the_higher_loss():
    def curve(*points):
        return [{"seconds": seconds, "loss": loss} for seconds, loss in points]

    slow, fast = curve((10, 4.0), (20, 3.0), (30, 2.0)), curve((5, 4.0), (10, 3.0), (15, 2.5))
    assert speed_up_at_equal_loss(slow, fast) == round(25 / 15, 3)
    assert speed_up_at_equal_loss(fast, slow) == round(15 / 25, 3)
