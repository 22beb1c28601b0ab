"""Grouped FP8 GEMMs, for a stack of experts that each take a range of the tokens. On the CPU, the same in torch.

Operands are E4M3 bytes as in `operands`, and results are BF16: Hopper's grouped GEMM has no other formats. `ends` holds
the int32 end of each expert's tokens.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from mxshard.runtime.dispatch import operator
from mxshard.tensors.operands import E4M3, shift_plane


def has_grouped_gemm(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0))


def _ranges(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]


def _product_in_torch(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return (torch.mm(a.float(), b.float().T) * scale).bfloat16()


def _empty_stack_product(
    a: Tensor, a_scale: Tensor, data: Tensor, scales: Tensor, largest: Tensor, summed_dim: int, ends: Tensor, fast: bool
) -> Tensor:
    return a.new_empty((a.shape[0], data.shape[2 - summed_dim]), dtype=torch.bfloat16)


@operator(_empty_stack_product)
def multiply_by_stack(
    a: Tensor, a_scale: Tensor, data: Tensor, scales: Tensor, largest: Tensor, summed_dim: int, ends: Tensor, fast: bool
) -> Tensor:
    """Each expert's tokens times its square plane, summed over that matrix's dimension `summed_dim`."""
    experts, rows, cols = data.shape
    shifted, scale = shift_plane(data.view(-1, cols), scales.flatten(0, 1), largest, transpose=summed_dim == 0)
    stack = shifted.view(cols, experts, rows).transpose(0, 1) if summed_dim == 0 else shifted.view(data.shape)
    a, stack = a.view(E4M3), stack.view(E4M3)
    if a.is_cuda:
        by_token, by_output = a_scale.repeat(a.shape[0]), scale.repeat(stack.shape[:2])
        return torch._scaled_grouped_mm(
            a, stack.mT, by_token, by_output, ends, out_dtype=torch.bfloat16, use_fast_accum=fast
        )
    product = a.new_zeros((a.shape[0], stack.shape[1]), dtype=torch.bfloat16)
    for tokens, matrix in zip(_ranges(ends), stack, strict=True):
        product[tokens] = _product_in_torch(a[tokens], matrix, a_scale * scale)
    return product


@operator(
    lambda a, a_scale, b, b_scale, ends: a.new_empty((ends.shape[0], a.shape[0], b.shape[0]), dtype=torch.bfloat16)
)
def multiply_groups(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor) -> Tensor:
    """`a @ b.T` over each expert's range of the summed dimension. Each range is a positive multiple of 16 long."""
    a, b, experts = a.view(E4M3), b.view(E4M3), ends.shape[0]
    if a.is_cuda:
        a_scales, b_scales = a_scale.repeat(experts * a.shape[0]), b_scale.repeat(experts * b.shape[0])
        return torch._scaled_grouped_mm(a, b.t(), a_scales, b_scales, ends, out_dtype=torch.bfloat16)
    return torch.stack([_product_in_torch(a[:, tokens], b[:, tokens], a_scale * b_scale) for tokens in _ranges(ends)])
