"""The estimator against the stored measurements, and its table for larger jobs. It needs no GPU."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Row
from mxshard.cli.step_model import Options, Shape, Workload, estimate

MEASURED = Path(__file__).parent.parent / "docs" / "results"
ALONE = Workload(16384, 4096, 1, 8, 370e9, 360e9, 3e-6, 9e-3)
LLAMA_3_8B = Shape(32, 4096, 14336, 4096, 1024, 128256)
TINYLLAMA = Shape(22, 2048, 5632, 2048, 256, 32000)
LLAMA_3_2_1B = Shape(16, 2048, 8192, 2048, 512, 128256, True)
OPTIONS = {
    **dict.fromkeys(("BF16 eager", "bf16", "BF16, FP32 reduction"), Options()),
    **dict.fromkeys(("decoded", "weights"), Options(True)),
    **dict.fromkeys(("mxshard eager", "fp8"), Options(True, fp8=True)),
    "BF16, BF16 reduction": Options(reduce_bytes=2),
    "weights and gradients": Options(True, True),
    "weights, gradients and FP8": Options(True, True, True),
}
NETWORKS = {"NVLink": 8 * 370e9, "InfiniBand": 360e9, "Ethernet": 11e9}  # what a node of 8 GPUs sends


def _cases() -> Iterator[tuple[str, str, Shape, Workload]]:
    """(file, case, shape, job)"""
    small = {"1B": (LLAMA_3_2_1B, 16), "8B": (LLAMA_3_8B, 4)}
    for name, (shape, layers) in small.items():
        yield "fp8-steps", name, shape._replace(layers=layers, vocab=256), ALONE
    for ranks in (8, 64):
        job = ALONE._replace(tokens=1024, sequence=1024, ranks=ranks)
        yield "host-bound", f"one rank of {ranks}", Shape(28, 2048, 6144, 2048, 1024, 151936, True), job
    for ranks in (2, 3):
        job = ALONE._replace(tokens=256, sequence=256, ranks=ranks)
        yield f"training-{ranks}", "FSDP2, four TinyLlama layers", TINYLLAMA._replace(layers=4, vocab=256), job


def _errors() -> Iterator[Row]:
    for file, case, shape, job in _cases():
        rows = json.loads((MEASURED / f"{file}.json").read_text())[case]
        baseline = rows.get("BF16, FP32 reduction", {})
        if "received_bytes" in baseline:  # the socket's speed is known only from this row, which is then left out
            job = job._replace(node_link=baseline["received_bytes"] / baseline["step_ms"] * 1e3)
            del rows["BF16, FP32 reduction"]
        for name in filter(OPTIONS.get, rows):
            measured, expected = rows[name]["step_ms"], 1e3 * estimate(shape, job, OPTIONS[name]).expected
            times = {"measured_ms": measured, "estimated_ms": round(expected, 1)}
            yield {"case": f"{file}: {case}: {name}", **times, "error": round(expected / measured - 1, 3)}


def _table() -> Iterator[Row]:
    for ranks in (8, 64, 256, 1024):
        for link, network in list(NETWORKS.items())[: 1 if ranks == 8 else None]:  # 8 ranks are one node
            job = ALONE._replace(tokens=8192, ranks=ranks, network=network)
            set_ups = Options(), Options(True), Options(True, True), Options(True, True, True)
            baseline, *others = (estimate(LLAMA_3_8B, job, options).expected for options in set_ups)
            speed_ups = [round(baseline / other, 2) for other in others]
            yield {"ranks": ranks, "link": link, "bf16_ms": round(1e3 * baseline), "speed_ups": speed_ups}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args = parser.parse_args()
    results: dict[str, Any] = {"version": 1, "errors": list(_errors()), "modelled": list(_table())}
    print(*results["errors"], *results["modelled"], sep="\n")
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "estimates.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
