"""The two ends of an MXFP8 reduce-scatter: the cast into packets, and their sum in FP32.

Both take one run of elements from each of `parts`, which is [peers, kept, length]. Peer `own` is this rank, whose
parts are neither cast nor sent. `sharded/gradient_packets.py` describes the packets.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import DEFAULT
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch

# (blocks of a program, elements in a thread's vector, warps), tuned on Hopper
SHAPES = {"cast": (128, 8, 4), "sum": (64, 16, 4)}


class Run(NamedTuple):
    """Neighbouring elements of a part that are cast, and where their packet holds them."""

    start: int
    length: int
    codes_at: int
    scales_at: int


@triton.jit
def _places(length: tl.tensor, BLOCKS: tl.constexpr, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's first block; and from there, its blocks and elements, each with a mask."""
    first = tl.program_id(0).to(tl.int64) * BLOCKS
    left = tl.minimum(length - first * 32, BLOCKS * 32).to(tl.int32)
    block = tl.arange(0, BLOCKS)[:, None]
    element = tl.max_contiguous(block * 32 + tl.arange(0, 32)[None, :], [1, VECTOR])
    return first, block, block * 32 < left, element, element < left


@triton.jit(do_not_specialize=["scales_at", "kept", "own"])
def cast_gradients_kernel(
    parts: tl.tensor,
    packets: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    peer_stride: tl.tensor,
    kept_stride: tl.tensor,
    packet_size: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    kept: tl.tensor,
    own: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCKS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    first, block, is_block, element, is_element = _places(length, BLOCKS, VECTOR)
    other, part = tl.program_id(2).to(tl.int64), tl.program_id(1).to(tl.int64)
    source = parts + (other + (other >= own)) * peer_stride + part * kept_stride + start + first * 32
    packet = packets + (other * kept + part) * packet_size
    x = formats.widen(tl.load(source + element, is_element, other=0.0))
    byte, inverse = formats.choose_scale(formats.amax(x, 1, FORMAT.native), FORMAT)
    tl.store(packet + codes_at + first * 32 + element, formats.encode(x * inverse, FORMAT), is_block)
    tl.store(packet + scales_at + first + block, byte, is_block)


@triton.jit(do_not_specialize=["scales_at", "kept", "own", "peers"])
def sum_gradients_kernel(
    parts: tl.tensor,
    packets: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    peer_stride: tl.tensor,
    kept_stride: tl.tensor,
    packet_size: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    kept: tl.tensor,
    own: tl.tensor,
    peers: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    factor: tl.tensor,
    divisor: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCKS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    first, block, is_block, element, is_element = _places(length, BLOCKS, VECTOR)
    part = tl.program_id(1).to(tl.int64)
    source = parts + own.to(tl.int64) * peer_stride + part * kept_stride + start + first * 32
    own_part = formats.widen(tl.load(source + element, is_element, other=0.0))
    total = tl.zeros((BLOCKS, 32), tl.float32)
    other = own * 0
    while other < peers - 1:
        packet = packets + (other.to(tl.int64) * kept + part) * packet_size
        code = tl.load(packet + codes_at + first * 32 + element, is_block, other=0)
        byte = tl.load(packet + scales_at + first + block, is_block, other=0)
        if other == own:
            total += own_part
        total += formats.decode(code, FORMAT) * formats.scale_value(byte.to(tl.int32))
        other += 1
    if other == own:
        total += own_part
    result = formats.narrow(tl.div_rn(total * factor, divisor), out.dtype.element_ty, FORMAT.native)
    tl.store(out + part * out_stride + start + first * 32 + element, result, is_element)


def _launch(
    job: str, parts: torch.Tensor, own: int, packets: torch.Tensor, run: Run, *others: torch.Tensor | float
) -> None:
    blocks, vector, warps = SHAPES[job]
    start, length, codes_at, scales_at = run
    peers, kept, _ = parts.shape
    kernel, depth = (cast_gradients_kernel, peers - 1) if job == "cast" else (sum_gradients_kernel, 1)
    places = start, length, parts.stride(0), parts.stride(1), packets.shape[-1], codes_at, scales_at, kept, own
    launch(
        kernel,
        (ceil_div(length, 32 * blocks), kept, depth),
        parts.device,
        parts,
        packets,
        *places,
        *others,
        FORMAT=format_of(DEFAULT, parts.device),
        BLOCKS=blocks,
        VECTOR=vector,
        warps=warps,
        fuses=False,  # a decoded value that overflows must be Inf, whatever is added to it
    )


def cast(parts: torch.Tensor, own: int, packets: torch.Tensor, run: Run) -> None:
    _launch("cast", parts, own, packets, run)


def add_up(
    parts: torch.Tensor, own: int, packets: torch.Tensor, run: Run, out: torch.Tensor, factor: float, divisor: float
) -> None:
    _launch("sum", parts, own, packets, run, len(parts), out, out.stride(0), factor, divisor)
