"""FP8 with one float32 scale for a whole tensor."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.ranges import ceil_div
from mxshard.formats.recipe import Recipe
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch

# (elements, warps, bytes of output in a thread's vector). A program that measures ends in one atomic, so it is large.
SHAPES = {"amax": (16384, 4, 16), "quantize": (8192, 4, 16), "dequantize": (2048, 4, 16)}


@triton.jit
def _chunk(
    number: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's indices and mask. Chunks cover only whole groups of 16, so a tensor of any length moves in vectors."""
    first, place = number.to(tl.int64) * CHUNK, tl.max_contiguous(tl.arange(0, CHUNK), VECTOR)
    return first + place, place < tl.minimum(count - first, CHUNK).to(tl.int32) // 16 * 16


@triton.jit
def _tail(count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The indices and mask of the elements that the chunks leave."""
    index = count // 16 * 16 + tl.arange(0, 16)
    return index, index < count


@triton.jit
def scale_for(largest: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    scale = tl.div_rn(57344.0 if FORMAT.e5m2 else 448.0, largest)
    scale = formats.as_float(tl.minimum(formats.magnitude(scale), 254 << 23))
    # Inf and NaN times zero are NaN.
    return largest * 0.0 + tl.where(largest == 0, 1.0, scale)


@triton.jit
def _pass(
    source: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    MEASURE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    x = formats.widen(tl.load(source + index, inside, other=0.0))
    if data is not None:
        tl.store(data + index, formats.encode(x * scale, FORMAT), inside)
    if MEASURE:
        largest = formats.magnitude(tl.reshape(formats.amax(x, 0, FORMAT.native), ()))
        tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def quantize_per_tensor_kernel(
    source: tl.tensor,
    given: tl.tensor,
    data: tl.tensor,
    scale_inv: tl.tensor,
    amax: tl.tensor,
    count: tl.tensor,
    FORMAT: tl.constexpr,
    CHUNK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    if data is None:
        scale = 1.0
    elif given is None:
        scale = scale_for(tl.load(amax), FORMAT)
        number = tl.num_programs(0) - 1 - number  # the pass that measured left the end of the tensor in the cache
    else:
        scale = tl.load(given)
    index, inside = _chunk(number, count, CHUNK, VECTOR)
    _pass(source, data, scale, amax, index, inside, data is None or given is not None, FORMAT)
    if number == 0:
        tail, left = _tail(count)
        _pass(source, data, scale, amax, tail, left, data is None or given is not None, FORMAT)
        if data is not None:
            tl.store(scale_inv, tl.div_rn(1.0, scale))


@triton.jit
def _decode(data: tl.tensor, scale: tl.tensor, out: tl.tensor, inside: tl.tensor, FORMAT: tl.constexpr) -> None:
    x = formats.decode(tl.load(data, inside), FORMAT) * scale
    tl.store(out, formats.narrow(x, out.dtype.element_ty, FORMAT.native), inside)


@triton.jit(do_not_specialize=["count"])
def dequantize_per_tensor_kernel(
    data: tl.tensor,
    scale_inv: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    FORMAT: tl.constexpr,
    CHUNK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    scale = tl.load(scale_inv)
    index, inside = _chunk(tl.program_id(0), count, CHUNK, VECTOR)
    _decode(data + index, scale, out + index, inside, FORMAT)
    if tl.program_id(0) == 0:
        tail, left = _tail(count)
        _decode(data + tail, scale, out + tail, left, FORMAT)


def _run(kernel: Any, job: str, recipe: Recipe, itemsize: int, x: torch.Tensor, *others: torch.Tensor | None) -> None:
    chunk, warps, vector = SHAPES[job]
    count = x.numel()
    grid = (max(ceil_div(count, chunk), 1),)  # an empty tensor still has a scale
    constants: dict[str, Any] = {"FORMAT": format_of(recipe, x.device), "CHUNK": chunk, "VECTOR": vector // itemsize}
    launch(kernel, grid, x.device, x, *others, count, warps=warps, **constants)


def measure(x: torch.Tensor, amax: torch.Tensor, recipe: Recipe) -> None:
    """Raises `amax` to the largest magnitude in `x`."""
    _run(quantize_per_tensor_kernel, "amax", recipe, 1, x, None, None, None, amax)


def quantize(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    data: torch.Tensor,
    scale_inv: torch.Tensor,
    amax: torch.Tensor,
    recipe: Recipe,
) -> None:
    """Fills `data` and `scale_inv`. With a `scale` it also measures into `amax`; with none it derives one from it."""
    _run(quantize_per_tensor_kernel, "quantize", recipe, 1, x, scale, data, scale_inv, amax)


def dequantize(data: torch.Tensor, scale_inv: torch.Tensor, out: torch.Tensor, recipe: Recipe) -> None:
    _run(dequantize_per_tensor_kernel, "dequantize", recipe, out.itemsize, data, scale_inv, out)
