"""Whole transformers models under FSDP2 on one rank: a step, and `generate()`, under each `compute` against BF16.

python -m benchmarks.whole_models
python -m benchmarks.whole_models --held-out
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxshard as mx
from benchmarks.steps import save
from benchmarks.timing import Row
from mxshard.cli.world import Parser, Refusal, World, positive, run

SEQUENCE, NEW_TOKENS = 2048, 12
# The keywords of `enable_fsdp`, or None where it is not called.
SET_UPS: dict[str, Any] = {
    "BF16": None,
    "decoded": {},
    "fp8": {"compute": "fp8"},
    "auto": {"compute": "auto"},
    "frozen": {"frozen": "mxfp8"},
    "frozen-nvfp4": {"frozen": "nvfp4"},
    "frozen-auto": {"frozen": "mxfp8", "compute": "auto"},
}


class Case(NamedTuple):
    """A model that is cut to a part of its layers keeps that part of its vocabulary."""

    kind: str
    sizes: tuple[int, int, int, int, int]  # the width, the width inside an MLP, layers, heads and vocabulary
    tokens: tuple[int, ...]
    settings: Mapping[str, Any] = {}
    set_ups: tuple[str, ...] = ("BF16", "decoded", "fp8", "auto")
    lora: int | None = None
    checkpointing: bool = False

    def config(self) -> Any:
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
        settings = {"num_key_value_heads": 8, "use_cache": False, "pad_token_id": 0, **self.settings}
        return getattr(transformers, f"{self.kind}Config")(**dict(zip(names, self.sizes, strict=True)), **settings)

    def shrunk(self) -> Case:
        heads = self.sizes[3]
        return self._replace(sizes=(8 * heads, 64, 2, heads, 256), tokens=(32,))


_TIED = {"tie_word_embeddings": True}
_QWEN3_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN3_EXPERTS |= {"num_key_value_heads": 4, "head_dim": 128}
MODELS = {
    "Qwen3-1.7B": Case("Qwen3", (2048, 6144, 28, 16, 151936), (128, 1024, 4096, 8192), _TIED),
    "Qwen3-8B/4": Case("Qwen3", (4096, 12288, 9, 32, 37984), (128, 1024, 4096, 16384)),
    "Qwen3-30B-A3B/16": Case("Qwen3Moe", (2048, 768, 3, 32, 9496), (128, 4096, 16384), _QWEN3_EXPERTS),
    "Llama-3.2-3B/2": Case("Llama", (3072, 8192, 14, 24, 64128), (2048, 8192), _TIED),
    "Phi-4/8": Case("Phi3", (5120, 17920, 5, 40, 12544), (2048, 8192), {"num_key_value_heads": 10, "eos_token_id": 1}),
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
    "gpt-oss-20b/12": Case("GptOss", (2880, 2880, 2, 64, 16768), (8192,), {"num_local_experts": 32}, _TWO),
}


class Trainer:
    """One model. mxshard is switched on for a round at a time, so all set-ups share its memory."""

    def __init__(self, case: Case, device: torch.device, liger: bool = False) -> None:
        torch.manual_seed(0)
        with device:
            dtype = torch.bfloat16 if case.lora else torch.float32
            model = transformers.AutoModelForCausalLM.from_config(case.config(), dtype=dtype).train()
        layers = model.base_model.layers
        if liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model)
        if case.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if case.lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=case.lora, target_modules="all-linear"))
        mesh = init_device_mesh(device.type, (1,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        self.model, self.device = model, device
        self._optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-6, fused=True)

    def batch(self, tokens: int) -> torch.Tensor:
        shape = max(tokens // SEQUENCE, 1), min(tokens, SEQUENCE)
        return torch.randint(1, self.model.config.vocab_size, shape, device=self.device)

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
            if SET_UPS[name] is not None:
                undo.callback(mx.enable_fsdp(self.model, **SET_UPS[name]).remove)
            yield


def measure(call: Callable[[], None], count: int, device: torch.device) -> tuple[list[float], int]:
    """The milliseconds of `count` calls after one that is not timed, and on a GPU their peak memory."""
    call()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times, synchronize = [], torch.get_device_module(device).synchronize
    for _ in range(count):
        synchronize()
        began = time.perf_counter()
        call()
        synchronize()
        times.append(round(1e3 * (time.perf_counter() - began), 1))
    return times, torch.cuda.max_memory_allocated() if device.type == "cuda" else 0


def compare(trainer: Trainer, counts: tuple[int, ...], names: Sequence[str], rounds: int, generates: bool) -> Row:
    """Set-ups take turns, and the first step after a change is not timed. A shared host drifts, so the best counts."""
    calls = {f"{count} tokens": functools.partial(trainer.step, trainer.batch(count)) for count in counts}
    if generates:
        calls["generate"] = functools.partial(trainer.generate, trainer.batch(16))
    times: dict[tuple[str, str], list[float]] = {(case, name): [] for case in calls for name in names}
    peaks = {}
    for name in [*names] * rounds:
        with trainer.set_up(name):
            trainer.step(trainer.batch(counts[0]))
            gc.collect()
            for case, call in calls.items():
                more, peaks[case, name] = measure(call, 1 if case == "generate" else 2, trainer.device)
                times[case, name] += more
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
            f"{name} {first['ms'] / each['ms']:.3f} ({each['peak_bytes'] / (first['peak_bytes'] or 1):.3f})"
            for name, each in row.items()
        )
        lines.append(f"{model:35}{case:13}{first['ms']:7.1f} ms  " + "  ".join(list(ratios)[1:]))
    return "\n".join(lines)


def main(args: argparse.Namespace, world: World) -> None:
    """Results are saved after each model, and one that fails does not stop the others."""
    if world.size > 1:
        raise Refusal("this benchmark needs one rank")
    if world.device.type != "cuda" and not args.shrink:
        raise Refusal("this benchmark needs a CUDA device; pass --shrink to try it on the CPU")
    cases = HELD_OUT if args.held_out else MODELS
    if unknown := set(args.models or ()) - cases.keys():
        raise Refusal(f"--models has {sorted(unknown)}; choose from {list(cases)}")
    name = f"whole-models{'-held-out' * args.held_out}{'-liger' * args.liger}{'-shrunk' * args.shrink}.json"
    results: dict[str, Any] = {"new_tokens": NEW_TOKENS}
    gc.freeze()  # so that collections skip what has been imported
    for model in args.models or cases:
        gc.collect()
        torch.cuda.empty_cache()
        case = cases[model].shrunk() if args.shrink else cases[model]
        how = args.set_ups or case.set_ups, args.rounds or (1 if args.held_out else 3), not args.held_out
        try:
            results[model] = compare(Trainer(case, world.device, args.liger), case.tokens, *how)
        except Exception:
            traceback.print_exc()
        else:
            world.say(describe(model, results[model]))
            save(args.output / name, results)
    if failed := [model for model in args.models or cases if model not in results]:
        raise Refusal(f"these models failed: {failed}")


if __name__ == "__main__":
    parser = Parser("benchmarks.whole_models", __doc__)
    parser.add_argument("--held-out", action="store_true", help="run the models that check the estimator")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, help="default: each model's own")
    parser.add_argument("--rounds", type=positive, help="default: 3, or 1 with --held-out")
    parser.add_argument("--liger", action="store_true", help="patch every set-up with Liger's kernels")
    parser.add_argument("--shrink", action="store_true", help="make the models tiny, to try the command")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
