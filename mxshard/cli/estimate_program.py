"""Estimates an eager FSDP2 step of a dense Llama-like model on H100s: in BF16, and with each option of mxshard."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

import huggingface_hub

from mxshard.cli.step_model import SET_UPS, Shape, Workload, estimate
from mxshard.cli.world import positive
from mxshard.compute.choice import SHORTEST_SIDE

_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
_TIED_BY_DEFAULT = "gemma", "cohere"  # their configs leave the key out


def _above_zero(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above zero; got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mxshard.estimate", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--tokens", type=positive, default=8192, help="of each rank in a step")
    add("--sequence", type=positive, default=4096, help="tokens in a sequence")
    add("--ranks", type=positive, default=8, help="the world size")
    add("--ranks-per-node", type=positive, default=8, help="GPUs in a node")
    add("--node-link", type=_above_zero, default=370, metavar="GB/S", help="what one GPU sends within its node")
    add("--network", type=_above_zero, default=360, metavar="GB/S", help="what one node sends to the others")
    add("--latency", type=_above_zero, default=3, metavar="US", help="microseconds for each peer in a collective")
    add("--host", type=_above_zero, default=9, metavar="MS", help="Python's milliseconds for a layer's two passes")
    return parser


def read_shape(model: str) -> Shape:
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.exists() and path.suffix != ".json":
        path = Path(huggingface_hub.hf_hub_download(model, "config.json"))
    config = json.loads(path.read_bytes())
    if not isinstance(config, dict):
        raise ValueError("it holds no JSON object; pass a model's config.json")
    config = config.get("text_config") or config
    if any(value for key, value in config.items() if key.endswith("_experts")):
        raise ValueError("it is a mixture of experts, and only dense models are estimated")

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"its {key} is {value!r}; pass a config with Llama's keys, each a whole number above zero")
        return value

    layers, dim, hidden, heads, vocab = map(size, _SIZES)
    head = size("head_dim", dim // heads)
    is_tied = bool(config.get("tie_word_embeddings", str(config.get("model_type")).startswith(_TIED_BY_DEFAULT)))
    return Shape(layers, dim, hidden, heads * head, size("num_key_value_heads", heads) * head, vocab, is_tied)


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.ranks > args.ranks_per_node and args.ranks % args.ranks_per_node:
        parser.error(f"--ranks is {args.ranks}; make it a multiple of --ranks-per-node, which is {args.ranks_per_node}")
    try:
        shape = read_shape(args.model)
    except Exception as error:  # the hub's client raises its transport's errors too
        parser.exit(1, f"{parser.prog}: error: cannot estimate {args.model}: {' '.join(str(error).split())}\n")
    links = args.node_link * 1e9, args.network * 1e9, args.latency * 1e-6
    workload = Workload(
        args.tokens, min(args.sequence, args.tokens), args.ranks, args.ranks_per_node, *links, args.host * 1e-3
    )
    steps = {name: estimate(shape, workload, options) for name, options in SET_UPS.items()}
    baseline = next(iter(steps.values())).expected
    print(f"{'Modelled, in ms':22}{'step':>9}{'speed-up':>10}{'GPU':>9}{'link':>9}{'host':>9}  bound by")
    for name, step in steps.items():
        alone = "".join(f"{1e3 * time:9.0f}" for time in (step.gpu, step.link, step.host))
        print(f"{name:22}{1e3 * step.expected:9.0f}{baseline / step.expected:10.2f}{alone}  {step.bound}")
    if not any(shape.fp8_matrices()):
        print(f'compute="fp8" changes nothing here: every weight of a layer has a side under {SHORTEST_SIDE}.')
