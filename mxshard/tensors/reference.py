"""The numerics in torch and einops: the path of CPU tensors, and the twin of the Triton kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from einops import reduce
from torch import Tensor
from torch.nn.functional import pad

from mxshard.formats.blocks import Block, Stack
from mxshard.formats.format import BLOCKS, E2M1, E2M1_VALUES, E4M3, GLOBAL_RANGE, PlanePart
from mxshard.formats.recipe import Recipe
from mxshard.tensors.windows import Window, windows

SeamRuns = Sequence[tuple[int, Tensor]]  # where each starts in the flattened grid, and its amax as int32 bits

_LARGEST_FLOAT = torch.finfo(torch.float32).max


def scale_bytes(amax: Tensor, recipe: Recipe) -> Tensor:
    """The E8M0 byte of each amax."""
    amax = round_through(amax, recipe).abs()
    largest = recipe.format.largest
    if recipe.rounding == "up":
        bits = (amax * (1 / largest)).view(torch.int32)
        # Below 2^-126 the exponent field is 0, and byte 0 (2^-127) covers half of that range.
        byte = ((bits + 0x7FFFFF) >> 23) * (bits > 0x400000)
    else:
        byte = ((amax.view(torch.int32) >> 23) - (math.frexp(largest)[1] - 1)).clamp_(min=0)
    return torch.where(amax < math.inf, byte, 255).to(torch.uint8)


def round_through(x: Tensor, recipe: Recipe) -> Tensor:
    return (x if recipe.round_through is None else x.to(recipe.round_through)).float()


def powers_of_two(byte: Tensor) -> Tensor:
    """The float32 value of each E8M0 byte."""
    return byte.view(torch.float8_e8m0fnu).float()


def encode(scaled: Tensor, element: torch.dtype) -> Tensor:
    """Rounds float32 values to FP8 bytes, saturating, with 0x7F for every NaN. Overwrites `scaled`."""
    largest = torch.finfo(element).max
    data = scaled.clamp_(-largest, largest).to(element).view(torch.uint8)
    return data.masked_fill_(scaled.isnan(), 0x7F) if scaled.sum().isnan() else data


def encode_blocks(blocks: Tensor, byte: Tensor, element: torch.dtype) -> Tensor:
    """The codes of float32 blocks under their scale bytes."""
    # The inverse of the scale. In uint8, 254 - 255 is 255 again: NaN.
    return encode(blocks * powers_of_two(254 - byte), element)


def global_scales(amax: Tensor) -> Tensor:
    """NVFP4's, of each float32 amax."""
    scale = torch.full_like(amax, GLOBAL_RANGE).div_(amax.abs()).clamp_(max=_LARGEST_FLOAT)
    return scale.masked_fill_(amax == 0, 1).masked_fill_(~amax.isfinite(), math.nan)


def as_divisor(global_scale: Tensor) -> Tensor:
    """With the reciprocal of each one that is a factor."""
    return global_scale.where(global_scale > 0, -1 / global_scale)


def block_scales(amax: Tensor, global_scale: Tensor | None, recipe: Recipe) -> Tensor:
    """The scale byte of each amax, in any format."""
    if global_scale is None:
        return scale_bytes(amax, recipe)
    return encode((amax * (global_scale * (1 / 6))).masked_fill_(amax == math.inf, math.nan), E4M3)


def scale_values(byte: Tensor, global_scale: Tensor | None) -> Tensor:
    """What decoding multiplies the elements by."""
    if global_scale is None:
        return byte if byte.dtype == torch.float32 else powers_of_two(byte)
    scales = values_of(byte, E4M3)
    return torch.where(global_scale < 0, scales * global_scale.abs(), scales / global_scale)


def e2m1_level(sizes: Tensor) -> Tensor:
    """The code of each of E2M1's magnitudes, and a fraction for one in between. The steps are 0.5, then 1, then 2."""
    return (2 * sizes).minimum(sizes + 2).minimum(sizes / 2 + 4)


def encode_e2m1(blocks: Tensor, byte: Tensor, global_scale: Tensor | None) -> Tensor:
    """As `encode_blocks`, with a byte for each code of four bits. Under a scale that is NaN, they are 0."""
    if global_scale is None:
        inverse = powers_of_two(254 - byte)
    else:
        inverse = (values_of(byte, E4M3) * global_scale.reciprocal()).reciprocal_().clamp_(max=_LARGEST_FLOAT)
    size = (blocks * inverse).abs_().nan_to_num_(0).clamp_(max=E2M1_VALUES[-1])
    # `e2m1_level`, rounded before each sum, which would round too.
    code = (size * 2).round_().minimum(size.round().add_(2)).minimum((size / 2).round_().add_(4))
    return code.to(torch.uint8).add_(blocks.signbit() & ~inverse.isnan(), alpha=8)


def pack_pairs(codes: Tensor) -> Tensor:
    codes = pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_pairs(pairs: Tensor, cols: int) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[..., :cols]


def values_of(codes: Tensor, element: torch.dtype) -> Tensor:
    """The float32 value of each code, unscaled."""
    if element == E2M1:
        table = torch.tensor([*E2M1_VALUES, *(-each for each in E2M1_VALUES)], dtype=torch.float32, device=codes.device)
    else:
        table = torch.arange(256, dtype=torch.uint8, device=codes.device).view(element).float()
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _amax(blocks: Tensor) -> Tensor:
    return reduce(blocks.abs(), "r h c w -> r c", "max")


def partial_amax(shard: Tensor, stack: Stack, start: int, grids: dict[str, Tensor]) -> None:
    for window in windows(stack, start, start + shard.numel(), shard.device):
        x = window.read(shard, start).float()
        for plane, grid in grids.items():
            rows, entries = window.entries(grid, 0, BLOCKS[plane])
            entries.copy_(_amax(window.to_blocks(x, BLOCKS[plane]))[rows])


def _seams_in(window: Window, block: Block, blocks: Tensor, seams: SeamRuns) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each run: its amax, the mask of the blocks that are in it, and their places there."""
    for entry, amax in seams:
        places = window.block_numbers(block, blocks) - entry
        inside = (places >= 0) & (places < len(amax))
        yield amax, inside, places[inside]


def raise_amax(shard: Tensor, stack: Stack, start: int, recipe: Recipe, amax: Tensor, seams: SeamRuns = ()) -> None:
    """Raises the int32 bits of each matrix's amax to the shard's, and sets the seams' to the shard's."""
    block = recipe.format.block
    for window in windows(stack, start, start + shard.numel(), shard.device):
        x = round_through(window.read(shard, start), recipe)
        own = amax[window.matrices]
        torch.maximum(own, x.reshape(len(own), -1).abs().view(torch.int32).amax(1), out=own)
        if seams:
            blocks = window.to_blocks(x, block)
            for run, inside, places in _seams_in(window, block, blocks, seams):
                run[places] = _amax(blocks)[inside].abs().view(torch.int32)


def cast(
    shard: Tensor,
    stack: Stack,
    start: int,
    targets: Sequence[PlanePart],
    recipe: Recipe,
    *,
    measure: bool,
    write: bool,
    seams: SeamRuns = (),
) -> None:
    """With `measure`, fills the grids with the shard's own scales, or for `seams` with those of their amax. With
    `write`, encodes it under the grids' scales.
    """
    for window in windows(stack, start, start + shard.numel(), shard.device):
        x = round_through(window.read(shard, start), recipe)
        for format, data, grid, first, of_the_stack in targets:
            blocks = window.to_blocks(x, format.block)
            global_scale = window.global_scales(of_the_stack, blocks)
            if measure:
                amax = _amax(blocks)
                rows, entries = window.entries(grid, first, format.block)
                for run, inside, places in _seams_in(window, format.block, blocks, seams):
                    amax[inside] = run[places].view(torch.float32)
                entries.copy_(block_scales(amax[:, None, :, None], global_scale, recipe)[rows, 0, :, 0])
            if write:
                byte = window.scales(grid, first, format.block, blocks)
                if format.has_four_bits:
                    codes = pack_pairs(window.from_blocks(encode_e2m1(blocks, byte, global_scale)))
                else:
                    codes = window.from_blocks(encode_blocks(blocks, byte, format.element))
                window.of_codes(format).write(data, format.code_range(start, start, stack.cols)[0], codes)


def decode(source: PlanePart, stack: Stack, out: Tensor) -> None:
    """Decodes a whole plane into the flat `out`."""
    format, data, grid, first, of_the_stack = source
    for window in windows(stack, 0, out.numel(), out.device):
        codes = window.of_codes(format).read(data, 0)
        codes = unpack_pairs(codes, len(window.cols)) if format.has_four_bits else codes
        blocks = window.to_blocks(values_of(codes, format.element), format.block)
        byte = window.scales(grid, first, format.block, blocks)
        blocks.mul_(scale_values(byte, window.global_scales(of_the_stack, blocks)))
        window.write(out, 0, window.from_blocks(blocks))
