"""Trains the built-in model with launch/train.py in BF16 and in MXFP8, on the same seed, and draws the losses."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import plots
from benchmarks.timing import environment

TRAIN = Path(__file__).parent.parent / "launch" / "train.py"
TAIL = 20  # steps that the final loss is the mean of


def _train(ranks: int, options: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "losses.jsonl")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        subprocess.run([*torchrun, TRAIN, *options, "--log-file", log], check=True)
        return [round(json.loads(line)["loss"], 4) for line in log.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.losses", description=__doc__, epilog="Other options go to train.py."
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args, options = parser.parse_known_args()
    losses = {
        f"{parallel} {precision}": _train(
            args.ranks, ["--steps=300", *options, "--parallel", parallel, "--precision", precision]
        )
        for parallel in ("fsdp", "zero")
        for precision in ("bf16", "mxfp8")
    }
    final = {name: round(statistics.mean(curve[-TAIL:]), 4) for name, curve in losses.items()}
    print(f"Mean of the last {TAIL} steps: {final}")
    results = {
        "version": 1,
        "environment": environment(),
        "ranks": args.ranks,
        "options": options,
        "final": final,
        "losses": losses,
    }
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "losses.json").write_text(json.dumps(results) + "\n")
    plots.draw(args.output)


if __name__ == "__main__":
    main()
