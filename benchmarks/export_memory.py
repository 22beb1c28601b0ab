"""The host memory that `export` takes on CPU ranks, beyond the rank's shards. It should not grow with the model.

    torchrun --nproc-per-node 2 -m benchmarks.export_memory --device cpu --layers 8

The figure is the peak of Linux's resident set during the export, less the resident set before it.
"""

from __future__ import annotations

import argparse
import ctypes
import tempfile
from pathlib import Path

import mxshard as mx
from benchmarks.export import SMALL, sharded_llama
from benchmarks.timing import resident_bytes, restart_resident_peak, save
from launch.llama import LlamaConfig
from mxshard.cli.world import Parser, Refusal, World, positive, run

BUCKET_SIZE, FILE_SIZE = 1 << 24, 1 << 25
_MMAP_THRESHOLD = -3  # glibc's number for that option


def main(args: argparse.Namespace, world: World) -> None:
    if world.device.type != "cpu":
        raise Refusal("this benchmark measures host memory; pass --device cpu")
    # glibc otherwise keeps freed blocks of up to 32 MiB, and those would be counted.
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 17)
    model = sharded_llama(LlamaConfig(256, 1024, args.layers, 16, 16, 2816), world)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(world.comm.share(scratch)[0])
        mx.export(sharded_llama(SMALL, world), folder / "first")  # maps in the code that an export runs
        restart_resident_peak()
        before = resident_bytes("VmRSS")
        report = mx.export(model, folder / "measured", bucket_size=BUCKET_SIZE, file_size=FILE_SIZE)
        peaks = world.comm.share(resident_bytes("VmHWM") - before)
    parameters = sum(param.numel() for param in model.parameters())
    sizes = {"bucket_size": BUCKET_SIZE, "file_size": FILE_SIZE, "export_bytes": report.total_bytes}
    results = {"parameters": parameters, **sizes, "peak_bytes_of_each_rank": peaks}
    world.say(f"{world}: {results}")
    if not world.rank:
        save(args.output / f"export-memory-{args.layers}.json", results)


if __name__ == "__main__":
    parser = Parser("benchmarks.export_memory", __doc__)
    parser.add_argument("--layers", type=positive, default=8, help="of 12.8M parameters each (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    run(parser, main)
