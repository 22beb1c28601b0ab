"""Estimates the time and the memory of a transformers model's training step, in BF16 and with mxshard."""

from __future__ import annotations

import argparse
import bisect
import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

from mxshard.cli.layer_costs import layers_of
from mxshard.cli.model_trace import Trace, build
from mxshard.cli.step_model import SetUp, Step, estimate, host_time
from mxshard.cli.world import positive
from mxshard.compute.costs import GPUS
from mxshard.storage.checkpoint_files import fetch
from mxshard.storage.model_config import read_fields, why_it_does_not_build

_FULL = {  # each changes the job more than those before it
    "mxshard": SetUp("masters"),
    'gradients="mxfp8"': SetUp("masters", "mxfp8"),
    "mx.AdamW": SetUp("masters", has_8_bit_state=True),
    'gradients="mxfp8", mx.AdamW': SetUp("masters", "mxfp8", True),
}
_LORA = {'frozen="mxfp8"': SetUp("mxfp8"), 'frozen="nvfp4"': SetUp("nvfp4")}
_GIB, _USABLE = 2**30, 0.9  # the rest of a GPU's memory is for CUDA, NCCL and fragmentation


def _above_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above zero; got {text!r}")


def parse(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser("mxshard estimate", description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--tokens", type=positive, default=8192, help="of each rank in a step")
    add("--sequence", type=positive, default=4096, help="tokens in a sequence, if the model has as many positions")
    add("--ranks", type=positive, default=8, help="the world size")
    add("--ranks-per-node", type=positive, default=8, help="GPUs in a node")
    add("--sharding", choices=["fsdp2", "zero", "ddp"], help="if None, FSDP2, or on one rank a plain model")
    add("--lora", type=positive, metavar="RANK", help="train adapters on every linear layer of a frozen base")
    add("--checkpointing", action="store_true", help="recompute each layer in the backward pass")
    add("--gpu", type=str.upper, choices=GPUS, default="H100", help="an SXM card")
    add("--memory", type=_above_zero, metavar="GIB", help="of one GPU; if None, that of --gpu")
    add("--node-link", type=_above_zero, default=370, metavar="GB/S", help="what one GPU sends within its node")
    add("--network", type=_above_zero, default=360, metavar="GB/S", help="what one node sends to the others")
    add("--latency", type=_above_zero, default=3, metavar="US", help="microseconds for each peer in a collective")
    add("--host", type=_above_zero, metavar="MS", help="Python's time for a layer in BF16; if None, from its operators")
    job = parser.parse_args(argv)
    if job.ranks > job.ranks_per_node and job.ranks % job.ranks_per_node:
        parser.error(f"--ranks is {job.ranks}; make it a multiple of --ranks-per-node, which is {job.ranks_per_node}")
    return job


class Estimator:
    """Of one model with one batch, on any ranks."""

    def __init__(self, fields: dict[str, Any], job: argparse.Namespace) -> None:
        self._job = job
        self.trace = Trace(build(fields, job.lora), job.tokens, job.sequence)
        self.set_ups = {"BF16": SetUp()} | (_LORA if job.lora else _FULL)
        frozen = {each.frozen for each in self.set_ups.values()}
        self.layers = {each: layers_of(self.trace, each, GPUS[job.gpu][1]) for each in frozen}

    def steps(self, **changes: Any) -> dict[SetUp, Step]:
        job = argparse.Namespace(**vars(self._job) | changes)
        job.sharding = job.sharding or ("fsdp2" if job.ranks > 1 else "ddp")
        in_bf16 = self.layers[None]
        slowness = 1e-3 * job.host * (len(in_bf16) - 1) / host_time(in_bf16, job) if job.host else 1
        set_ups = [each for each in self.set_ups.values() if each.gradients == "exact" or job.sharding != "ddp"]
        return {each: estimate(self.layers[each.frozen], job, each, slowness) for each in set_ups}


def _memory_for(step: Step) -> float:
    """The GiB of a GPU on which it fits."""
    return max(step.memory, step.loading) / _USABLE / _GIB


def _lines(estimator: Estimator, job: argparse.Namespace) -> Iterator[str]:
    steps, trace, memory = estimator.steps(), estimator.trace, job.memory or GPUS[job.gpu][0]
    yield f"{trace.model.num_parameters():,} weights, of which {trace.model.num_parameters(True):,} are trained."
    yield f"{'Modelled, in ms':28}speed-up    step     GPU    link    host     GiB loading  fits"
    for name, set_up in estimator.set_ups.items():
        if step := steps.get(set_up):
            times = f"{steps[SetUp()].expected / step.expected:8.2f}" + "".join(f"{1e3 * t:8.0f}" for t in step[:4])
            fits = "yes" if _memory_for(step) <= memory else "no"
            yield f"{name:28}{times}{step.memory / _GIB:8.1f}{step.loading / _GIB:8.1f}  {fits}"
    if not trace.uses_sdpa or any("A_log" in name for name in trace.model.state_dict()):
        yield "Its attention or recurrence is counted as plain torch. A fused kernel needs less time and memory."
    if fitting := {each: step.expected for each, step in steps.items() if _memory_for(step) <= memory}:
        yield from _calls(job, _choice(fitting, steps[SetUp()].expected))
    else:
        yield f"Nothing fits in {_USABLE:.0%} of {memory:g} GiB. It would with {_what_fits(estimator, job, memory)}."


def _choice(times: dict[SetUp, float], baseline: float) -> SetUp:
    """The first with 90% of the gain, or within 2% of the best. Fewer bits of state or of a base are a last resort."""
    times = {each: time for each, time in times.items() if not each.has_8_bit_state and each.frozen != "nvfp4"} or times
    best = min(times.values())
    return next(each for each, time in times.items() if time <= best + max(0.1 * (baseline - best), 0.02 * best))


def _calls(job: argparse.Namespace, set_up: SetUp) -> Iterator[str]:
    gradients = ', gradients="mxfp8"' * (set_up.gradients == "mxfp8")
    optimizer = "mx.AdamW" if set_up.has_8_bit_state else "torch.optim.AdamW"
    if job.lora and set_up.frozen:
        yield f'model = mx.from_pretrained(name, frozen="{set_up.frozen}")  # then add the adapters'
    if not set_up.frozen:
        yield "# Leave mxshard off: it gains under 2% here."
    elif job.sharding == "zero":
        yield f'optimizer = mx.ZeroOptimizer(model, {optimizer}, param_dtype=torch.bfloat16, compute="auto"{gradients})'
    else:
        yield f"handle = mx.enable(model{gradients})"
        if set_up.has_8_bit_state:
            yield "optimizer = mx.AdamW(model.parameters())"


def _what_fits(estimator: Estimator, job: argparse.Namespace, memory: float) -> str:
    def least(ranks: int) -> float:
        return min(map(_memory_for, estimator.steps(checkpointing=True, ranks=ranks).values()))

    if least(job.ranks) <= memory:
        return "--checkpointing"
    counts = [*range(2, job.ranks_per_node), *range(job.ranks_per_node, 2**14, job.ranks_per_node)]
    index = bisect.bisect(counts, False, key=lambda ranks: least(ranks) <= memory)
    ways = [*(f"--ranks {count}" for count in counts[index : index + 1]), f"--memory {math.ceil(least(job.ranks))}"]
    return "--checkpointing and " * (not job.checkpointing) + " or ".join(ways)


def main(argv: list[str] | None = None) -> None:
    job = parse(argv)
    for package in "fla", "mamba_ssm", "causal_conv1d":  # transformers would hand their kernels meta tensors
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    fields: dict[str, Any] = {}
    try:
        path = fetch(job.model, ["config.json"])
        fields = read_fields(path / "config.json" if path.is_dir() else path)
        print(*_lines(Estimator(fields, job), job), sep="\n")
    except ModuleNotFoundError as error:
        sys.exit(f"mxshard estimate: error: building the model needs {error.name}; run pip install {error.name}")
    except Exception as error:  # the hub's client and the model's own code raise errors of every kind
        sys.exit(f"mxshard estimate: error: cannot estimate {job.model}: {why_it_does_not_build(error, fields)}")
