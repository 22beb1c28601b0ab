"""Both passes of a block of experts against transformers' BF16, eager and compiled; and of `torch._grouped_mm`.

python -m benchmarks.experts
"""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from triton.testing import do_bench

import mxshard as mx
from benchmarks.timing import Row, save

ROUNDS = 3
Passes = Callable[[], tuple[Tensor, ...]]


class Shape(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int
    tokens: int


DEEPSEEK = Shape(8, 4, 7168, 2048, 8192)
SHAPES = {
    "Qwen3-30B-A3B": Shape(128, 8, 2048, 768, 16384),
    "Qwen3-235B": Shape(16, 8, 4096, 1536, 8192),  # here and in the next, the experts of one rank
    "DeepSeek-V3": DEEPSEEK,
    "Mixtral": Shape(8, 2, 4096, 14336, 8192),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, 8192),
    "_grouped_mm": DEEPSEEK,
}


class GroupedProducts(nn.Module):
    """The two products alone, each with an input of its own."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(shape.experts, 2 * shape.inner, shape.hidden))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.inner))

    def forward(self, x: Tensor, ends: Tensor, activated: Tensor) -> tuple[Tensor, Tensor]:
        return torch._grouped_mm(x, self.gate_up.mT, ends), torch._grouped_mm(activated, self.down.mT, ends)


def _module_and_inputs(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Some experts are chosen more often than others."""
    experts, top, hidden, inner, tokens = shape = SHAPES[name]
    weights, index = (torch.randn(tokens, experts) + 0.3 * torch.randn(experts)).softmax(-1).topk(top)
    if name == "_grouped_mm":
        ends = index.flatten().bincount(minlength=experts).cumsum(0).int()
        return GroupedProducts(shape), (torch.randn(tokens * top, hidden), ends, torch.randn(tokens * top, inner))
    sizes: dict[str, Any] = {
        "hidden_size": hidden,
        "num_local_experts": experts,
        "experts_implementation": "grouped_mm",
    }
    if name == "gpt-oss-20b":
        module = GptOssExperts(transformers.GptOssConfig(**sizes, intermediate_size=inner))
    else:
        module = Qwen3MoeExperts(transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=inner))
    return module, (torch.randn(tokens, hidden), index, weights)


def set_ups(name: str) -> dict[str, Passes]:
    """Each has run once. All three multiply the same weights."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        module, inputs = _module_and_inputs(name)
    inputs = tuple(each.bfloat16().requires_grad_() if each.is_floating_point() else each for each in inputs)
    for param in module.parameters():
        nn.init.normal_(param, std=0.02)
    mx.ZeroOptimizer(module, torch.optim.SGD, compute="auto", param_dtype=torch.bfloat16)
    plain = copy.deepcopy(module)

    def outputs_of(module: Any) -> tuple[Tensor, ...]:
        return y if isinstance(y := module(*inputs), tuple) else (y,)

    def both_passes(module: Any) -> tuple[Tensor, ...]:
        outputs = outputs_of(module)
        return *outputs, *torch.autograd.grad(outputs, [inputs[0], inputs[2], *module.parameters()], grads)

    grads = [torch.randn_like(each) for each in outputs_of(plain)]
    modules = {"BF16 eager": plain, "BF16 compiled": torch.compile(plain, dynamic=False), "FP8": module}
    calls: dict[str, Passes] = {label: functools.partial(both_passes, each) for label, each in modules.items()}
    for call in calls.values():
        call()
    return calls


def _peak(call: Passes) -> int:
    """Without the weights and the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def compare(calls: dict[str, Passes]) -> Row:
    """Set-ups take turns. The errors are those of the output and of each gradient."""
    pairs = zip(calls["FP8"](), calls["BF16 eager"](), strict=True)
    errors = [round(((ours - theirs).norm() / theirs.norm()).item(), 3) for ours, theirs in pairs]
    del pairs
    rounds = [{label: do_bench(call, 20, 100) for label, call in calls.items()} for _ in range(ROUNDS)]
    times = {label: round(statistics.median(each[label] for each in rounds), 2) for label in calls}
    return {"ms": times, "peak_bytes": {label: _peak(call) for label, call in calls.items()}, "errors": errors}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args, results = parser.parse_args(), {}
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    for name in args.shapes:
        results[name] = compare(set_ups(name))
        print(name, results[name], flush=True)
        save(args.output / "experts.json", results)


if __name__ == "__main__":
    main()
