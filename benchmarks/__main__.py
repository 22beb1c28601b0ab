"""Times mxshard and its peers in one run, checking bytes first, and writes JSON and plots."""

from __future__ import annotations

import argparse
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import four_bits, host, matrix, models, optimizers, plots, quantizers, step_kernels, timing
from benchmarks.peers import Peers

ON_GPU = {
    "matrix": matrix.run,
    "four_bits": four_bits.run,
    "quantizers": quantizers.run,
    "step_kernels": step_kernels.run,
    "optimizers": optimizers.run,
    "models": models.run,
    "scaling": models.scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--te", type=Path, metavar="MODULE.py", help="Transformer Engine's shard kernels")
    parser.add_argument("--only", nargs="+", choices=[*ON_GPU, "host"], default=[*ON_GPU, "host"])
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args = parser.parse_args()
    sections = [name for name in ON_GPU if name in args.only]
    if sections and not torch.cuda.is_available():
        parser.error("there is no CUDA device; pass --only host for the part that needs none")
    if args.te and not (args.te.is_file() and args.te.suffix == ".py"):
        parser.error(f"--te must be a Python file; got {args.te}")

    torch.manual_seed(0)
    peers = Peers.load(args.te)
    versions = {"torchao": metadata.version("torchao")} if peers.to_mx else {}
    results: dict[str, Any] = {"environment": timing.environment() | versions}
    if sections:
        bandwidth = timing.copy_bandwidth()
        results["copy_tb_per_s"] = round(bandwidth / 1e6, 3)
    print(results)
    for name in sections:
        for row in ON_GPU[name](bandwidth, peers):
            results.setdefault(name, []).append(row)
            timing.save(args.output / "casts.json", results)
    if "host" in args.only:
        results |= {"planning": list(host.planning()), "cpu": list(host.cpu_cast(peers))}
    timing.save(args.output / "casts.json", results)
    plots.draw(args.output)


if __name__ == "__main__":
    main()
