"""The median ZeroOptimizer step, with clipping, of one GPU-bound and one host-bound model.

    PYTHONPATH=CHECKOUT torchrun --nproc-per-node 1 benchmarks/zero_step.py

It uses only the API of mxshard 0.1.0, so it can compare two checkouts. Without CUDA it runs the host-bound case.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import mxshard as mx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "launch"))

from llama import Llama, LlamaConfig

WARM_UP_STEPS = 4


class Case(NamedTuple):
    name: str
    config: LlamaConfig
    tokens: tuple[int, int]  # batch, sequence
    steps: int


GPU_BOUND = Case("GPU-bound", LlamaConfig(256, 2048, 4, 32, 8, 8192), (4, 2048), 30)
HOST_BOUND = Case("host-bound", LlamaConfig(256, 64, 16, 2, 2, 128), (1, 8), 60)


def median_step(case: Case, device: torch.device) -> float:
    """In seconds."""
    torch.manual_seed(0)
    with device:
        model, tokens = Llama(case.config), torch.randint(case.config.vocab, case.tokens)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, param_dtype=torch.bfloat16, lr=1e-4)
    times = []
    for _ in range(WARM_UP_STEPS + case.steps):
        start = time.perf_counter()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(-1, 1).flatten()).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    optimizer.remove()
    return statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    device, cases = torch.device("cpu"), [HOST_BOUND]
    if torch.cuda.is_available():
        device, cases = torch.device("cuda", int(os.environ["LOCAL_RANK"])), [GPU_BOUND, HOST_BOUND]
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for case in cases:
        seconds = median_step(case, device)
        if dist.get_rank() == 0:
            print(f"{case.name}: {1000 * seconds:.2f} ms on {device.type}, with {Path(mx.__file__).parent}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
