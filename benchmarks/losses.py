"""Trains the built-in model with launch/train.py in BF16 and in MXFP8, on the same seeds, and draws the losses."""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import plots
from benchmarks.timing import environment

TRAIN = Path(__file__).parent.parent / "launch" / "train.py"
TAIL = 20  # steps that the final loss is the mean of


def _train(ranks: int, options: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "losses.jsonl")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        launcher = torchrun if ranks > 1 else [sys.executable]
        subprocess.run([*launcher, TRAIN, *options, "--log-file", log], check=True)
        return [round(json.loads(line)["loss"], 4) for line in log.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.losses", description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument("options", nargs="*", help="for train.py, after --")
    args = parser.parse_args()
    runs = list(itertools.product(("fsdp", "zero"), ("bf16", "mxfp8"), range(args.seeds)))
    commands = [
        ["--steps=300", *args.options, f"--parallel={a}", f"--precision={b}", f"--seed={c}"] for a, b, c in runs
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        curves = list(pool.map(functools.partial(_train, args.ranks), commands))
    final: dict[str, list[float]] = {}
    for (parallel, precision, _), curve in zip(runs, curves, strict=True):
        final.setdefault(f"{parallel} {precision}", []).append(round(statistics.mean(curve[-TAIL:]), 4))
    print(f"Mean of the last {TAIL} steps, for each seed: {final}")
    results = {"version": 1, "environment": environment(), "ranks": args.ranks, "options": args.options}
    results |= {"final": final, "losses": dict(zip(final, curves[:: args.seeds], strict=True))}
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "losses.json").write_text(json.dumps(results) + "\n")
    plots.draw(args.output)


if __name__ == "__main__":
    main()
