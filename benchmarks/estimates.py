"""The estimator's errors against the steps that `benchmarks.whole_models` has stored. It needs no GPU.

python -m benchmarks.estimates --page docs/estimator.md
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.cases import PEERS, SEQUENCE
from mxshard.cli.estimate_program import Estimator, parse
from mxshard.cli.step_model import SetUp

MEASURED = Path(__file__).parent.parent / "docs" / "results" / "whole-models-peers.json"
_SET_UPS = {"BF16": None, "auto": "masters", "frozen-auto": "mxfp8", "frozen-nvfp4-auto": "nvfp4"}
_SHARDINGS = {
    "one-of-8": "--ranks 8 --node-link 1e9 --latency 1e-9",  # its collectives send nothing
    "fsdp2": "--ranks 1 --sharding fsdp2",
    "zero": "--ranks 1 --sharding zero",
    "plain": "--ranks 1",
}
_HEADING = "| Models | Set-up | Steps | Time | Peak memory |\n|---|---|---|---|---|\n"


def errors(measured: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One for each step of a set-up that the estimator knows. Only Qwen3's were used to fit it."""
    gpu = "H200" if "H200" in measured["environment"]["gpu"] else "H100"
    for name, jobs in measured.items():
        model, _, sharding = name.partition(", ")
        case = PEERS.get(model)
        if case is None or (sharding := sharding or case.sharding) not in _SHARDINGS:
            continue
        flags = f"{_SHARDINGS[sharding]} --gpu {gpu} --sequence {SEQUENCE}"
        flags += f" --lora {case.lora}" * bool(case.lora) + " --checkpointing" * case.checkpointing
        for job in (job for job in jobs if job.endswith(" tokens")):
            options = parse([model, "--tokens", job.split()[0], *flags.split()])
            steps = Estimator(case.config().to_dict(), options).steps()
            for set_up, row in jobs[job].items():
                base, _, optimizer = set_up.partition("+")
                if base not in _SET_UPS or "ms" not in row:
                    continue
                is_on = base != "BF16"
                has_8_bit_state = is_on and not case.lora and (optimizer or measured["optimizer"]) == "AdamW"
                if step := steps.get(SetUp(_SET_UPS[base], "exact", has_8_bit_state)):
                    models = "Qwen3, fitted" if model.startswith("Qwen3") else "Held out"
                    yield {
                        "case": f"{name}, {job}, {set_up}",
                        "group": (models, "mxshard" if is_on else "BF16"),
                        "time": round(1e3 * step.expected / row["ms"] - 1, 3),
                        "memory": round(step.memory / row["peak_bytes"] - 1, 3),
                    }


def table(rows: list[dict[str, Any]]) -> str:
    def span(values: list[float]) -> str:
        return " to ".join(f"{round(100 * each):+}%".replace("-", "−") for each in (min(values), max(values)))

    lines = []
    for group in dict.fromkeys(row["group"] for row in rows):
        own = [row for row in rows if row["group"] == group]
        cells = *group, str(len(own)), span([row["time"] for row in own]), span([row["memory"] for row in own])
        lines.append(f"| {' | '.join(cells)} |\n")
    return _HEADING + "".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--measured", type=Path, default=MEASURED, metavar="FILE")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="save each step's errors there")
    parser.add_argument("--page", type=Path, metavar="FILE", help="rewrite the table of errors in this page")
    args = parser.parse_args(argv)
    if not args.measured.is_file():
        parser.error(
            f"{args.measured} is missing; run python -m benchmarks.whole_models, and pass its file as --measured"
        )
    if args.page and not (args.page.is_file() and _HEADING in args.page.read_text()):
        parser.error(f"{args.page} has no table of errors; pass docs/estimator.md")
    rows = list(errors(json.loads(args.measured.read_text())))
    print(*(f"{row['case']:60} time {row['time']:+6.1%}  memory {row['memory']:+6.1%}" for row in rows), sep="\n")
    print(table(rows))
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / "estimates.json").write_text(json.dumps({"version": 4, "errors": rows}, indent=1) + "\n")
    if args.page:
        args.page.write_text(re.sub(re.escape(_HEADING) + r"(\|.*\n)*", table(rows), args.page.read_text()))


if __name__ == "__main__":
    main()
