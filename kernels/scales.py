"""Amax to E8M0 scale bytes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import Recipe
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch

_CHUNK = 2048


@triton.jit
def scales_kernel(
    amax: tl.tensor, scales: tl.tensor, count: tl.tensor, FORMAT: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    x = formats.round_through(formats.widen(tl.load(amax + index, index < count, other=0.0)), FORMAT)
    tl.store(scales + index, formats.choose_scale(formats.as_float(formats.magnitude(x)), FORMAT)[0], index < count)


def scale_bytes(amax: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """The twin of `reference.scale_bytes`."""
    scales, count = torch.empty_like(amax, dtype=torch.uint8), amax.numel()
    number_format = format_of(recipe, amax.device)
    launch(
        scales_kernel, (ceil_div(count, _CHUNK),), amax.device, amax, scales, count, FORMAT=number_format, CHUNK=_CHUNK
    )
    return scales
