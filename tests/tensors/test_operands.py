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
from mxshard.formats.gates import Gate
from mxshard.tensors.operands import Matrix, cast_tokens, largest_scale, multiply, shift_weights, transpose_tokens


def random_matrix(seed, ragged):
    rng = random.Random(seed)
    shape = rng.randint(1, 300), 16 * rng.randint(2, 20) - ragged * rng.randint(1, 15)
    return samples.weight(shape, samples.DTYPES[seed % 3], seed)


def assert_cast_of(cast, x):
    data, scales = oracle_products.per_token(x)
    np.testing.assert_array_equal(oracle.raw(cast[0]), oracle_layouts.padded(data, (1, 16)), strict=True)
    np.testing.assert_array_equal(oracle.values(cast[1]), scales, strict=True)
    return data, scales


@pytest.mark.parametrize("seed", range(6))
def test_tokens_and_their_transposes(device, seed):
    a = random_matrix(seed, ragged=seed % 2)[:150]
    b = samples.weight((len(a), 48 + 101 * seed), a.dtype, seed + 9)
    a[::7], b[1::3] = 0, b[1::3] / 1000
    casts = [cast_tokens(each.to(device)) for each in (a, b)]
    left, left_scale, right, right_scale = transpose_tokens(*casts[0], *casts[1])
    for x, cast, transposed, scale in zip((a, b), casts, (left.T, right), (left_scale, right_scale), strict=True):
        data, expected = oracle_products.over_tokens(*assert_cast_of(cast, x))
        assert scale.item() == expected
        np.testing.assert_array_equal(oracle.raw(transposed), oracle_layouts.padded(data, (128, 16)), strict=True)


@pytest.mark.parametrize("cols", [2, 257, 6144, 32768, 41000])
def test_the_largest_element_of_a_token_is_found_wherever_it_lies(device, cols):
    x = samples.weight((5, cols), torch.bfloat16)
    for token, place in enumerate((0, cols // 2, cols * 4 // 5, cols - 1)):
        x[token, place] = -1e4
    misaligned = torch.cat([x.new_zeros(1), x.view(-1)]).to(device)[1:].view_as(x)
    assert_cast_of(cast_tokens(misaligned), x)


def test_the_largest_scale_is_found_among_many_tokens(device):
    codes, scales = torch.ones(9000, 16, device=device).to(torch.float8_e4m3fn), torch.ones(9000, 1, device=device)
    others = scales.clone()
    scales[-1], others[5000] = 4, 2
    left, left_scale, right, right_scale = transpose_tokens(codes, scales, codes, others)
    for transposed, scale, given in ((left.T, left_scale, scales), (right, right_scale, others)):
        assert torch.equal((transposed.float() * scale)[:9000], given.expand(-1, 16)) and scale == given.max()
        assert not transposed[9000:].float().any()


DEFINITIONS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + ((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
}


@pytest.mark.parametrize(("activation", "cols"), [*((name, 400) for name in DEFINITIONS), ("silu", 20_000)])
def test_an_activation_and_its_derivative_are_cast_from_their_exact_values(device, activation, cols):
    """An exponential differs in its last bits between libraries, so a value on a tie may take either neighbour."""
    generator = torch.Generator().manual_seed(0)
    hidden, grad = (torch.randn(6, each, generator=generator).bfloat16() for each in (2 * cols, cols))
    hidden[0] *= 50
    gate, up = (exact := hidden.double().requires_grad_()).chunk(2, 1)
    product = DEFINITIONS[activation](gate) * up
    for given, expected in ((None, product), (grad.to(device), torch.autograd.grad(product, exact, grad.double())[0])):
        codes, scales = cast_tokens(hidden.to(device), given, Gate(activation))
        data, expected_scales = oracle_products.per_token(expected)
        np.testing.assert_allclose(oracle.values(scales), expected_scales, 1e-5)
        ours, theirs = (each.view(oracle_products.CODE).astype(np.float32) for each in (oracle.raw(codes), data))
        assert (ours != theirs).mean() < 2e-3 and (abs(ours - theirs) <= abs(theirs) / 8 + 2**-9).all()


JOINED_ROWS = [(64, 64), (128, 32, 32), (32, 96), (32, 32, 64, 32, 32)]


@pytest.mark.parametrize("seed", range(8 + 4 * len(JOINED_ROWS)))
def test_weights_under_one_scale(device, seed):
    """From bytes and from decoded values; one weight, or several whose scales differ."""
    from_values, transpose = seed % 4 > 1, bool(seed % 2)
    parts = [random_matrix(min(seed, 8 + seed % 4), ragged=seed // 4 == 1).float()]
    if seed >= 8:
        generator, all_rows = torch.Generator().manual_seed(seed), JOINED_ROWS[seed // 4 - 2]
        factors = [7 ** ((index + seed) % len(all_rows)) for index in range(len(all_rows))]
        parts = [parts[0][:1] * torch.rand(rows, 1, generator=generator) * factors.pop() for rows in all_rows]
    parts[0][:32, :32] *= 2.0 ** -(9 * (seed % 12))
    weight, matrices = torch.cat(parts), []
    for part in parts:
        data, scales = (
            torch.from_numpy(each).contiguous().to(device) for each in oracle.quantize(part, "square", mx.SQUARE)
        )
        decoded = oracle.round_trip(part, "square", mx.SQUARE, torch.bfloat16).contiguous().to(device)
        largest = largest_scale(scales)
        matrices.append(Matrix(decoded, None, 448 * largest) if from_values else Matrix(data, scales, largest))
    shifted, scales = shift_weights(matrices, int(not transpose), largest)
    expected, expected_scale = oracle_products.shifted(weight)
    assert scales.tolist() == [[expected_scale] * shifted.shape[1]]
    expected = oracle_layouts.padded(expected.T if transpose else expected, (16, 16))
    np.testing.assert_array_equal(oracle.raw(shifted.T), expected, strict=True)


def test_a_bias_may_lie_anywhere_in_a_flat_buffer(device):
    codes, scales = torch.ones(16, 16, device=device).to(torch.float8_e4m3fn), torch.ones(16, device=device)
    bias = torch.arange(19, dtype=torch.bfloat16, device=device)[3:]
    product = multiply(codes, scales.view(16, 1), codes.T, scales.view(1, 16), bias, torch.bfloat16, True)
    assert product.tolist() == [list(range(19, 35))] * 16
