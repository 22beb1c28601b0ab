"""Held-out loss with mxshard, against BF16 from the same seeds, on the Python source of the installed torch.

    python -m benchmarks.held_out_loss large
    python -m benchmarks.held_out_loss small --jobs 4
    python -m benchmarks.held_out_loss fine-tuning --jobs 7
    torchrun --nproc-per-node 2 -m benchmarks.held_out_loss gradients

"noise" is BF16 from a start that is perturbed by 0.1%. "AdamW" is BF16 with mxshard's optimizer.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import statistics
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.cases import Case
from benchmarks.corpus import Corpus, read_corpus
from benchmarks.loss_runs import SET_UPS, Choices, Experiment, train
from benchmarks.ranks import run_alone_or_as_a_rank
from benchmarks.timing import Row, save
from mxshard.cli.world import Parser, Refusal, positive

_VOCABULARY = 8192
_EXPERTS = {"moe_intermediate_size": 704, "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_SMALL = Experiment(
    Case("Llama", (512, 1408, 4, 8, _VOCABULARY), ()),
    steps=800,
    warm_up=1 / 3,
    batch=(16, 512),
    comparisons={(1e-3, 0.95): ("BF16", "AdamW", "everything", "noise"), (1e-3, 0.999): ("BF16", "AdamW")},
    is_compiled=True,
)
_FINE_TUNING = Experiment(
    "HuggingFaceTB/SmolLM2-135M",
    steps=200,
    warm_up=0.1,
    batch=(8, 512),
    comparisons={
        (2e-4, 0.95): ("BF16", "AdamW", "everything"),
        (2e-5, 0.95): ("BF16", "everything"),
        (2e-4, 0.999): ("BF16", "AdamW"),
    },
    is_compiled=True,
)
EXPERIMENTS = {
    "large": Experiment(
        Case("Qwen3", (2048, 8192, 5, 16, _VOCABULARY), ()),
        steps=320,
        warm_up=1 / 3,
        batch=(16, 1024),
        comparisons={(3e-4, 0.95): ("auto+AdamW", "BF16", "noise")},
        seeds=1,
        evaluations=10,
        is_sharded=True,
    ),
    "small": _SMALL,
    "experts": _SMALL._replace(
        model=Case("Qwen3Moe", (512, 1408, 4, 8, _VOCABULARY), (), _EXPERTS),
        comparisons={(1e-3, 0.95): ("BF16", "everything", "noise")},
        is_sharded=True,
    ),
    "fine-tuning": _FINE_TUNING,
    "four-bits": _FINE_TUNING._replace(comparisons={(2e-4, 0.95): ("BF16", "NVFP4", "MXFP4")}, casts_afterwards=True),
    "gradients": _FINE_TUNING._replace(comparisons={(2e-4, 0.95): ("BF16", "everything")}, seeds=1, is_compiled=False),
}


def chosen_experiment(args: argparse.Namespace) -> Experiment:
    experiment = EXPERIMENTS[args.experiment]
    if args.shrink:
        model = experiment.model if isinstance(experiment.model, str) else experiment.model.shrunk()
        experiment = experiment._replace(model=model, steps=4, batch=(2, 16), held_out_tokens=32, is_compiled=False)
    if args.set_ups:
        experiment = experiment._replace(comparisons=dict.fromkeys(experiment.comparisons, tuple(args.set_ups)))
    given = {name: getattr(args, name) for name in ("model", "steps", "seeds", "is_compiled")}
    return experiment._replace(**{name: value for name, value in given.items() if value is not None})


def speed_up_at_equal_loss(baseline: list[Row], other: list[Row]) -> float:
    """The times in which both curves reach the higher of their best losses, by interpolation."""
    target = max(min(point["loss"] for point in curve) for curve in (baseline, other))

    def seconds_to_reach(curve: list[Row]) -> float:
        first = next(number for number, point in enumerate(curve) if point["loss"] <= target)
        around = [curve[first], curve[max(first - 1, 0)]]
        return float(np.interp(target, [each["loss"] for each in around], [each["seconds"] for each in around]))

    return round(seconds_to_reach(baseline) / seconds_to_reach(other), 3)


def against_bf16(runs: list[Row]) -> Row:
    """By the rate, the beta and the name: each seed's loss above BF16's, in percent, and any curve's speed-up."""
    runs = sorted(runs, key=lambda run: run["seed"])
    baselines = {(run["seed"], run["rate"], run["beta2"]): run for run in runs if run["set_up"] == "BF16"}
    rows: dict[str, Row] = {}
    for run in runs:
        baseline = baselines.get((run["seed"], run["rate"], run["beta2"]))
        for name, loss in run["losses"].items():
            if baseline is None or name == "BF16":
                continue
            row = rows.setdefault(f"rate {run['rate']:g}, beta2 {run['beta2']}, {name}", {"percent": []})
            row["percent"].append(round(100 * (loss / baseline["losses"]["BF16"] - 1), 3))
            row["mean"] = round(statistics.mean(row["percent"]), 3)
            if len(run["curve"]) > 2 and loss == run["curve"][-1]["loss"]:
                speed_up = speed_up_at_equal_loss(baseline["curve"], run["curve"])
                row.setdefault("speed_up_at_equal_loss", []).append(speed_up)
    return rows


def _corpus_of(experiment: Experiment, args: argparse.Namespace) -> Corpus:
    vocabulary = experiment.model if isinstance(experiment.model, str) else experiment.model.sizes[4]
    return read_corpus(vocabulary, 100 if args.shrink else None)


def _runs(
    experiment: Experiment, args: argparse.Namespace, device: torch.device
) -> Iterator[tuple[Choices, Callable[[], Row]]]:
    """Each call returns the run's results, or raises its error."""
    all_choices = [
        Choices(seed, rate, beta2, set_up)
        for seed in range(experiment.seeds)
        for (rate, beta2), set_ups in experiment.comparisons.items()
        for set_up in set_ups
    ]
    if args.jobs == 1:
        corpus = _corpus_of(experiment, args)
        yield from ((each, functools.partial(train, experiment, each, corpus, device)) for each in all_choices)
        return
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for _ in range(args.jobs):  # so that they import while the text is read
            pool.submit(int)
        corpus = _corpus_of(experiment, args)
        futures = {pool.submit(train, experiment, each, corpus, device): each for each in all_choices}
        yield from ((futures[future], future.result) for future in as_completed(futures))


def main(args: argparse.Namespace, device: torch.device) -> None:
    experiment = chosen_experiment(args)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if device.type != "cuda" and not args.shrink:
        raise Refusal("this benchmark needs a CUDA device; pass --shrink to try it on the CPU")
    if args.jobs > 1 and (ranks > 1 or experiment.evaluations > 1):
        raise Refusal("--jobs is for one rank, and for experiments that are not timed; leave it out")
    if args.experiment == "gradients" and ranks == 1:
        raise Refusal("gradients are cast only between ranks; start two or more with torchrun")
    if experiment.batch[0] % ranks:
        raise Refusal(f"{ranks} ranks cannot share {experiment.batch[0]} sequences; start a number that divides them")
    is_first_rank = ranks == 1 or dist.get_rank() == 0
    settings = {name: value for name, value in experiment._asdict().items() if name != "comparisons"}
    results: Row = {"settings": settings | {"ranks": ranks, "jobs": args.jobs}, "runs": [], "failures": []}
    for choices, result in _runs(experiment, args, device):
        try:
            results["runs"].append(run := result())
            if not np.isfinite(run["curve"][-1]["loss"]):
                raise FloatingPointError(f"the losses are {results['runs'].pop()['losses']}")
            line = f"{choices}: {run['losses']} after {run['curve'][-1]['seconds']:.1f} s"
        except Exception as error:
            traceback.print_exc()
            results["failures"].append(line := f"FAILED {choices}: {error!r}"[:300])
        results["against_bf16"] = against_bf16(results["runs"])
        if experiment.evaluations > 1:
            results["loss-curves"] = {run["set_up"]: run["curve"] for run in results["runs"] if not run["seed"]}
        if is_first_rank:
            print(line, flush=True)
            save(args.output / f"loss-{args.experiment}{'-shrunk' * args.shrink}.json", results)
    for name, row in results["against_bf16"].items() if is_first_rank else ():
        print(f"{name}: {row}", flush=True)
    if results["failures"]:
        raise Refusal("\n".join(["some runs failed:", *results["failures"]]))


def make_parser() -> Parser:
    parser = Parser("python -m benchmarks.held_out_loss", __doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("experiment", choices=EXPERIMENTS, help="it has the defaults of the other options")
    add("--model", metavar="NAME_OR_FOLDER", help="a pretrained one to start from")
    add("--set-ups", nargs="+", choices=SET_UPS)
    add("--steps", type=int, help="0 evaluates the start")
    add("--seeds", type=positive)
    add("--eager", dest="is_compiled", action="store_false", default=None, help="do not compile BF16's blocks")
    add("--jobs", type=positive, default=1, help="runs at a time, since a small one alone leaves the GPU waiting")
    add("--shrink", action="store_true", help="make all of it tiny, to try the command")
    add("--output", type=Path, default=Path("results"), metavar="FOLDER")
    return parser


if __name__ == "__main__":
    run_alone_or_as_a_rank(make_parser(), main)
