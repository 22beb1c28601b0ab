"""Estimates an eager FSDP2 step of a transformers model on H100s, in BF16 and with each option of mxshard."""

from __future__ import annotations

import argparse
import bisect
import contextlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mxshard.cli.layer_costs import Layer, layers_of
from mxshard.cli.model_trace import Trace, build, config_fields, config_of, longest_sequence
from mxshard.cli.step_model import Options, Step, Workload, estimate
from mxshard.cli.world import positive
from mxshard.storage.model_config import why_it_does_not_build

BF16, FOUR_BITS = Options(is_on=False), Options(frozen="nvfp4")
_BF16_REDUCTION = BF16._replace(reduce_bytes=2)  # shown for comparison, and never chosen
# Each changes the job more than those before it.
_FULL = BF16, _BF16_REDUCTION, Options(), Options("auto"), Options(gradients="mxfp8"), Options("auto", "mxfp8")
_LORA = BF16, Options(), Options(frozen="mxfp8"), Options("auto"), Options("auto", frozen="mxfp8"), FOUR_BITS
_USABLE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
_NEARLY_ALL, _NOISE = 0.9, 0.02  # of the best gain, and of a step
_GIB = 2**30
_MOST_NODES, _FEWEST_TOKENS = 2048, 256  # of a suggestion
_KERNELS = "fla", "mamba_ssm", "causal_conv1d"


def _above_zero(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above zero; got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mxshard estimate", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--tokens", type=positive, default=8192, help="of each rank in a step")
    add("--sequence", type=positive, default=4096, help="tokens in a sequence, if the model has as many positions")
    add("--ranks", type=positive, default=8, help="the world size")
    add("--ranks-per-node", type=positive, default=8, help="GPUs in a node")
    add("--node-link", type=_above_zero, default=370, metavar="GB/S", help="what one GPU sends within its node")
    add("--network", type=_above_zero, default=360, metavar="GB/S", help="what one node sends to the others")
    add("--latency", type=_above_zero, default=3, metavar="US", help="microseconds for each peer in a collective")
    add(
        "--host",
        type=_above_zero,
        metavar="MS",
        help="Python's milliseconds for a layer's two passes; if None, from the layer's operators",
    )
    add("--lora", type=positive, metavar="RANK", help="train adapters on every linear layer of a frozen BF16 base")
    add("--checkpointing", action="store_true", help="recompute each layer in the backward pass")
    add("--memory", type=_above_zero, default=80, metavar="GIB", help="of one GPU")
    return parser


class Estimator:
    """One model with one batch, on any ranks and links."""

    def __init__(self, config: Any, args: argparse.Namespace, **changes: int) -> None:
        lora, tokens = changes.get("lora", args.lora), changes.get("tokens", args.tokens)
        self.trace = Trace(build(config, lora), tokens, int(min(args.sequence, longest_sequence(config))))
        self.layers: dict[str, list[Layer]] = {each: layers_of(self.trace, each) for each in ("decoded", "auto")}
        self._set_ups = _LORA if lora else _FULL
        self.usable = _USABLE * args.memory * _GIB

    def steps(self, workload: Workload) -> dict[Options, Step]:
        return {each: estimate(self.layers[each.compute], workload, each) for each in self._set_ups}

    def choice(self, workload: Workload) -> Options | None:
        """The first set-up that fits and has nearly all of the gain. Four bits cost accuracy, so they come last."""
        steps = self.steps(workload)
        fitting = [each for each, step in steps.items() if step.peak <= self.usable and each != _BF16_REDUCTION]
        times = {each: steps[each].expected for each in fitting if each != FOUR_BITS}
        if not times:
            return next(iter(fitting), None)
        best = min(times.values())
        margin = max((1 - _NEARLY_ALL) * (steps[BF16].expected - best), _NOISE * best)
        return next(each for each, time in times.items() if time <= best + margin)


def _keywords(options: Options) -> list[str]:
    names = (name for name in ("compute", "gradients", "frozen") if getattr(options, name) != getattr(Options(), name))
    return [f'{name}="{getattr(options, name)}"' for name in names]


def _label(options: Options) -> str:
    if not options.is_on:
        return f"BF16, {'FP32' if options.reduce_bytes == 4 else 'BF16'} reduction"
    return ", ".join(_keywords(options)) or "enable_fsdp(model)"


def _table(estimator: Estimator, workload: Workload) -> Iterator[str]:
    layers, steps = estimator.layers["decoded"], estimator.steps(workload)
    weights, trained, cast = (sum(getattr(layer, name) for layer in layers) for name in ("elements", "trained", "cast"))
    yield f"{weights:,} weights: {trained:,} trained, and {cast:,} cast."
    times = f"{'step':>8}{'speed-up':>10}{'GPU':>8}{'link':>8}{'host':>8}"
    yield f"{'Modelled, in ms':34}{times}{'GiB':>8}  fits  bound by"
    for options, step in steps.items():
        speed_up, fits = steps[BF16].expected / step.expected, step.peak <= estimator.usable
        alone = "".join(f"{1e3 * time:8.0f}" for time in (step.gpu, step.link, step.host))
        times = f"{1e3 * step.expected:8.0f}{speed_up:10.2f}{alone}" if fits else " " * 42
        yield f"{_label(options):34}{times}{step.peak / _GIB:8.1f}  {'yes   ' + step.bound if fits else 'no'}"
    if any(step.loading > step.memory for options, step in steps.items() if options.frozen != "masters"):
        yield f"Loading takes {steps[BF16].loading / _GIB:.1f} GiB, since the base is in BF16 until it is cast."
    if not any(layer.in_fp8 for layer in estimator.layers["auto"]):
        yield 'compute="auto" can only fuse here: FP8 pays for no layer, with these shapes and tokens.'
    if not any(call.attention for call in estimator.trace.calls):
        yield "This model does not use SDPA, so eager attention is counted. A fused kernel needs less time and memory."
    if any(name.endswith("A_log") for name, _ in estimator.trace.model.named_parameters()):
        yield "Recurrent layers are counted as plain torch. Their own kernels need far less time and memory."


def _first(candidates: list[int], choice: Callable[[int], Options | None]) -> int | None:
    """The first with which a set-up fits. Each needs less memory than the one before."""
    if not candidates or choice(candidates[-1]) is None:
        return None
    return candidates[bisect.bisect_left(candidates, True, key=lambda candidate: choice(candidate) is not None)]


def _what_would_fit(config: Any, args: argparse.Namespace, estimator: Estimator, workload: Workload) -> str:
    workload = workload._replace(checkpointing=True)
    if estimator.choice(workload):
        return "It would with --checkpointing."
    ways = []
    in_whole_nodes = (nodes * args.ranks_per_node for nodes in range(1, _MOST_NODES + 1))
    more = [ranks for ranks in (*range(2, args.ranks_per_node), *in_whole_nodes) if ranks > args.ranks]
    if ranks := _first(more, lambda ranks: estimator.choice(workload._replace(ranks=ranks))):
        ways.append(f"--ranks {ranks}")
    fewer = [2**power for power in reversed(range(32)) if _FEWEST_TOKENS <= 2**power < args.tokens]
    if tokens := _first(fewer, lambda tokens: Estimator(config, args, tokens=tokens).choice(workload)):
        ways.append(f"--tokens {tokens}")
    with contextlib.suppress(ImportError, ValueError):  # PEFT is missing, or refuses this model
        if not args.lora and Estimator(config, args, lora=16).choice(workload):
            ways.append("--lora 16")
    if not ways:
        least = min(step.peak for each, step in estimator.steps(workload).items() if each != _BF16_REDUCTION)
        ways.append(f"--memory {math.ceil(least / _USABLE / _GIB)}")
    return f"It would with {'' if args.checkpointing else '--checkpointing and '}{' or '.join(ways)}."


def _lines(config: Any, args: argparse.Namespace) -> Iterator[str]:
    links = args.node_link * 1e9, args.network * 1e9, args.latency * 1e-6
    workload = Workload(args.ranks, args.ranks_per_node, *links, args.host and args.host * 1e-3, args.checkpointing)
    estimator = Estimator(config, args)
    yield from _table(estimator, workload)
    if (options := estimator.choice(workload)) is None:
        room = f"{estimator.usable / _GIB:.3g} GiB, which is {_USABLE:.0%} of --memory"
        yield f"Nothing fits in {room}. {_what_would_fit(config, args, estimator, workload)}"
    elif options == BF16:
        yield f"# Leave mxshard off: it gains under {_NOISE:.0%} here."
    else:
        yield f"handle = mx.enable_fsdp({', '.join(['model', *_keywords(options)])})"


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.ranks > args.ranks_per_node and args.ranks % args.ranks_per_node:
        parser.error(f"--ranks is {args.ranks}; make it a multiple of --ranks-per-node, which is {args.ranks_per_node}")
    for package in ["transformers", *["peft"] * bool(args.lora)]:
        if importlib.util.find_spec(package) is None:
            parser.exit(1, f"{parser.prog}: error: building the model needs {package}; run pip install {package}\n")
    for package in _KERNELS:  # transformers would hand them meta tensors
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    fields: dict[str, Any] = {}
    try:
        fields = config_fields(args.model)
        print(*_lines(config_of(fields), args), sep="\n")
    except Exception as error:  # the hub's client and the model's own code raise errors of every kind
        parser.exit(1, f"{parser.prog}: error: cannot estimate {args.model}: {why_it_does_not_build(error, fields)}\n")
