"""Training steps of whole transformers models, as one rank of 8 or on one GPU: mxshard against its peers and BF16.

python -m benchmarks.whole_models
python -m benchmarks.whole_models --models Qwen3-8B --tokens 4096 --set-ups BF16 auto --profile
python -m benchmarks.whole_models --suite held-out
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.profiler import DeviceType, ProfilerActivity

import mxshard as mx
from benchmarks.set_ups import RANKS, SET_UPS, Trainer, first_rank_of
from benchmarks.steps import save
from benchmarks.timing import Call, Row, environment

SEQUENCE = 2048
NEW_TOKENS = 12
_KERNELS_SHOWN = 30


class Case(NamedTuple):
    """A model that is cut to a part of its layers keeps that part of its vocabulary."""

    kind: str
    sizes: tuple[int, int, int, int, int]  # the width, the width inside an MLP, layers, heads and vocabulary
    tokens: tuple[int, ...]
    settings: Mapping[str, Any] = {}
    set_ups: tuple[str, ...] = ("BF16", "decoded", "fp8", "auto")
    lora: int | None = None
    checkpointing: bool = False
    sharding: str = "fsdp2"

    def config(self) -> Any:
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
        settings = {"num_key_value_heads": 8, "use_cache": False, "pad_token_id": 0, **self.settings}
        return getattr(transformers, f"{self.kind}Config")(**dict(zip(names, self.sizes, strict=True)), **settings)

    def shrunk(self) -> Case:
        heads = self.sizes[3]
        small = {"head_dim": 16, "moe_intermediate_size": 64, "num_experts": 16, "num_local_experts": 8}
        settings = {name: small.get(name, value) for name, value in self.settings.items()}
        return self._replace(sizes=(8 * heads, 64, 2, heads, 256), tokens=(32,), settings=settings)


_TIED = {"tie_word_embeddings": True}
_QWEN3_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN3_EXPERTS |= {"num_key_value_heads": 4, "head_dim": 128}
_PHI = {"num_key_value_heads": 10, "eos_token_id": 1}
_GPT_OSS = {"num_local_experts": 32}

_WITH_PEERS = {
    "Qwen3-8B": Case("Qwen3", (4096, 12288, 36, 32, 151936), (2048, 4096, 8192)),
    "Qwen3-1.7B": Case("Qwen3", (2048, 6144, 28, 16, 151936), (4096, 16384), _TIED),
    "Qwen3-30B-A3B/4": Case("Qwen3Moe", (2048, 768, 12, 32, 37984), (4096, 16384), _QWEN3_EXPERTS),
    # Tune nothing to these.
    "Llama-3-8B/4": Case("Llama", (4096, 14336, 8, 32, 32064), (8192,)),
    "Gemma-2-9B/7": Case("Gemma2", (3584, 14336, 6, 16, 36608), (8192,)),
    "Gemma-3-12B/8": Case("Gemma3Text", (3840, 15360, 6, 16, 32776), (8192,), {"sliding_window": 1024}),
    "Phi-4/4": Case("Phi3", (5120, 17920, 10, 40, 25088), (8192,), _PHI),
    "gpt-oss-20b/6": Case("GptOss", (2880, 2880, 4, 64, 33512), (8192,), _GPT_OSS),
}
_IN_FULL: dict[str, Any] = {"sharding": "one-of-8", "set_ups": ("BF16", "Liger", "best", "auto")}
_LORA: dict[str, Any] = {
    "sharding": "plain",
    "lora": 16,
    "set_ups": ("BF16", "Liger", "best", "frozen-auto", "frozen-nvfp4-auto"),
}
PEERS = {name: case._replace(**_IN_FULL) for name, case in _WITH_PEERS.items()} | {
    "Qwen3-8B+LoRA": _WITH_PEERS["Qwen3-8B"]._replace(tokens=(4096, 8192), **_LORA),
    "Llama-3-8B/4+LoRA": _WITH_PEERS["Llama-3-8B/4"]._replace(**_LORA),
}

# The estimator is fitted to those of Qwen3.
FITTED = {
    "Qwen3-1.7B": Case("Qwen3", (2048, 6144, 28, 16, 151936), (128, 1024, 4096, 8192), _TIED),
    "Qwen3-8B/4": Case("Qwen3", (4096, 12288, 9, 32, 37984), (128, 1024, 4096, 16384)),
    "Qwen3-30B-A3B/16": Case("Qwen3Moe", (2048, 768, 3, 32, 9496), (128, 4096, 16384), _QWEN3_EXPERTS),
    "Llama-3.2-3B/2": Case("Llama", (3072, 8192, 14, 24, 64128), (2048, 8192), _TIED),
    "Phi-4/8": Case("Phi3", (5120, 17920, 5, 40, 12544), (2048, 8192), _PHI),
}

# These check the estimator, so fit nothing to them. Those that compile kernels of their own come last.
_TWO, _WITH_FROZEN = ("BF16", "auto"), ("BF16", "frozen", "frozen-auto", "frozen-nvfp4")
_LLAMA = Case("Llama", (4096, 14336, 4, 32, 16032), (16384,), set_ups=_TWO)
HELD_OUT = {
    "Llama-3-8B/8, checkpointing": _LLAMA._replace(checkpointing=True),
    "Llama-3-8B/8, LoRA": _LLAMA._replace(lora=16, set_ups=_WITH_FROZEN),
    "Llama-3-8B/8, LoRA, checkpointing": _LLAMA._replace(lora=16, checkpointing=True, set_ups=("BF16", "frozen-auto")),
    "Pythia-6.9B/8": Case("GPTNeoX", (4096, 16384, 4, 32, 6304), (8192,), set_ups=_TWO),
    "Gemma-2-9B/7": Case("Gemma2", (3584, 14336, 6, 16, 36608), (8192,), set_ups=_TWO),
    "Mixtral-8x7B/32": Case("Mixtral", (4096, 14336, 1, 32, 1000), (16384,), set_ups=_TWO),
    "gpt-oss-20b/12": Case("GptOss", (2880, 2880, 2, 64, 16768), (8192,), _GPT_OSS, _TWO),
}
SUITES = {"peers": PEERS, "fitted": FITTED, "held-out": HELD_OUT}


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated() if device.type == "cuda" else 0


def _batch(tokens: int, case: Case, device: torch.device) -> torch.Tensor:
    shape = max(tokens // SEQUENCE, 1), min(tokens, SEQUENCE)
    return torch.randint(1, case.sizes[4], shape, generator=torch.Generator().manual_seed(tokens)).to(device)


def time_calls(call: Call, count: int, device: torch.device) -> list[float]:
    """In milliseconds."""
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(count):
        synchronize()
        began = time.perf_counter()
        call()
        synchronize()
        times.append(round(1e3 * (time.perf_counter() - began), 1))
    return times


def profile_kernels(call: Call, device: torch.device) -> Row:
    """The kernels, copies and fills of one call, the longest first. On the CPU, its operators."""
    is_gpu = device.type == "cuda"
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profile:
        time_calls(call, 1, device)
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profile.events():
        if (event.device_type == DeviceType.CUDA) == is_gpu and not event.is_user_annotation:
            microseconds[event.name] += event.time_range.elapsed_us() if is_gpu else event.self_cpu_time_total
            launches[event.name] += 1
    longest = microseconds.most_common(_KERNELS_SHOWN)
    return {
        "gpu_ms": round(microseconds.total() / 1e3, 1),
        "launches": launches.total(),
        "kernels": [{"name": name, "ms": round(us / 1e3, 2), "launches": launches[name]} for name, us in longest],
    }


class Benchmark:
    """Builds each set-up anew, and frees it before the next. One that fails is reported, and the others go on.

    Attributes:
        results: By the model, the job (such as "4096 tokens") and the set-up. They are saved after each line.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._device = torch.device(args.device)
        self._path = args.output / f"whole-models-{args.suite}{'-shrunk' * args.shrink}.json"
        self._left_over = 0  # the memory that earlier set-ups and cuBLAS still hold
        self.results: dict[str, Any] = {"new_tokens": NEW_TOKENS, "optimizer": args.optimizer, "failures": []}

    def run(self, model: str, case: Case, measure: Callable[[Call, Trainer, Row, Row], str]) -> None:
        with first_rank_of(RANKS[case.sharding], self._device):
            for set_up in case.set_ups:
                self._free_memory()
                try:
                    self._run_set_up(model, case, set_up, measure)
                except Exception as error:
                    if not isinstance(error, torch.OutOfMemoryError):
                        traceback.print_exc()
                    failure = f"{model}, {set_up}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
                    self.results["failures"].append(failure)
                    self._say(f"FAILED {failure}")

    def _run_set_up(
        self, model: str, case: Case, set_up: str, measure: Callable[[Call, Trainer, Row, Row], str]
    ) -> None:
        with contextlib.ExitStack() as undo:
            began = time.perf_counter()
            trainer = Trainer(case, set_up, self._args.optimizer, self._device, undo)
            jobs = {
                f"{tokens} tokens": functools.partial(trainer.step, _batch(tokens, case, self._device))
                for tokens in sorted(case.tokens)
            }
            if self._args.generate and set_up != "best":  # its head gives no logits
                jobs["generate"] = functools.partial(trainer.generate, _batch(16, case, self._device), NEW_TOKENS)
            for job, call in jobs.items():
                call()
                seconds_to_start = time.perf_counter() - began
                rows = self.results.setdefault(model, {}).setdefault(job, {})
                row = rows.get(set_up, {})
                line = measure(call, trainer, row, row if set_up == "BF16" else rows.get("BF16", {}))
                rows[set_up] = row
                self._say(f"{model:24} {job:>12}  {set_up:17} started in {seconds_to_start:3.0f} s  {line}")
                began = time.perf_counter()
            if not trainer.loss.isfinite():
                raise FloatingPointError(f"the loss is {trainer.loss.item()}")

    def time(self, call: Call, trainer: Trainer, row: Row, baseline: Row) -> str:
        """A shared host drifts, so the best step counts."""
        is_gpu = self._device.type == "cuda"
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        times = row.get("all_ms", []) + time_calls(call, self._args.steps, self._device)
        peak = torch.cuda.max_memory_allocated() - self._left_over if is_gpu else 0
        row.update(ms=min(times), all_ms=times, peak_bytes=peak, loss=round(trainer.loss.item(), 4))
        line = f"loss {row['loss']:7.3f} {row['ms']:8.1f} ms {peak / 1e9:6.1f} GB"
        if baseline:
            line += f"  speed-up {baseline['ms'] / row['ms']:.2f}  memory {peak / (baseline['peak_bytes'] or 1):.2f}"
        return line

    def profile(self, call: Call, trainer: Trainer, row: Row, baseline: Row) -> str:
        call()  # the first step also makes the optimizer's state, and the second may still prepare things
        row.update(profile_kernels(call, self._device))
        lines = [f"{row['gpu_ms']} ms in {row['launches']} launches"]
        for kernel in row["kernels"]:
            name = kernel["name"].replace("at::native::", "").replace("(anonymous namespace)::", "")
            lines.append(f"{kernel['ms']:9.2f} ms {kernel['launches']:5}  {name.removeprefix('void ')[:100]}")
        return "\n".join(lines)

    def _free_memory(self) -> None:
        while gc.collect():  # a cycle may be held by a tensor of another
            pass
        torch.cuda.empty_cache()
        left_over = _allocated(self._device)
        if left_over > self._left_over + 1e9:
            print(f"Earlier set-ups still hold {left_over / 1e9:.1f} GB, which is not counted.", flush=True)
        self._left_over = left_over

    def _say(self, line: str) -> None:
        print(line, flush=True)
        save(self._path, self.results)


def chosen_cases(args: argparse.Namespace) -> dict[str, Case]:
    """A case is named after its model, and after its sharding if that is not the model's own."""
    cases = {}
    for model in args.models or SUITES[args.suite]:
        case = SUITES[args.suite][model]
        case = case.shrunk() if args.shrink else case
        case = case._replace(tokens=args.tokens or case.tokens, set_ups=args.set_ups or case.set_ups)
        for sharding in args.shardings or [case.sharding]:
            cases[model if sharding == case.sharding else f"{model}, {sharding}"] = case._replace(sharding=sharding)
    return cases


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.whole_models", description=__doc__)
    add = parser.add_argument
    add("--suite", choices=SUITES, default="peers", help="the other two are the estimator's (default: peers)")
    add("--models", nargs="+", metavar="NAME", help="default: all of the suite")
    add("--tokens", nargs="+", type=int, metavar="COUNT", help="default: each model's own")
    add("--set-ups", nargs="+", choices=SET_UPS, help="default: each model's own")
    add("--shardings", nargs="+", choices=RANKS, help="default: each model's own")
    add(
        "--optimizer",
        default="torch",
        metavar="NAME",
        help="one of mxshard's, for its set-ups (default: torch's AdamW)",
    )
    add("--steps", type=int, default=4, help="timed in a round, after one that is not (default: 4)")
    add("--rounds", type=int, default=1, help="how often the set-ups take turns; 0 only profiles (default: 1)")
    add("--generate", action="store_true", help="also time generate()")
    add("--profile", action="store_true", help="after all the timing, list the kernels of a step")
    add("--shrink", action="store_true", help="make the models tiny, to try the command")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args = parser.parse_args()
    if args.device != "cuda" and not args.shrink:
        parser.error("this benchmark needs a CUDA device; pass --shrink to try it on the CPU")
    if unknown := set(args.models or ()) - SUITES[args.suite].keys():
        parser.error(f"--models has {sorted(unknown)}; choose from {list(SUITES[args.suite])}")
    if any(tokens < 2 or (tokens > SEQUENCE and tokens % SEQUENCE) for tokens in args.tokens or ()):
        parser.error(f"--tokens must be from 2 to {SEQUENCE}, or multiples of {SEQUENCE}")
    if args.optimizer != "torch" and not hasattr(mx, args.optimizer):
        parser.error(f"--optimizer is {args.optimizer}, which mxshard does not have; name one of its optimizers")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    print(environment(), f"transformers {transformers.__version__}, mxshard in {mx.__path__[0]}", flush=True)
    benchmark = Benchmark(args)
    cases = chosen_cases(args)
    gc.freeze()  # so that collections skip what has been imported
    for model, case in cases.items():
        for _ in range(args.rounds):
            benchmark.run(model, case, benchmark.time)
    # Once the profiler has run, every launch of the process costs more host time.
    for model, case in cases.items() if args.profile else ():
        benchmark.run(model, case, benchmark.profile)
    if failures := benchmark.results["failures"]:
        raise SystemExit("\n".join(["These failed:", *failures]))


if __name__ == "__main__":
    main()
