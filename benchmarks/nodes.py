"""The bytes that one reduce-scatter sends between two nodes, read from the network interface. Start it by nodes.sh."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

import mxshard as mx
from benchmarks.timing import save
from mxshard.cli.world import Parser, World, run

ELEMENTS = 1 << 24


def _bytes_sent(call: Callable[[], object], world: World) -> int:
    counter = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes")
    call()  # the first call finds the nodes
    world.comm.share(None)
    before = int(counter.read_text())
    world.comm.share(None)
    call()
    world.comm.share(None)
    return int(counter.read_text()) - before


def main(args: argparse.Namespace, world: World) -> None:
    whole, out = torch.randn(ELEMENTS), torch.empty(ELEMENTS // world.size)
    calls: dict[str, Callable[[], object]] = {
        "FP32, gloo's own": functools.partial(world.comm.reduce_scatter, out, whole, async_op=False),
        "MXFP8, one hop": functools.partial(mx.reduce_scatter, out, whole, ranks_per_node=1),
        "MXFP8, two hops": functools.partial(mx.reduce_scatter, out, whole),
    }
    sent = {name: round(_bytes_sent(call, world) / ELEMENTS, 3) for name, call in calls.items()}
    world.say(f"Bytes that a node sends for each element, {world}: {sent}")
    if not world.rank:
        save(args.output / "nodes.json", {"ranks": world.size, "elements": ELEMENTS, "bytes_an_element": sent})


if __name__ == "__main__":
    parser = Parser("benchmarks.nodes", __doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
