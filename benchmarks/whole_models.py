"""Whole transformers models under FSDP2 on one rank: a step, and `generate()`, under each `compute` against BF16.

python -m benchmarks.whole_models
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxshard as mx
from benchmarks.steps import save
from benchmarks.timing import Row
from mxshard.cli.world import Parser, Refusal, World, positive, run

SEQUENCE, NEW_TOKENS = 2048, 12
SET_UPS = "BF16", "decoded", "fp8", "auto"


def _config(kind: str, width: int, inner: int, layers: int, heads: int, vocabulary: int, **others: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    options = {"num_attention_heads": heads, "num_key_value_heads": 8, "use_cache": False, "pad_token_id": 0} | others
    return getattr(transformers, f"{kind}Config")(**sizes, **options)


_QWEN3_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN3_EXPERTS |= {"num_key_value_heads": 4, "head_dim": 128}

# A model that is cut to a part of its layers keeps that part of its vocabulary.
MODELS = {
    "Qwen3-1.7B": (_config("Qwen3", 2048, 6144, 28, 16, 151936, tie_word_embeddings=True), (128, 1024, 4096, 8192)),
    "Qwen3-8B/4": (_config("Qwen3", 4096, 12288, 9, 32, 37984), (128, 1024, 4096, 16384)),
    "Qwen3-30B-A3B/16": (_config("Qwen3Moe", 2048, 768, 3, 32, 9496, **_QWEN3_EXPERTS), (128, 4096, 16384)),
    "Llama-3.2-3B/2": (_config("Llama", 3072, 8192, 14, 24, 64128, tie_word_embeddings=True), (2048, 8192)),
    "Phi-4/8": (_config("Phi3", 5120, 17920, 5, 40, 12544, num_key_value_heads=10, eos_token_id=1), (2048, 8192)),
}


class Trainer:
    """One model. mxshard is switched on for a round at a time, so all set-ups share its memory."""

    def __init__(self, config: Any, liger: bool = False) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config)
        if liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.model)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)

    def batch(self, tokens: int) -> torch.Tensor:
        shape = max(tokens // SEQUENCE, 1), min(tokens, SEQUENCE)
        return torch.randint(1, self.model.config.vocab_size, shape, device="cuda")

    def step(self, ids: torch.Tensor) -> None:
        self.loss = self.model(ids, labels=ids).loss
        self.loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def generate(self, ids: torch.Tensor) -> None:
        self.model.generate(ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, use_cache=True)
        self.model.reshard()

    @contextlib.contextmanager
    def set_up(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if name != "BF16":
                undo.callback(mx.enable_fsdp(self.model, compute=name).remove)
            yield


def milliseconds(call: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return round(1e3 * (time.perf_counter() - began), 1)


def compare(trainer: Trainer, counts: tuple[int, ...], names: list[str], rounds: int, steps: int = 2) -> Row:
    """Set-ups take turns, and the first step after a change is not timed. A shared host drifts, so the best counts."""
    calls = {f"{count} tokens": functools.partial(trainer.step, trainer.batch(count)) for count in counts}
    calls["generate"] = functools.partial(trainer.generate, trainer.batch(16))
    times: dict[tuple[str, str], list[float]] = {(case, name): [] for case in calls for name in names}
    peaks = {}
    for name in names * rounds:
        with trainer.set_up(name):
            trainer.step(trainer.batch(counts[0]))
            gc.collect()
            for case, call in calls.items():
                call()
                torch.cuda.reset_peak_memory_stats()
                times[case, name] += [milliseconds(call) for _ in range(1 if case == "generate" else steps)]
                peaks[case, name] = torch.cuda.max_memory_allocated()
        if not trainer.loss.isfinite():
            raise Refusal(f"{name} gave a loss of {trainer.loss}")
    return {
        case: {
            name: {"ms": min(times[case, name]), "all_ms": times[case, name], "peak_bytes": peaks[case, name]}
            for name in names
        }
        for case in calls
    }


def describe(model: str, cases: Row) -> str:
    """Each set-up's speed-up and peak memory, against those of the first."""
    lines = []
    for case, row in cases.items():
        first, *_ = row.values()
        ratios = (
            f"{name} {first['ms'] / each['ms']:.3f} ({each['peak_bytes'] / first['peak_bytes']:.3f})"
            for name, each in row.items()
        )
        lines.append(f"{model:18}{case:13}{first['ms']:7.1f} ms  " + "  ".join(list(ratios)[1:]))
    return "\n".join(lines)


def main(args: argparse.Namespace, world: World) -> None:
    if world.device.type != "cuda" or world.size > 1:
        raise Refusal("this benchmark needs one rank, on a CUDA device")
    results: dict[str, Any] = {"new_tokens": NEW_TOKENS}
    for model in args.models:
        gc.collect()
        torch.cuda.empty_cache()
        config, counts = MODELS[model]
        results[model] = compare(Trainer(config, args.liger), counts, args.set_ups, args.rounds)
        world.say(describe(model, results[model]))
        save(args.output / f"whole-models{'-liger' * args.liger}.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.whole_models", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--liger", action="store_true", help="patch every set-up with Liger's kernels")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
