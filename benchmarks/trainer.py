"""transformers' Trainer with FSDP2, in full fine-tuning and with LoRA: step time and peak memory against BF16.

    torchrun --nproc-per-node 2 -m benchmarks.trainer

The model is a few layers of Llama-3.2-1B with random weights. Each set-up is one `train()`, whose first steps are not
timed. Accelerate shards on GPUs only; tests/integrations/test_transformers.py runs this on CPU ranks, at a tiny size.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
import transformers
from torch.distributed.fsdp import FSDPModule

from benchmarks.timing import Row, save
from mxshard.cli.world import Parser, Refusal, World, positive, run
from mxshard.integrations.transformers import MXShardCallback

# A name is the task and the precision. The value holds the callback's options, or is None for no callback.
SET_UPS: dict[str, dict[str, str] | None] = {
    "full-bf16": None,
    "full-mxfp8": {},
    "full-gradients": {"gradients": "mxfp8"},
    "full-fp8": {"gradients": "mxfp8", "compute": "fp8"},
    "lora-bf16": None,
    "lora-mxfp8": {},
    "lora-frozen": {"frozen": "mxfp8"},
    "lora-fp8": {"frozen": "mxfp8", "compute": "fp8"},
}
DEFAULT_SET_UPS = ["lora-bf16", "lora-mxfp8", "lora-frozen", "full-bf16", "full-mxfp8", "full-gradients"]
LLAMA_3_2_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
VOCABULARY, WARM_UP = 256, 2


class Meter(transformers.TrainerCallback):
    """Reads the clock at the end of each step, and the memory of the steps after the warm-up."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._ends, self._peak, self._held = device.type == "cuda", list[float](), 0, 0

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
            if state.global_step == WARM_UP:
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
            self._peak, self._held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        if state.global_step >= WARM_UP:
            self._ends.append(time.perf_counter())

    def summary(self, others: int) -> Row:
        """`others` is the memory that was in use before the model was built."""
        times = [1e3 * (end - start) for start, end in itertools.pairwise(self._ends)]
        row = {"step_ms": round(statistics.median(times), 1), "spread_ms": [round(min(times), 1), round(max(times), 1)]}
        memory = {"peak_bytes": self._peak - others, "bytes_between_steps": self._held - others, "others": others}
        return row | (memory if self._on_gpu else {})


def _model(task: str, layers: int, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = LLAMA_3_2_1B if device.type == "cuda" else TINY
    config = transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY, num_hidden_layers=layers, use_cache=False)
    with device:
        model = transformers.LlamaForCausalLM(config)
        if task == "lora":
            model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


def _train(name: str, args: argparse.Namespace, world: World) -> Row:
    others = 0
    if world.device.type == "cuda":
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # so that each set-up pays for its own
        torch.cuda.empty_cache()
        others = torch.cuda.memory_allocated()
    steps, options, meter = WARM_UP + args.steps, SET_UPS[name], Meter(world.device)
    rows = torch.randint(VOCABULARY, (steps * world.size, args.tokens), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            fsdp=True,
            fsdp_config={"version": 2},
            bf16=True,
            use_cpu=world.device.type == "cpu",
            max_steps=steps,
            per_device_train_batch_size=1,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            _model(name.partition("-")[0], args.layers, world.device),
            settings,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[meter] if options is None else [MXShardCallback(**options), meter],
        )
        loss = trainer.train().training_loss
    if not isinstance(trainer.model, FSDPModule):
        raise Refusal("Trainer did not shard the model; Accelerate does so on GPUs only")
    trainer.accelerator.free_memory()
    return meter.summary(others) | {"loss": round(loss, 4)}


def _against(row: Row, bf16: Row) -> Row:
    ratios = {"speed_up": bf16["step_ms"] / row["step_ms"]}
    if "peak_bytes" in row:
        ratios["peak_memory"] = row["peak_bytes"] / bf16["peak_bytes"]
    return {key: round(ratio, 4) for key, ratio in ratios.items()}


def main(args: argparse.Namespace, world: World) -> None:
    if world.size < 2:
        raise Refusal("this benchmark needs several ranks; start it with torchrun --nproc-per-node 2")
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # Accelerate takes it for the index of the GPU
    results: Row = {"ranks": world.size, "ranks_on_a_gpu": world.neighbours, "layers": args.layers}
    results["tokens"] = args.tokens
    results |= {package.__name__: package.__version__ for package in (transformers, accelerate, peft)}
    for name in args.set_ups:
        row = _train(name, args, world)
        bf16 = (results | {name: row}).get(name.partition("-")[0] + "-bf16")
        results[name] = row | (_against(row, bf16) if bf16 else {})
        world.say(f"{name}, {world}: {results[name]}")
        if not world.rank:
            save(args.output / "trainer.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.trainer", __doc__)
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=DEFAULT_SET_UPS, help="BF16 first")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=512, help="on each rank, in a step (default: %(default)s)")
    parser.add_argument("--steps", type=positive, default=4, help="timed steps of a set-up (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
