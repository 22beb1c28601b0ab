import random

import numpy as np
import oracle
import oracle_layouts
import pytest
import samples
import torch

import mxshard as mx
from mxshard.kernels import rows as rows_kernel
from mxshard.tensors.rows import ROWWISE, dequantize_rows, quantize_rows

LAYOUTS = ["swizzled", "linear"]


def check(x, device, alignment, layout, recipe=ROWWISE, dtype=torch.bfloat16):
    matrix = x.flatten(0, -2)
    padded = torch.cat([matrix, matrix.new_zeros(len(matrix), -x.shape[-1] % alignment)], 1)
    codes, grid = oracle.quantize(padded, "rowwise", recipe)
    data, scales = quantize_rows(x.to(device), alignment, layout, recipe)
    assert (data.dtype, scales.dtype) == (recipe.element, torch.float8_e8m0fnu)
    np.testing.assert_array_equal(oracle.raw(data), codes, strict=True)
    expected = oracle_layouts.swizzled(grid) if layout == "swizzled" else grid.ravel()
    np.testing.assert_array_equal(oracle.raw(scales), expected, strict=True)
    decoded = oracle.dequantize(codes, grid, "rowwise", recipe.element, dtype)
    oracle.assert_same_bits(dequantize_rows(data, scales, dtype, layout), decoded)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "alignment"),
    [((1, 32), 32), ((128, 256), 32), ((130, 96), 64), ((2, 3, 45, 288), 128), ((33, 45), 32), ((5, 64), 608)],
)
def test_shapes_and_padding(device, shape, alignment, layout):
    check(samples.weight(shape, torch.bfloat16, wild=True), device, alignment, layout)


@pytest.mark.parametrize("seed", range(8))
def test_random_tensors(device, seed):
    rng = random.Random(seed)
    drawn = samples.random_recipe(rng)
    recipe = mx.Recipe(("rowwise",), drawn.element, drawn.rounding, drawn.round_through)
    x = samples.weight(samples.random_shape(rng), samples.DTYPES[seed % 3], seed, wild=True)
    check(x, device, 32 * rng.randint(1, 5), LAYOUTS[seed % 2], recipe, rng.choice(samples.DTYPES))


def test_the_kernel_writes_all_padding_and_nothing_beyond(kernel_device):
    x = samples.weight((3, 64), torch.bfloat16)
    data, scales = (torch.full((n + 512,), 0xAA, dtype=torch.uint8, device=kernel_device) for n in (3 * 96, 512))
    rows_kernel.quantize(x.to(kernel_device), data[:-512].view(3, 96), scales[:-512], ROWWISE, True)
    codes, grid = oracle.quantize(torch.nn.functional.pad(x, (0, 32)), "rowwise", ROWWISE)
    assert data.tolist() == [*codes.ravel(), *[0xAA] * 512]
    assert scales.tolist() == [*oracle_layouts.swizzled(grid), *[0xAA] * 512]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 64), (64, 0)])
def test_empty_tensors(device, shape, layout):
    data, scales = quantize_rows(torch.empty(shape, device=device), layout=layout)
    assert scales.shape == (0,)
    assert dequantize_rows(data, scales.view(torch.uint8), layout=layout).shape == shape


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    end = samples.weight((128, 4096), torch.bfloat16)
    x = torch.zeros(2**19 + 128, 4096, dtype=end.dtype, device="cuda")
    x[-128:] = end
    data, scales = quantize_rows(x)
    decoded = dequantize_rows(data, scales, end.dtype)[-128:]
    oracle.assert_same_bits(decoded, oracle.round_trip(end, "rowwise", ROWWISE, end.dtype))


X = torch.ones(4, 64)
DATA, SCALES = X.to(torch.float8_e4m3fn), torch.zeros(512, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_rows(X[0]), ValueError, "two or more dimensions"),
        (lambda: quantize_rows(X.T), ValueError, "x is not contiguous"),
        (lambda: quantize_rows(X.int()), TypeError, "x has dtype"),
        (lambda: quantize_rows(X, 48), ValueError, "alignment must be a multiple of 32"),
        (lambda: quantize_rows(X, 0), ValueError, "alignment must be at least 32"),
        (lambda: quantize_rows(X, 32.0), TypeError, "alignment must be an integer"),
        (lambda: quantize_rows(X, 2**31), ValueError, "padded to alignment"),
        (lambda: quantize_rows(X, layout=True), ValueError, "layout must be"),
        (lambda: quantize_rows(X, recipe=mx.SQUARE), ValueError, "recipe has planes"),
        (lambda: dequantize_rows(X, SCALES), TypeError, "data has dtype"),
        (lambda: dequantize_rows(DATA.view(16, 16), SCALES), ValueError, "multiple of 32"),
        (lambda: dequantize_rows(DATA, SCALES.float()), TypeError, "scales has dtype"),
        (lambda: dequantize_rows(DATA, SCALES, layout="linear"), ValueError, r"have shape \(8,\)"),
        (lambda: dequantize_rows(DATA, SCALES, torch.int8), TypeError, "the result has dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
