"""The bytes that FP8 GEMMs read."""

import random

import numpy as np
import oracle
import oracle_layouts
import oracle_products
import pytest
import samples
import torch

import mxshard as mx
from mxshard.tensors.operands import cast_operand, shift_plane
from mxshard.tensors.per_tensor import tensor_amax


def random_matrix(seed, ragged):
    rng = random.Random(seed)
    shape = rng.randint(1, 300), 16 * rng.randint(2, 20) - ragged * rng.randint(1, 15)
    return samples.weight(shape, samples.DTYPES[seed % 3], seed)


@pytest.mark.parametrize("seed", range(18))
def test_an_activation_in_both_orientations(device, seed):
    """The first twelve seeds cover every variant that writes both: dtype, element, and ragged rows or not."""
    x, element = random_matrix(seed, ragged=seed // 6 == 1), samples.ELEMENTS[seed % 2]
    wants_plain, wants_transposed = (True, True) if seed < 12 else (seed < 15, seed >= 15)
    on_device = x.to(device)
    plain, transposed, scale = cast_operand(on_device, tensor_amax(on_device), element, wants_plain, wants_transposed)
    data, expected_scale = oracle_products.per_tensor(x, element)
    assert scale.item() == expected_scale
    if wants_plain:
        np.testing.assert_array_equal(oracle.raw(plain), oracle_layouts.padded(data, (1, 16)), strict=True)
    if wants_transposed:
        np.testing.assert_array_equal(oracle.raw(transposed), oracle_layouts.padded(data.T, (16, 16)), strict=True)


@pytest.mark.parametrize("seed", range(8))
def test_a_plane_under_one_scale(device, seed):
    weight, transpose = random_matrix(seed, ragged=seed % 4 > 1).float(), bool(seed % 2)
    weight[:32, :32] *= 2.0 ** -(20 * seed)
    data, scales = (
        torch.from_numpy(part).contiguous().to(device) for part in oracle.quantize(weight, "square", mx.SQUARE)
    )
    shifted, scale = shift_plane(data, scales, scales.max().int(), transpose)
    expected, expected_scale = oracle_products.shifted(weight)
    assert scale.item() == expected_scale
    expected = oracle_layouts.padded(expected.T if transpose else expected, (16, 16))
    np.testing.assert_array_equal(oracle.raw(shifted), expected, strict=True)
