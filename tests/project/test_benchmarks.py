"""Benchmarks still run, at the small sizes that they take on the CPU. No time is asserted."""

import json
import sys

import pytest
from programs import ROOT, command, torchrun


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
