"""Benchmarks still run, at the small sizes that they take on the CPU. No time is asserted."""

import json

from programs import ROOT, torchrun


def test_the_export_benchmark_times_every_format_of_eight_bits(tmp_path):
    torchrun(2, "-m", "benchmarks.export", "--device", "cpu", "--output", tmp_path, cwd=ROOT).ok()
    results = json.loads((tmp_path / "export-2.json").read_text())
    for model in "dense", "experts":
        assert list(results[model]) == ["model", "full_tensor", "fp8-block", "mxfp8", "compressed-tensors"]
