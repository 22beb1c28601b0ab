"""What one rank sends another in an MXFP8 reduce-scatter, and the local work at both ends.

A part is what one owner keeps of the flat gradients. Its packet holds the E4M3 codes of all its 1×32 blocks, then
their scales. Each parameter starts a new block, and its last block is filled with zeros.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT
from mxshard.formats.ranges import ceil_div, round_up
from mxshard.formats.recipe import DEFAULT
from mxshard.kernels import gradients as gradients_kernel
from mxshard.kernels.gradients import Run
from mxshard.runtime.dispatch import uses_triton
from mxshard.tensors import reference
from mxshard.tensors.windows import WINDOW


class Piece(NamedTuple):
    """One parameter's elements in a part."""

    length: int
    is_cast: bool


class PartLayout:
    """Which elements of a part are cast, and where its packet holds them. It is the same for every part.

    Attributes:
        length: The elements of a part.
        exact: The ranges that are not cast.
        packet_size: In bytes.
    """

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.length = 0
        self.exact: list[slice] = []
        cast: list[slice] = []
        for length, is_cast in pieces:
            ranges = cast if is_cast else self.exact
            start = self.length
            # Neighbours are joined, unless the second must start a new block.
            if ranges and ranges[-1].stop == start and not (is_cast and (start - ranges[-1].start) % ROW_BLOCK):
                start = ranges.pop().start
            self.length += length
            if self.length > start:
                ranges.append(slice(start, self.length))
        elements = sum(round_up(each.stop - each.start, ROW_BLOCK) for each in cast)
        self.packet_size = round_up(ROW_FORMAT.nbytes((1, elements)), 16)
        self.runs: list[Run] = []
        codes_at, scales_at = 0, elements
        for each in cast:
            self.runs.append(Run(each.start, each.stop - each.start, codes_at, scales_at))
            blocks = ceil_div(each.stop - each.start, ROW_BLOCK)
            codes_at += blocks * ROW_BLOCK
            scales_at += blocks


def cast_parts(parts: Tensor, own: int, layout: PartLayout) -> Tensor:
    """The packets of `parts`, which is [peers, kept, length], for every peer but `own`: [peers - 1, kept, bytes]."""
    packets = parts.new_empty((len(parts) - 1, parts.shape[1], layout.packet_size), dtype=torch.uint8)
    if uses_triton(parts.device):
        for run in layout.runs:
            gradients_kernel.cast(parts, own, packets, run)
        return packets
    others = [peer for peer in range(len(parts)) if peer != own]
    for elements, codes, scales in _windows(layout):
        for peer, packet in zip(others, packets, strict=True):
            x = parts[peer, :, elements].float()
            blocks = pad(x, (0, -x.shape[1] % ROW_BLOCK)).unflatten(1, (-1, ROW_BLOCK))
            packet[:, scales] = byte = reference.scale_bytes(blocks.abs().amax(2), DEFAULT)
            packet[:, codes] = reference.encode_blocks(blocks, byte[:, :, None], ROW_FORMAT.element).flatten(1)
    return packets


def sum_parts(
    parts: Tensor, own: int, packets: Tensor, layout: PartLayout, out: Tensor, factor: float, divisor: float
) -> None:
    """Fills the runs of `out`, [kept, length], with the peers' sum times `factor`, over `divisor`.

    The sum is taken in FP32 in the order of the peers: `parts[own]` as it is, and the others from their `packets`.
    """
    if uses_triton(parts.device):
        for run in layout.runs:
            gradients_kernel.add_up(parts, own, packets, run, out, factor, divisor)
        return
    for elements, codes, scales in _windows(layout):
        own_part = parts[own, :, elements].float()
        total = torch.zeros_like(own_part)
        for peer in range(len(parts)):
            if peer == own:
                total += own_part
                continue
            packet = packets[peer - (peer > own)]
            blocks = reference.values_of(packet[:, codes], ROW_FORMAT.element).view(len(packet), -1, ROW_BLOCK)
            total += (blocks * reference.powers_of_two(packet[:, scales])[:, :, None]).flatten(1)[:, : total.shape[1]]
        out[:, elements] = total.mul_(factor).div_(divisor)


def _windows(layout: PartLayout) -> Iterator[tuple[slice, slice, slice]]:
    """The elements, codes and scales of the runs, in pieces that stay in the cache."""
    for start, length, codes_at, scales_at in layout.runs:
        for low in range(0, length, WINDOW):
            high = min(low + WINDOW, length)
            yield (
                slice(start + low, start + high),
                slice(codes_at + low, codes_at + round_up(high, ROW_BLOCK)),
                slice(scales_at + low // ROW_BLOCK, scales_at + ceil_div(high, ROW_BLOCK)),
            )
