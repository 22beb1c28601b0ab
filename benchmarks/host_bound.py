"""A step that the host bounds: one rank of 8 and of 64, with Qwen3-1.7B's shape in transformers and 1,024 tokens.

    python -m benchmarks.host_bound

The other ranks are torch's fake process group, so nothing is sent, and the values computed mean nothing.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import mxshard as mx
from benchmarks.steps import ROUNDS, StepTimes, save
from benchmarks.timing import Row

QWEN3_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def _step_of(compute: str | None, ranks: int) -> Callable[[], None]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3_1_7B))
        tokens = torch.randint(model.config.vocab_size, (1, 1024))
    mesh, policy = init_device_mesh("cuda", (ranks,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if compute:
        mx.enable_fsdp(model, compute=compute)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return step


def _compare(ranks: int) -> Row:
    dist.init_process_group("fake", rank=1, world_size=ranks, store=FakeStore())
    steps = {compute or "bf16": _step_of(compute, ranks) for compute in (None, "decoded", "fp8")}
    times = {name: StepTimes() for name in steps}
    for name in list(steps) * ROUNDS:
        times[name].time_round(steps[name])
    dist.destroy_process_group()
    return {
        name: each.summary() | {"against_bf16": round(each.median / times["bf16"].median, 3)}
        for name, each in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host_bound", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args, results = parser.parse_args(), {"transformers": transformers.__version__}
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    for ranks in (8, 64):
        results[f"one rank of {ranks}"] = row = _compare(ranks)
        print(ranks, row, flush=True)
    save(args.output / "host-bound.json", results)


if __name__ == "__main__":
    main()
