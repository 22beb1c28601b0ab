"""Compiles, for a GPU that need not be present, every kernel that the public calls launch.

Run as a program, outside Triton's interpreter: `python tests/support/cross_compile.py everything cuda 90`.
It prints what it found as JSON.
"""

import json
import re
import sys

import numpy as np
import torch
import triton
from samples import shard_of
from triton.backends.compiler import GPUTarget
from turns import cast_in_turns

import mxshard as mx
from mxshard.compute.generating import times_encoded
from mxshard.formats.chunks import Chunks
from mxshard.formats.gates import Gate
from mxshard.formats.layers import Heads, Norm
from mxshard.fsdp.private.copy_in import pack_gradients
from mxshard.kernels import launcher, turns
from mxshard.plain.casts import Cast
from mxshard.runtime import dispatch, guard
from mxshard.sharded import stages
from mxshard.sharded.exchange import SeamExchange
from mxshard.sharded.gradient_packets import PartLayout, Piece, cast_parts, sum_parts
from mxshard.sharded.packet import pack_evenly
from mxshard.sharded.plan import Plan
from mxshard.sharded.unpack import Unpacker
from mxshard.tensors import (
    activations,
    block_fp8,
    cross_entropy,
    grouped,
    operands,
    per_head,
    per_tensor,
    routing,
    rows,
)
from mxshard.weights.byte_backed import ByteBacked

NEED_FP8_TENSOR_CORES = {"multiply_groups_kernel", "sum_over_groups_kernel"}
SHARED_KILOBYTES = {80: 163, 89: 99, 90: 227, 100: 227}


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(backend, arch):
    """Returns the list to which each launch then adds its compiled kernel."""
    compiled = []
    triton.runtime.driver.set_active(AbsentGpu(GPUTarget(backend, arch, 32 if backend == "cuda" else 64)))
    # With a hook set, as torch sets one for NVSHMEM, Triton writes each kernel's constants as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    dispatch.TRITON_DEVICES.add("cpu")
    facts = turns.DeviceFacts(132, arch // 10 if backend == "cuda" else 0, 1024 * SHARED_KILOBYTES.get(arch, 0))
    turns.device_facts = lambda _: facts

    def compile_only(kernel, grid):
        def call(*args, **options):
            if arch == 80 and kernel.__name__ in NEED_FP8_TENSOR_CORES:
                return  # there compute="fp8" is refused, and "auto" decodes
            if "FORMAT" in options:
                native = backend == "cuda" and arch >= 90
                options["FORMAT"] = launcher.KernelFormat(**vars(options["FORMAT"]) | {"native": native})
            compiled.append((kernel.warmup(*args, grid=grid, **options), options))

        return call

    triton.runtime.JITFunction.__getitem__ = compile_only
    return compiled


def launch_experts():
    x, plane = torch.ones(64, 256, dtype=torch.bfloat16), mx.quantize(torch.ones(3, 256, 256), mx.SQUARE).square.bytes()
    ends, pairs, rows_of_pairs = routing.route(torch.zeros(64, 2, dtype=torch.int64), 3)
    tables, (codes, *cast) = grouped.tile_groups(ends, 128), routing.cast_to_rows(x, rows_of_pairs)
    for summed_dim, bias, dtype in ((0, x[:3], x.dtype), (1, None, torch.float32)):
        hidden = grouped.multiply_groups(*cast, *plane, summed_dim, bias, *tables, dtype)
        grouped.stack_gradient(*cast, None, codes, cast[1], pairs, *tables, summed_dim, dtype)
    gate, weights = Gate("silu", 1.702, 7, 1, True), x[:, :2]
    _, kept = routing.cast_weighted(hidden, gate, pairs, weights, True)
    routing.cast_weighted_derivative(kept, hidden[:, :128].contiguous(), gate, pairs, weights, True)
    for summed_dim, gate in ((0, Gate("silu", 1.702, 7, 1, True)), (1, Gate("silu"))):
        routing.multiply_pairs(x, plane, summed_dim, x[:3], rows_of_pairs, x.dtype)
        routing.multiply_pairs(x, plane, summed_dim, None, rows_of_pairs, x.dtype, gate, x[:, :2])
    routing.sum_rows(hidden, rows_of_pairs, x.dtype)


def launch_layer_passes():
    """At Qwen3-1.7B's sizes, where a row of the cosines has an entry for each thread."""
    x, hidden, joined = (torch.ones(2, width, dtype=torch.bfloat16) for width in (2048, 2 * 6144, 4096))
    norm, cast, table = Norm(1e-6, 0.0), activations.Wanted(cast=True), x[:, :128].contiguous()
    activations.add_and_normalize(x, x, 1.0, x[0], norm, cast)
    activations.norm_derivative(x, x, x[0], norm, x, 1.0, cast, True)
    rotation = table[0], table[0], table, table, Heads(16, 8, 128, 128, 128, norm, norm)
    activations.rotation_derivative(activations.rotate(joined, *rotation, 2), joined, *rotation, cast, True)
    _, kept = activations.activate(hidden, Gate("silu"), cast, True)
    activations.activation_derivative(hidden[:, :6144].contiguous(), *kept, Gate("silu"), cast, cast)


def launch_four_bits():
    stages._FEW_TILES, x = 0, torch.ones(64, 256, dtype=torch.bfloat16)
    for recipe in (mx.NVFP4, mx.MXFP4, mx.NVFP4_SQUARE):
        mx.quantize(x, recipe).dequantize(torch.bfloat16)
        packing = pack_evenly([Chunks((96, 256), 0, 2)], recipe.formats)
        unpacker = Unpacker(packing.places, x.dtype, x.device)
        unpacker(torch.zeros(2, packing.size, dtype=torch.uint8), recipe, x.new_empty(unpacker.size))
    mx.quantize(torch.ones(33, 33), mx.NVFP4).dequantize()
    block_fp8.from_blocks(x.to(torch.float8_e4m3fn), torch.ones(1, 2)).dequantize(torch.bfloat16)
    cast_in_turns([[shard_of(x.float(), *cut)] for cut in ((0, 4104), (4104, x.numel()))], mx.NVFP4, "seams")


def launch_adamw():
    params = [torch.ones(2, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    for param in params:
        param.grad = param.clone()
    mx.AdamW(params).step()
    mx.AdamW(params[1:], state="fp32").step()


def launch_everything():
    launch_adamw()
    launch_experts()
    launch_layer_passes()
    launch_four_bits()
    x = torch.ones(64, 256, dtype=torch.bfloat16)
    unusual = mx.Recipe(("square",), torch.float8_e5m2, "floor", torch.bfloat16)
    mx.quantize(x).rowwise.dequantize(torch.bfloat16)
    for master in (x, x.float()):
        Cast(mx.SQUARE, (), as_bytes=False).decoded(master, x.dtype)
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

    ragged = torch.ones(64, 259)
    mx.quantize(ragged)
    scales = mx.amax_grids(64, 259)[0].to(torch.uint8)
    mx.partial_cast(ragged.view(-1), torch.empty(64 * 259, dtype=torch.uint8), None, scales, None, 64, 259, 0)
    packing = pack_evenly([Chunks((96, 256), 0, 2)], mx.SQUARE.formats)
    packets = torch.zeros(2, packing.size, dtype=torch.uint8)
    for dtype in (torch.bfloat16, torch.uint8):
        unpacker = Unpacker(packing.places, dtype, x.device, [(0,)])
        out, ready = torch.empty(unpacker.size, dtype=dtype), torch.empty(unpacker.ready_size, dtype=torch.uint8)
        for prepared in ((), (ready, 1, 0), (ready, 1, 1)):
            unpacker(packets, mx.SQUARE, out, *prepared)
    for summed_dim in (0, 1):
        unpacker(packets, mx.SQUARE, None, ready, 1, summed_dim)
    for weight in (x, x.float(), ByteBacked.of(mx.quantize(x, mx.SQUARE).square, x.dtype)):
        times_encoded(x[:3], [weight, weight], None, (64, 64))
    times_encoded(x[:3].float(), [x.float().T.contiguous()], x[0, :64].float(), (64,), 0)
    exchange = SeamExchange(Plan(packing.own(0)[0], 0, mx.SQUARE.formats, "seams"), np.array([[16]]), x.device)
    exchange.adopt(packets[0], exchange.buffer)
    cast = operands.cast_tokens(x)
    operands.transpose_tokens(*cast, *cast)
    for activation, cols in zip(operands.ACTIVATIONS, (28672, 384, 256), strict=True):
        for grad in (None, x.new_ones(2, cols)):
            operands.cast_tokens(x.new_ones(2, 2 * cols), grad, Gate(activation))
    data = cast[0].view(torch.uint8)
    for summed_dim in (0, 1):
        for weight in ((data, data[:2, :8].contiguous(), torch.ones(())), (x, None, torch.ones(()))):
            operands.shift_weights([operands.Matrix(*weight)] * 3, summed_dim, x)

    layout, parts = PartLayout([Piece(256, True)]), x.view(4, 16, 256)
    sum_parts(parts, 1, cast_parts(parts, 1, layout), layout, torch.empty(16, 256), 1.0, 4.0)

    pack_gradients([x, x[0]], torch.empty(65 * 256), 4)
    for plane in mx.quantize(torch.ones(128, 256), mx.Recipe(("rowwise", "square"))).planes.values():
        block_fp8.to_blocks(plane, torch.tensor(0))
    guard.checksums([x, x[1:]])

    labels = torch.zeros(64, dtype=torch.int64)
    for logits in (x, ragged, ragged.half()):
        cross_entropy.token_loss_gradient(logits, labels, *cross_entropy.token_losses(logits, labels, -100), -100)

    rows.dequantize_rows(*rows.quantize_rows(x), torch.bfloat16)
    per_tensor.quantize_per_tensor(x, 2.0)
    per_tensor.dequantize_per_tensor(*per_tensor.quantize_per_tensor(x)[:2], torch.bfloat16)
    per_head.dequantize_per_head(*per_head.quantize_per_head(x.view(2, 8, 8, 128)[:, :, :3, :80]), torch.bfloat16)


def cast_a_model(sides):
    shapes = [(rows, cols) for rows in sides for cols in sides]
    caster = mx.ShardCaster([mx.Shard(torch.ones(shape), shape) for shape in shapes], mx.SQUARE)
    caster.cast()
    for tensor in caster.gather():
        tensor.dequantize(torch.bfloat16)


def joins_and_splits_fp8_pairs(ptx):
    """Whether a converted pair is both joined into a word and used in another way. ptxas 12.8 then loses bytes."""
    pairs, joined, used_otherwise = set(), set(), set()
    for line in ptx.splitlines():
        is_conversion, is_join = re.search(r"satfinite\.e\dm\dx2", line), re.search(r"mov\.b32\s+%r\d+, \{", line)
        (pairs if is_conversion else joined if is_join else used_otherwise).update(re.findall(r"%rs\d+", line))
    return bool(pairs & joined & used_otherwise)


def describe(kernel, options):
    tiling, ptx = options.get("TILING"), kernel.asm.get("ptx", "")
    return {
        "name": kernel.name,
        "bytes": len(kernel.asm.get("cubin") or kernel.asm["hsaco"]),
        "shared": kernel.metadata.shared,
        "stages": options.get("STAGES", 1),
        "tiling": tiling and vars(tiling),
        "writes_elements": kernel.name not in ("amax_kernel", "measure_operand_kernel") and options.get("WRITE", True),
        "decodes_four_bits": kernel.name in ("dequantize_kernel", "unpack_kernel") and options["FORMAT"].four_bits,
        "joins_and_splits_fp8_pairs": joins_and_splits_fp8_pairs(ptx),
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]", ptx)),
        "vector_stores": bool(re.search(r"st\.global\S*\.v[24]", ptx)),
        "copies_tiles": "cp.async" in ptx,
    }


def everything(compiled):
    launch_everything()
    return [describe(*launch) for launch in compiled]


def experts(compiled):
    launch_experts()
    return [describe(*launch) for launch in compiled]


def two_models(compiled):
    """The variants that each model needs."""
    stages._FEW_TILES, needed = 0, []
    for sides in ([64, 33], [1, 16, 17, 50, 576, 577, 768]):
        cast_a_model(sides)
        needed.append(sorted({f"{kernel.name} {kernel.hash}" for kernel, _ in compiled}))
        compiled.clear()
    return needed


if __name__ == "__main__":
    job, backend, arch = sys.argv[1:]
    launches = compile_instead_of_launching(backend, int(arch) if arch.isdigit() else arch)
    print(json.dumps({"everything": everything, "experts": experts, "two_models": two_models}[job](launches)))
