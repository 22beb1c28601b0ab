"""The estimator against the stored measurements, and its table for larger jobs. It needs no GPU.

python -m benchmarks.estimates --output docs/results --page docs/estimator.md
"""

from __future__ import annotations

import argparse
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import fp8_steps, host_bound, set_ups, training, whole_models
from benchmarks.simulated_ranks import next_token_loss
from benchmarks.timing import Row
from benchmarks.whole_models import Case
from launch.llama import Llama, LlamaConfig
from mxshard.cli.layer_costs import layers_of
from mxshard.cli.model_trace import Trace, build
from mxshard.cli.step_model import Options, Step, Workload, estimate

MEASURED = Path(__file__).parent.parent / "docs" / "results"
BF16 = Options(is_on=False)
# The FP8 steps in these files ran without fused layers, which the estimator no longer models.
OPTIONS = {
    **{name: Options(**keywords) for name, keywords in set_ups.KEYWORDS.items() if keywords["compute"] == "decoded"},
    **dict.fromkeys(("BF16", "BF16 eager", "bf16", "BF16, FP32 reduction", "full-bf16", "lora-bf16"), BF16),
    **dict.fromkeys(("weights", "full-mxfp8", "lora-mxfp8"), Options()),
    **dict.fromkeys(("weights and gradients", "full-gradients"), Options(gradients="mxfp8")),
    "BF16, BF16 reduction": BF16._replace(reduce_bytes=2),
    "lora-frozen": Options(frozen="mxfp8"),
}
FUSED = {name: Options(**set_ups.KEYWORDS[name]) for name in ("auto", "frozen-auto")}
# NVLink joins at most 256 H100s. Rates are what a node of 8 GPUs sends.
LINKS = (8, "NVLink", 8 * 370e9), (256, "NVLink", 8 * 370e9), (1024, "InfiniBand", 360e9), (1024, "Ethernet", 11e9)


class Steps(NamedTuple):
    """One job, measured in several set-ups."""

    group: str
    name: str
    trace: Trace
    workload: Workload
    rows: Row


def _read(name: str) -> Row:
    return json.loads((MEASURED / f"{name}.json").read_text())


Jobs = dict[tuple[str, int], tuple[Trace, Workload]]  # by the model's name and the tokens


def jobs_of(cases: dict[str, Case]) -> Jobs:
    jobs: Jobs = {}
    for name, case in cases.items():
        model, workload = build(case.config(), case.lora), Workload(1, checkpointing=case.checkpointing)
        jobs |= {(name, tokens): (Trace(model, tokens, whole_models.SEQUENCE), workload) for tokens in case.tokens}
    return jobs


def whole_model_steps(file: str, jobs: Jobs, group: str) -> Iterator[Steps]:
    measured = _read(file)
    for (name, tokens), job in jobs.items():
        yield Steps(group, f"{file}: {name}, {tokens}", *job, measured[name][f"{tokens} tokens"])


def _built_in(config: LlamaConfig, tokens: int, sequence: int) -> Trace:
    with torch.device("meta"):
        model = Llama(config).bfloat16()
    return Trace(model, tokens, sequence, lambda ids: next_token_loss(model, torch.cat([ids, ids[:, :1]], 1)))


def measured_steps() -> Iterator[Steps]:
    qwen3 = jobs_of({name: case for name, case in whole_models.FITTED.items() if name.startswith("Qwen3")})
    others = jobs_of({name: case for name, case in whole_models.FITTED.items() if not name.startswith("Qwen3")})
    yield from whole_model_steps("whole-models-fitted", qwen3, "Qwen3, **fitted**")
    yield from whole_model_steps("whole-models-fitted", others, "Llama, Phi-4")
    for name in ("1B", "8B"):
        trace = _built_in(fp8_steps.MODELS[name], 16384, 4096)
        yield Steps("`launch/llama.py`", f"fp8-steps: {name}", trace, Workload(1), _read("fp8-steps")[name])
    yield from whole_model_steps("whole-models-held-out", jobs_of(whole_models.HELD_OUT), "More kinds of job")
    yield from whole_model_steps("whole-models", qwen3 | others, "Other hosts")
    yield from whole_model_steps("whole-models-slower-host", qwen3 | others, "A slower host")
    trace = Trace(build(transformers.Qwen3Config(**host_bound.QWEN3_1_7B)), 1024, 1024)
    for ranks in (8, 64):
        name = f"one rank of {ranks}"
        yield Steps("One rank of many", f"host-bound: {name}", trace, Workload(ranks), _read("host-bound")[name])
    trace = _built_in(training.FOUR_LAYERS, 256, 256)
    for ranks in (2, 3):
        rows = _read(f"training-{ranks}")["FSDP2, four TinyLlama layers"]
        yield Steps("Over a socket", f"training-{ranks}", trace, Workload(ranks), rows)
    for task, lora in ("full", None), ("lora", 16):
        trace = Trace(build(Case("Llama", (2048, 8192, 4, 32, 256), ()).config(), lora), 512, 512)
        rows = {name: row for name, row in _read("trainer").items() if name.startswith(task)}
        yield Steps("Over a socket, Trainer and LoRA", "trainer", trace, Workload(2), rows)


def _step(trace: Trace, workload: Workload, options: Options) -> Step:
    return estimate(layers_of(trace, options.compute), workload, options)


def errors(steps: Steps) -> Iterator[Row]:
    group, case, trace, workload, rows = steps
    for name in filter(OPTIONS.get, rows):
        measured, peak = rows[name].get("step_ms") or rows[name]["ms"], rows[name]["peak_bytes"]
        # A socket's speed is known only from the BF16 step, which comes first and is then left out.
        if gives_link := "socket" in group and OPTIONS[name] == BF16:
            sent = _step(trace, workload._replace(node_link=1, latency=0), BF16).link
            workload = workload._replace(node_link=1e3 * sent / measured)
        step = _step(trace, workload, OPTIONS[name])
        row: Row = {"group": group, "case": f"{case}: {name}", "bound": step.bound}
        if not gives_link:
            row |= {"measured_ms": measured, "time_error": round(1e3 * step.expected / measured - 1, 3)}
        yield row | ({"peak_bytes": peak, "memory_error": round(step.memory / peak - 1, 3)} if peak else {})


def errors_of_fused_steps() -> Iterator[Row]:
    """The suite "peers" may have run on another card than the model's, so only its speed-ups are compared."""
    measured = _read("whole-models-peers") if (MEASURED / "whole-models-peers.json").exists() else {}
    for name, case in whole_models.PEERS.items():
        group = '`compute="auto"`, ' + ("LoRA without FSDP2" if case.lora else "one rank of 8")
        # Its collectives send nothing.
        workload = Workload(max(set_ups.RANKS[case.sharding], 1), node_link=math.inf, latency=0)
        for job, rows in measured.get(name, {}).items():
            timed = {set_up: row for set_up, row in rows.items() if "ms" in row}
            if job == "generate" or timed.keys().isdisjoint(FUSED):
                continue
            trace = Trace(build(case.config(), case.lora), int(job.removesuffix(" tokens")), whole_models.SEQUENCE)
            for set_up in filter(FUSED.get, timed):
                step, peak = _step(trace, workload, FUSED[set_up]), timed[set_up]["peak_bytes"]
                row: Row = {"group": group, "case": f"whole-models-peers: {name}, {job}: {set_up}", "bound": step.bound}
                if "BF16" in timed:
                    speed_up = timed["BF16"]["ms"] / timed[set_up]["ms"]
                    modelled = _step(trace, workload, BF16).expected / step.expected
                    row |= {"speed_up": round(speed_up, 3), "speed_up_error": round(modelled / speed_up - 1, 3)}
                yield row | {"peak_bytes": peak, "memory_error": round(step.memory / peak - 1, 3)}


def _table_of_errors(rows: list[Row]) -> Iterator[list[str]]:
    def span(values: list[float]) -> str:
        return f"{min(values):+.0%} to {max(values):+.0%}".replace("-0%", "+0%").replace("-", "−") if values else ""

    for group in dict.fromkeys(row["group"] for row in rows):
        own = [row for row in rows if row["group"] == group]
        keys = "time_error", "speed_up_error", "memory_error"
        spans = (span([row[key] for row in own if key in row]) for key in keys)
        yield [group, str(len(own)), *spans]


def _modelled() -> Iterator[list[str]]:
    trace = Trace(build(Case("Llama", (4096, 14336, 32, 32, 128256), ()).config()), 4096, 4096)
    for ranks, link, network in LINKS:
        options = BF16, Options(), Options(gradients="mxfp8"), Options("auto", "mxfp8")
        baseline, *others = (_step(trace, Workload(ranks, network=network), each).expected for each in options)
        yield [f"{ranks:,}", link, f"{1e3 * baseline:,.0f} ms", *(f"{baseline / other:.2f}" for other in others)]


def _with_rows(page: str, first_heading: str, rows: list[list[str]]) -> str:
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, count = re.subn(rf"(?m)^(\| {first_heading} \|.*\n.*\n)(\|.*\n)*", lambda match: match[1] + body, page)
    if count != 1:
        raise SystemExit(f"--page must have one table that starts with {first_heading}; pass docs/estimator.md")
    return page


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument("--page", type=Path, metavar="FILE", help="rewrite the tables of this page")
    args = parser.parse_args()
    rows = [row for steps in measured_steps() for row in errors(steps)] + list(errors_of_fused_steps())
    modelled = list(_modelled())
    table = list(_table_of_errors(rows))
    print(*rows, *table, *modelled, sep="\n")
    results: dict[str, Any] = {"version": 3, "transformers": transformers.__version__, "errors": rows}
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "estimates.json").write_text(json.dumps(results | {"modelled": modelled}, indent=1) + "\n")
    if args.page:
        args.page.write_text(_with_rows(_with_rows(args.page.read_text(), "Steps", table), "GPUs", modelled))


if __name__ == "__main__":
    main()
