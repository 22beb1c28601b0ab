"""Training steps of whole transformers models: mxshard against its peers and BF16, in one process.

    python -m benchmarks.whole_models
    python -m benchmarks.whole_models --suite interfaces --varying
    python -m benchmarks.whole_models --suite few-tokens --generate
    python -m benchmarks.whole_models --models Qwen3-8B --tokens 2048 --set-ups BF16 auto --interfaces graph --profile
    torchrun --nproc-per-node 2 -m benchmarks.whole_models --suite link

A row's "start_s" lasts until its first step has ended. Point TRITON_CACHE_DIR at an empty folder to see the compiling.
Runs with `--layers 2` need little memory, so several at once can fill the compilers' caches for a later run.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import mxshard as mx
from benchmarks.cases import SEQUENCE, SUITES, Case
from benchmarks.ranks import first_rank_of, run_alone_or_as_a_rank
from benchmarks.set_ups import INTERFACES, RANKS, SET_UPS, Trainer
from benchmarks.step_meters import Clock, Profiler, ReceivedBytes
from benchmarks.timing import Row, environment, save
from mxshard.cli.world import Parser, Refusal, positive

NEW_TOKENS = 12

# Takes a step on each batch, calls its second argument after each, and returns a loss.
Steps = Callable[[Sequence[Tensor], Callable[[], None]], float]
Measure = Callable[[Steps, Case, int, Row], None]


class Benchmark:
    """Builds each set-up anew, and frees it before the next. One that fails is reported, and the others go on.

    Attributes:
        results: By the model, the job (such as "4096 tokens") and the set-up. They are saved after each line.
    """

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self._args = args
        self._device = device
        self._ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._is_first_rank = self._ranks == 1 or dist.get_rank() == 0
        suffix = f"-{self._ranks}" * (self._ranks > 1) + "-shrunk" * args.shrink + "-cut" * bool(args.layers)
        self._path = args.output / f"whole-models-{args.suite}{suffix}.json"
        self._left_over = 0  # the memory that earlier set-ups and cuBLAS still hold
        self._began = 0.0  # when the work for the current row began
        self.results: dict[str, Any] = {"new_tokens": NEW_TOKENS, "optimizer": args.optimizer, "failures": []}

    def run(self, model: str, case: Case, measure: Measure) -> None:
        parts = [case] if case.interface == "loop" else [case._replace(tokens=(each,)) for each in case.tokens]
        with first_rank_of(RANKS[case.sharding], self._device):
            for set_up, part in itertools.product(case.set_ups, parts):
                self._free_memory()
                try:
                    self._run_set_up(model, part, set_up, measure)
                except Exception as error:
                    if not isinstance(error, torch.OutOfMemoryError):
                        traceback.print_exc()
                    failure = f"{model}, {set_up}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
                    self.results["failures"].append(failure)
                    self._say(f"FAILED {failure}")
        self._free_memory()

    def _run_set_up(self, model: str, case: Case, set_up: str, measure: Measure) -> None:
        with contextlib.ExitStack() as undo:
            self._began = time.perf_counter()
            trainer = Trainer(case, set_up, self._args.optimizer, self._device, undo)
            jobs: dict[str, tuple[Steps, int]] = {
                f"{each} tokens": (trainer.train, each) for each in sorted(case.tokens)
            }
            if self._args.generate and case.interface == "loop" and set_up != "best":  # its head gives no logits
                jobs["generate"] = functools.partial(trainer.generate, new_tokens=NEW_TOKENS), 16
            for job, (steps, tokens) in jobs.items():
                rows = self.results.setdefault(model, {}).setdefault(job, {})
                row = dict(rows.get(set_up, {}))
                measure(steps, case, tokens, row)
                rows[set_up] = row
                self._say(f"{model:24} {job:>12}  {set_up:17} {_described(row, rows.get('BF16', {}))}")
                self._began = time.perf_counter()

    def time(self, steps: Steps, case: Case, tokens: int, row: Row) -> None:
        """A shared host drifts, so the best step counts. If batches vary, it is the mean of a second pass over them."""
        batches = case.batches(tokens, self._args.steps, self._device)
        warm_up = batches if case.varies else batches[:1]
        seconds_to_build = time.perf_counter() - self._began
        clock = Clock(self._device, 0 if case.interface == "graph" else len(warm_up))
        loss = steps(warm_up + batches, clock.after_step)
        if not math.isfinite(loss):
            raise FloatingPointError(f"the loss is {loss}")
        times = row.get("all_ms", []) + clock.times[len(warm_up) :]
        peak = torch.cuda.max_memory_allocated() - self._left_over if self._device.type == "cuda" else 0
        row.update(ms=round(statistics.mean(times), 1) if case.varies else min(times), all_ms=times, peak_bytes=peak)
        row.update(loss=round(loss, 4))
        row.setdefault("start_s", round(seconds_to_build + clock.times[0] / 1e3, 1))
        row.setdefault("warm_up_ms", clock.times[: len(warm_up)])
        if self._ranks > 1:
            with ReceivedBytes(self._ranks) as received:
                steps(batches[:1], lambda: None)
            row["received_bytes"] = round(received.total)

    def profile(self, steps: Steps, case: Case, tokens: int, row: Row) -> None:
        profiler = Profiler(self._device)
        steps(case.batches(tokens, 1, self._device) * profiler.STEPS, profiler.after_step)
        row.update(profiler.kernels())

    def _free_memory(self) -> None:
        while gc.collect():  # a cycle may be held by a tensor of another
            pass
        torch.cuda.empty_cache()
        left_over = torch.cuda.memory_allocated() if self._device.type == "cuda" else 0
        if left_over > self._left_over + 1e9:
            print(f"Earlier set-ups still hold {left_over / 1e9:.1f} GB, which is not counted.", flush=True)
        self._left_over = left_over

    def _say(self, line: str) -> None:
        if self._is_first_rank:
            print(line, flush=True)
            save(self._path, self.results)


def _described(row: Row, baseline: Row) -> str:
    if "kernels" in row:
        lines = [f"{each['ms']:9.2f} ms {each['launches']:5}  {each['name']}" for each in row["kernels"]]
        return "\n".join([f"{row['gpu_ms']} ms in {row['launches']} launches", *lines])
    line = f"started in {row['start_s']:4.1f} s  loss {row['loss']:7.3f} {row['ms']:8.1f} ms"
    line += f" {row['peak_bytes'] / 1e9:6.1f} GB"
    if "ms" in baseline:
        line += f"  speed-up {baseline['ms'] / row['ms']:.2f}"
    for name, key in ("memory", "peak_bytes"), ("bytes", "received_bytes"):
        if baseline.get(key):
            line += f"  {name} {row[key] / baseline[key]:.3f}"
    return line


def chosen_cases(args: argparse.Namespace) -> dict[str, Case]:
    """A case is named after its model, and after whatever about it is not that model's own."""
    cases = {}
    for model in args.models or SUITES[args.suite]:
        own = SUITES[args.suite][model]
        case = own.shrunk() if args.shrink else own
        case = case.cut_to(args.layers) if args.layers else case
        case = case._replace(tokens=args.tokens or case.tokens, set_ups=args.set_ups or case.set_ups)
        shardings = args.shardings or [own.sharding]
        for sharding, interface in itertools.product(shardings, args.interfaces or [own.interface]):
            words = [model, *(word for word in (sharding, interface) if word not in (own.sharding, own.interface))]
            name = ", ".join(words + ["varying"] * args.varying)
            cases[name] = case._replace(sharding=sharding, interface=interface, varies=args.varying)
    return cases


def _check(args: argparse.Namespace, device: torch.device) -> None:
    if device.type != "cuda" and not args.shrink:
        raise Refusal("this benchmark needs a CUDA device; pass --shrink to try it on the CPU")
    if unknown := set(args.models or ()) - SUITES[args.suite].keys():
        raise Refusal(f"--models has {sorted(unknown)}; choose from {list(SUITES[args.suite])}")
    if any(tokens < 2 or (tokens > SEQUENCE and tokens % SEQUENCE) for tokens in args.tokens or ()):
        raise Refusal(f"--tokens must be from 2 to {SEQUENCE}, or multiples of {SEQUENCE}")
    for name, case in chosen_cases(args).items():
        if dist.is_initialized() and (RANKS[case.sharding] != 1 or case.interface != "loop"):
            raise Refusal(f"{name} is for one process; under torchrun, time a loop with --shardings fsdp2 or zero")
        if case.interface == "graph" and (case.varies or device.type != "cuda"):
            raise Refusal("a graph needs a CUDA device and fixed shapes; choose another interface")
        needed = ["zero"] if case.interface == "DeepSpeed" else ["autocast", "plain"]
        if case.interface not in ("loop", "graph") and case.sharding not in needed:
            raise Refusal(f"{case.interface} cannot train under {case.sharding}; pass --shardings {needed[0]}")


def make_parser() -> Parser:
    parser = Parser("python -m benchmarks.whole_models", __doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--suite", choices=SUITES, default="peers", help="default: peers")
    add("--models", nargs="+", metavar="NAME", help="default: all of the suite")
    add("--tokens", nargs="+", type=int, metavar="COUNT", help="default: each model's own")
    add("--set-ups", nargs="+", choices=SET_UPS, metavar="NAME", help=f"of {', '.join(SET_UPS)}")
    add("--shardings", nargs="+", choices=RANKS, help="default: each model's own")
    add("--interfaces", nargs="+", choices=INTERFACES, help="default: each model's own")
    add("--optimizer", choices=["torch", "AdamW"], default="torch", help="for all of mxshard's set-ups")
    add("--varying", action="store_true", help="give each step another count of tokens")
    add("--layers", type=positive, help="cut each model to so many")
    add("--steps", type=positive, default=4, help="timed in a round, after one that is not (default: 4)")
    add("--rounds", type=int, default=1, help="how often the set-ups take turns; 0 only profiles (default: 1)")
    add("--generate", action="store_true", help="also time generate()")
    add("--profile", action="store_true", help="after all the timing, list the kernels of a step")
    add("--shrink", action="store_true", help="make the models tiny, to try the command")
    add("--output", type=Path, default=Path("results"), metavar="FOLDER")
    return parser


def main(args: argparse.Namespace, device: torch.device) -> None:
    _check(args, device)
    print(environment(), f"transformers {transformers.__version__}, mxshard in {mx.__path__[0]}", flush=True)
    benchmark = Benchmark(args, device)
    cases = chosen_cases(args)
    gc.freeze()  # so that collections skip what has been imported
    for model, case in cases.items():
        for _ in range(args.rounds):
            benchmark.run(model, case, benchmark.time)
    # Once the profiler has run, every launch of the process costs more host time.
    for model, case in cases.items() if args.profile else ():
        benchmark.run(model, case, benchmark.profile)
    if failures := benchmark.results["failures"]:
        raise Refusal("\n".join(["these failed:", *failures]))


if __name__ == "__main__":
    run_alone_or_as_a_rank(make_parser(), main)
