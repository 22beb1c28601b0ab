"""FP8 GEMMs as Hopper and Ada have them: a scale for each token, and one for a weight. On the CPU, the same in torch.

An operand is an E4M3 matrix with float32 scales. The GEMM needs the summed side padded to a multiple of 16, and the
outer side too on the right. The compiler leaves the operators here whole. It sees the GPU's GEMM itself, since its own
call of that takes half the host time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.gates import Gate, gate_named
from mxshard.formats.ranges import round_up
from mxshard.formats.recipe import SQUARE
from mxshard.kernels.launcher import allocator_on
from mxshard.kernels.products.tokens import Operand, aligned, as_operand, cast_pitch, token_caster
from mxshard.kernels.products.transposes import empty_transposes, token_transposer
from mxshard.kernels.products.weights import weight_shifter
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.dispatch import operator, uses_triton
from mxshard.tensors import ops, reference
from mxshard.tensors.per_tensor import scale_for
from mxshard.tensors.scale_layouts import repeat_square

E4M3, FP32 = SQUARE_FORMAT.element, torch.float32
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_SLOPES: dict[str, Any] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


class Matrix(NamedTuple):
    """A square plane's codes, scales and largest scale; or values to cast to one, no scales, and a bound on them."""

    data: Tensor
    grid: Tensor | None
    largest: Tensor


def padded(x: Tensor, multiple: int) -> Tensor:
    """A matrix with zeros added to both sides."""
    short = (0, -x.shape[1] % multiple, 0, -x.shape[0] % multiple)
    return F.pad(x, short) if any(short) else x


def unpadded(product: Tensor, rows: int, cols: int) -> Tensor:
    if product.shape == (rows, cols):
        return product
    return product[:rows, :cols].clone(memory_format=torch.contiguous_format)


def check_not_freed(weight: Tensor) -> None:
    """FSDP2 frees a gathered weight between passes. `check_tensor` is slow on the host, so it only words the error."""
    if not weight.untyped_storage().nbytes():
        check_tensor("the weight", weight, (weight.dtype,))


def _allocator_like(x: Tensor) -> Any:
    return lambda shape, strides, dtype: x.new_empty_strided(shape, strides, dtype=dtype)


def gated(rows: Tensor, grad: Tensor | None, form: Gate) -> Tensor:
    """The gated product of FP32 rows; or, given that product's gradient, theirs."""
    given = (rows[:, ::2], rows[:, 1::2]) if form.is_interleaved else rows.chunk(2, 1)
    limit = form.limit or torch.inf
    gate, up = given[0].clamp(max=limit) * form.sharpness, given[1].clamp(-limit, limit) + form.offset
    value = ACTIVATIONS[form.function](gate) / form.sharpness
    if grad is None:
        return value * up
    of_gate = _SLOPES[form.function](grad.view_as(up) * up, gate).masked_fill(given[0] > limit, 0)
    of_up = (grad.view_as(up) * value).masked_fill(given[1].abs() > limit, 0)
    return torch.stack([of_gate, of_up], 2 if form.is_interleaved else 1).flatten(1)


def empty_cast(x: Tensor, grad: Tensor | None, gate_name: str) -> tuple[Tensor, Tensor]:
    tokens, pitch = x.numel() // x.shape[-1], cast_pitch(x.shape[-1], gate_named(gate_name), grad is not None)
    return x.new_empty((tokens, pitch), dtype=E4M3), x.new_empty((tokens, 1), dtype=FP32)


def cast_tokens(x: Tensor, grad: Tensor | None = None, gate: Gate | None = None) -> Operand:
    """Each row of a contiguous tensor, cast as by `quantize_per_tensor`, and its scale; which is 0 for a row of zeros.

    With a gate, a row has two halves, each a multiple of 16 long. What is cast is then their gated product; or, given
    that product's `grad`, the gradient of the row.
    """
    return Operand(*_cast_tokens(x, grad, "" if gate is None else gate.name))


@operator(empty_cast)
def _cast_tokens(x: Tensor, grad: Tensor | None, gate_name: str) -> tuple[Tensor, Tensor]:
    gate = gate_named(gate_name)
    if uses_triton(x.device):
        dtypes = (x.dtype,) if grad is None else (x.dtype, grad.dtype)
        return token_caster(x.device, x.shape[-1], gate, *dtypes)(x, grad)
    rows = x.view(-1, x.shape[-1]).float()
    if gate is not None:
        rows = gated(rows, grad, gate)
    factors = scale_for(amax := rows.abs().amax(1, keepdim=True), E4M3)
    codes = reference.encode(F.pad(rows, (0, -rows.shape[1] % 16)) * factors, E4M3)
    return codes.view(E4M3), factors.reciprocal().masked_fill_(amax == 0, 0)


def _empty_transposes(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return empty_transposes(_allocator_like(a), a.shape[0], a.shape[1], b.shape[1])


@operator(_empty_transposes)
def transpose_tokens(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The operands of `a.T @ b`, which sums over the tokens. Each is rounded again, under its largest scale."""
    if uses_triton(a.device):
        return token_transposer(a.device, a.shape[1], b.shape[1])(a, a_scales, b, b_scales)
    left, a_largest, right, b_largest = results = _empty_transposes(a, a_scales, b, b_scales)
    for codes, scales, out, largest in ((a, a_scales, left.T, a_largest), (b, b_scales, right, b_largest)):
        factors = scales * largest.copy_(scales.max()).masked_fill(largest == 0, 1).reciprocal()
        out.view(torch.uint8).copy_(
            reference.encode(F.pad(codes.float() * factors, (0, 0, 0, len(out) - len(codes))), E4M3)
        )
    return results


def largest_scale(scales: Tensor) -> Tensor:
    """The largest of some scale bytes, as a float32 number."""
    return reference.powers_of_two(scales.max())


def shift_weights(matrices: Sequence[Matrix], summed_dim: int, after: Tensor) -> Operand:
    """Weights below each other, under one scale: the right side of a GEMM, and that scale for each column.

    Scales are powers of two, so an element keeps its value unless it falls below E4M3's normal range. `after` is not
    read: it stops a compiled forward pass from making the backward pass's copy, and keeping it.
    """
    data, grids, largest = zip(*matrices, strict=True)
    return Operand(*_shift_weights(after, data, grids, largest, summed_dim))


def _empty_shifted(
    after: Tensor, data: Sequence[Tensor], grids: Any, largest: Any, summed_dim: int
) -> tuple[Tensor, Tensor]:
    sides = sum(round_up(each.shape[0], 16) for each in data), round_up(data[0].shape[1], 16)
    summed, outer, new = sides[summed_dim], sides[1 - summed_dim], _allocator_like(data[0])
    return new((summed, outer), (1, summed), E4M3), new((1, outer), (outer, 1), FP32)


@operator(_empty_shifted)
def _shift_weights(
    after: Tensor, data: Sequence[Tensor], grids: Sequence[Tensor | None], largest: Sequence[Tensor], summed_dim: int
) -> tuple[Tensor, Tensor]:
    if uses_triton(device := after.device):
        shift = matrix_shifter(device, data[0].dtype, *[each.shape for each in data])
        return shift([*zip(data, grids, largest, strict=True)], summed_dim, after)
    check_not_freed(data[0])
    codes, scales = _empty_shifted(after, data, grids, largest, summed_dim)
    most = torch.stack([*largest]).amax()
    byte = reference.scale_bytes(most, SQUARE) if grids[0] is None else most.to(SQUARE_FORMAT.scale).view(torch.uint8)
    shifted = torch.cat([padded(under_scale(*each, byte), 16) for each in zip(data, grids, strict=True)])
    codes.view(torch.uint8).copy_(reference.encode(shifted if summed_dim == 0 else shifted.T, E4M3))
    return codes, scales.fill_(reference.powers_of_two(byte))


@functools.cache
def matrix_shifter(device: torch.device, dtype: torch.dtype, *shapes: torch.Size) -> Callable[..., Operand]:
    """Does what `shift_weights` does. A launch takes one weight, or two neighbours of one shape."""
    *tops, rows = itertools.accumulate((round_up(shape[0], 16) for shape in shapes), initial=0)
    sides = rows, round_up(shapes[0][1], 16)
    launches, first = [], 0
    while first < len(shapes):
        count = 2 if shapes[first + 1 : first + 2] == (shapes[first],) else 1
        by_dim = [weight_shifter(device, dtype, shapes[first], count, dim == 0, tops[first], rows) for dim in (0, 1)]
        launches.append((first, first + count - 1, by_dim))
        first += count

    def shift(matrices: Sequence[Matrix], summed_dim: int, _: Tensor) -> Operand:
        check_not_freed(matrices[0][0])
        summed, outer, new = sides[summed_dim], sides[1 - summed_dim], allocator_on(device)
        codes, scales = new((summed, outer), (1, summed), E4M3), new((1, outer), (outer, 1), FP32)
        # A launch sees only the bounds of its own weights.
        if len(launches) > 1 and any(largest is not matrices[0][2] for _, _, largest in matrices):
            most = torch.stack([largest for _, _, largest in matrices]).amax()
            matrices = [Matrix(data, grid, most) for data, grid, _ in matrices]
        for first, last, by_dim in launches:
            (a, a_grid, a_largest), (b, b_grid, b_largest) = matrices[first], matrices[last]
            by_dim[summed_dim](aligned(a), a_grid, a_largest, aligned(b), b_grid, b_largest, codes, scales, None)
        return as_operand((codes, scales))

    return shift


def under_scale(data: Tensor, grid: Tensor | None, byte: Tensor) -> Tensor:
    if grid is None:
        data, grid = ops.quantize(data, "square", E4M3, SQUARE.rounding, None)
    factors = repeat_square(torch.exp2((grid.int() - byte).float()), "rowwise", data.shape[0])
    return data.view(E4M3).float() * repeat_square(factors, "colwise", data.shape[1])


@operator(lambda a, a_scale, b, b_scale, bias, dtype: a.new_empty((a.shape[0], b.shape[1]), dtype=dtype))
def _emulate_scaled_mm(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A GEMM with a scale for each row: on the CPU, and for results other than BF16, which a GPU's cannot write."""
    if a.is_cuda:
        product = torch._scaled_mm(a, b, a_scale.new_ones(()), b_scale[0, 0], None, None, FP32, True).mul_(a_scale)
    else:  # in FP64 the sums are exact, so a token's result does not depend on how the library splits the rows
        product = torch.mm(a.double(), b.double()).float().mul_(a_scale).mul_(b_scale)
    return (product if bias is None else product.add_(bias)).to(dtype)


def multiply(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """`a @ b + bias` of FP8 matrices. `fast` lets the tensor cores keep their own, shorter, running sums."""
    if bias is not None and not torch.compiler.is_compiling() and bias.storage_offset() % 8:
        bias = bias.clone()  # the GEMM reads it in vectors, and DeepSpeed's flat buffers do not align parameters
    if a.is_cuda and (dtype == torch.bfloat16 or not a_scale.dim()):
        return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, dtype, fast)  # `F.scaled_mm` adds host time
    return _emulate_scaled_mm(a, a_scale, b, b_scale, bias, dtype)
