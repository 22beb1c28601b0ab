"""Compiles, for a GPU that need not be present, every kernel that the public calls launch.

Run as a program, outside Triton's interpreter: `python tests/cross_compile.py cuda 90`. Prints what it found as JSON.
"""

import dataclasses
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import mxshard as mx
from mxshard import dispatch, per_head, per_tensor, rows, stages
from mxshard.kernels import launcher


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(backend, arch):
    """Returns the list to which each launch then adds its compiled kernel."""
    compiled = []
    triton.runtime.driver.set_active(AbsentGpu(GPUTarget(backend, arch, 32 if backend == "cuda" else 64)))
    dispatch.TRITON_DEVICES.add("cpu")

    def compile_only(kernel, grid):
        def call(*args, **options):
            if "F" in options:
                assert isinstance(options["F"], launcher.Format)
                options["F"] = dataclasses.replace(options["F"], native=backend == "cuda" and arch >= 90)
            compiled.append(kernel.warmup(*args, grid=grid, **options))

        return call

    triton.runtime.JITFunction.__getitem__ = compile_only
    return compiled


def launch_everything():
    x = torch.ones(64, 256, dtype=torch.bfloat16)
    unusual = mx.Recipe(("square",), torch.float8_e5m2, "floor", torch.bfloat16)
    mx.quantize(x).rowwise.dequantize(torch.bfloat16)
    mx.quantize(torch.ones(33, 33), unusual).square.dequantize(torch.float16)

    grids = mx.amax_grids(64, 256, x.dtype)
    mx.partial_amax(x.view(-1), *grids, 64, 256, 0)
    outputs = [torch.empty(x.numel(), dtype=torch.uint8) for _ in grids]
    mx.partial_cast(x.view(-1), *outputs, *map(mx.compute_scales, grids), 64, 256, 0)

    stages._FEW_TILES = 0
    master = torch.nn.Parameter(torch.ones(64 * 256))
    master.grad = torch.ones_like(master)
    caster = mx.ShardCaster([mx.Shard(master, (64, 256))], mx.SQUARE)
    mx.FusedAdamW([master], caster).step()
    caster.cast()
    caster.gather()
    mx.ShardCaster([mx.Shard(x.view(-1)[1:1025], (32, 32))], exchange="grids").cast()

    rows.dequantize_rows(*rows.quantize_rows(x), torch.bfloat16)
    per_tensor.quantize_per_tensor(x, 2.0)
    per_tensor.dequantize_per_tensor(*per_tensor.quantize_per_tensor(x)[:2], torch.bfloat16)
    per_head.dequantize_per_head(*per_head.quantize_per_head(x.view(2, 8, 8, 128)[:, :, :3, :80]), torch.bfloat16)


if __name__ == "__main__":
    backend, arch = sys.argv[1:]
    kernels = compile_instead_of_launching(backend, int(arch) if arch.isdigit() else arch)
    launch_everything()
    report = [
        {
            "name": kernel.name,
            "bytes": len(kernel.asm["cubin" if backend == "cuda" else "hsaco"]),
            "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]", kernel.asm.get("ptx", ""))),
        }
        for kernel in kernels
    ]
    print(json.dumps(report))
