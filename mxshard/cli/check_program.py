"""Prints the versions, the device and the path of each operation, and checks that casts are exact.

Under torchrun, the checks span its ranks.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import re
from collections.abc import Callable
from functools import partial

import torch
import triton

import mxshard
from mxshard.cli import selfcheck
from mxshard.cli.world import Parser, Refusal, World, run
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.runtime.dispatch import uses_triton

_PRODUCTS = {"native": "torch's scaled MXFP8 GEMM", "decode": "decode, then torch.mm"}


def _describe(world: World) -> None:
    facts = {
        "mxshard": f"{mxshard.__version__} in {mxshard.__path__[0]}",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "device": str(world),
    }
    if world.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(world.device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        facts["gpu"] = f"capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, {toolkit}, NCCL {nccl}"
    plane = mxshard.quantize(torch.ones(SQUARE_FORMAT.block, device=world.device), mxshard.SQUARE).planes["square"]
    facts["casts"] = "Triton kernels" if uses_triton(world.device) else "torch"
    facts["matmul"] = _PRODUCTS[mxshard.matmul_path(plane, plane)]
    world.say("\n".join(f"{name:9}{value}" for name, value in facts.items()))


def _check_one_triton() -> None:
    """Packages such as triton and triton-rocm write the same files, so the later one damages the earlier."""
    installed = {distribution.name for distribution in importlib.metadata.distributions()}
    builds = sorted(name for name in installed if name and re.fullmatch(r"(pytorch.)?triton(.rocm|.xpu)?", name))
    if len(builds) > 1:
        raise ValueError(
            f"{' and '.join(builds)} are installed over each other; uninstall them, and then install the one that "
            "your build of torch requires"
        )


def _passes(world: World, name: str, check: Callable[[], None]) -> bool:
    try:
        world.together(check)
    except Refusal as refusal:
        world.say(f"  {name:48}FAILED: {refusal}")
        return False
    world.say(f"  {name:48}ok")
    return True


def _program(_: argparse.Namespace, world: World) -> None:
    world.together(_check_one_triton)
    _describe(world)
    world.say("\nChecks")
    device, kernels = world.device, "kernels against the torch path"
    passed = [_passes(world, "known vectors", partial(selfcheck.known_vectors, device))]
    if uses_triton(device):
        passed.append(_passes(world, kernels, partial(selfcheck.kernels_against_torch, device)))
    else:
        world.say(f"  {kernels:48}skipped: the CPU takes the torch path")
    passed.append(_passes(world, "cut against uncut: three steps", partial(selfcheck.three_steps, device)))
    for exchange in ("seams", "grids"):
        tensors = selfcheck.cast_cut(device, exchange, world.rank, world.size)
        name = f"cut against uncut: {exchange}, world size {world.size}"
        passed.append(_passes(world, name, partial(selfcheck.equal_to_uncut, tensors)))
    for name, train in (("enable_fsdp", selfcheck.train_with_fsdp), ("ZeroOptimizer", selfcheck.train_with_zero)):
        check = partial(selfcheck.saw_the_uncut_cast, *train(device))
        passed.append(_passes(world, f"{name}: weights after a step", check))
    if not all(passed):
        raise Refusal(f"{passed.count(False)} of {len(passed)} checks failed; do not train with this installation")


def main(argv: list[str] | None = None) -> None:
    run(Parser("mxshard check", __doc__), _program, argv)
