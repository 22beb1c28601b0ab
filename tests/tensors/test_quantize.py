import math
import pickle
import random

import numpy as np
import oracle
import pytest
import samples
import torch

import mxshard as mx

ROWWISE = mx.Recipe(planes=("rowwise",))
AFTER_448 = float(np.nextafter(np.float32(448), np.float32(math.inf)))


@pytest.mark.parametrize(
    ("block", "scale", "data"),
    [
        ([0.0, -0.0], 0, [0x00, 0x80]),
        ([1.0, -0.3], 119, [0x78, 0xEA]),
        ([448, 17, 19], 127, [0x7E, 0x58, 0x5A]),
        ([AFTER_448], 128, [0x76]),
        ([9e-40], 0, [0x22]),
        ([1e-36], 0, [0x73]),
        ([3e38], 247, [0x76]),
        ([-math.nan, -1.0], 255, [0x7F] * 32),
        ([-math.inf, -1.0], 255, [0x7F] * 32),
    ],
)
def test_known_blocks(device, block, scale, data):
    x = torch.tensor([block + [0.0] * (32 - len(block))], device=device)
    plane = mx.quantize(x, ROWWISE).rowwise
    assert oracle.raw(plane.scales).tolist() == [[scale]]
    assert oracle.raw(plane.data).tolist() == [data + [0] * (32 - len(data))]


@pytest.mark.parametrize("rounding", ["up", "floor"])
@pytest.mark.parametrize("element", samples.ELEMENTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_pattern(device, dtype, element, rounding):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    recipe = mx.Recipe(samples.PLANES, element, rounding)
    x = patterns.view(256, 256)
    oracle.assert_exact(mx.quantize(x.to(device), recipe), x, recipe)

    # Each pattern as an amax.
    expected = oracle.quantize(patterns[:, None], "rowwise", recipe)[1].ravel()
    np.testing.assert_array_equal(oracle.raw(mx.compute_scales(patterns.to(device), recipe)), expected)

    # Each pattern that fits as an element under a scale of 1, which meets every rounding boundary.
    largest = torch.finfo(element).max
    fitting = torch.where(patterns.abs() <= largest, patterns, 0).view(-1, 16)
    x = torch.cat([fitting, torch.full_like(fitting, largest)], 1).view(-1, 256)
    oracle.assert_exact(mx.quantize(x.to(device), recipe), x, recipe)


@pytest.mark.parametrize("through", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("element", samples.ELEMENTS)
def test_float32_neighbours_of_ties_and_of_scale_steps(device, element, through):
    recipe = mx.Recipe(("rowwise",), element, round_through=through)
    largest = torch.finfo(element).max
    codes = torch.arange(128, dtype=torch.uint8).view(element).float().nan_to_num(largest, largest)
    ties = (codes[:-1] + codes[1:]) / 2
    steps = largest * torch.exp2(torch.arange(-150.0, 120.0).double())
    centres = torch.cat([ties, -ties, steps.float().clamp(max=3e38)])
    near = (centres.view(torch.int32)[:, None] + torch.tensor([-1, 0, 1, 0x8000], dtype=torch.int32)).view(
        torch.float32
    )
    x = torch.zeros(len(centres), 4, 32)
    x[..., 0], x[: 2 * len(ties), :, 1] = near, largest
    x = x.view(-1, 128)
    oracle.assert_exact(mx.quantize(x.to(device), recipe), x, recipe)


@pytest.mark.parametrize("seed", range(24))
def test_random_tensors(device, seed):
    rng = random.Random(seed)
    recipe, dtype = samples.random_recipe(rng), rng.choice(samples.DTYPES)
    x = samples.weight(samples.random_shape(rng), rng.choice(samples.DTYPES), seed, wild=seed % 2)
    skew = seed % 3
    placed = torch.empty(x.numel() + skew, dtype=x.dtype, device=device)[skew:].view(x.shape).copy_(x)
    q = mx.quantize(placed, recipe)
    oracle.assert_exact(q, x, recipe)
    for name, plane in q.planes.items():
        oracle.assert_same_bits(plane.dequantize(dtype), oracle.round_trip(x, name, recipe, dtype))


@pytest.mark.parametrize("dtype", samples.DTYPES)
@pytest.mark.parametrize("element", samples.ELEMENTS)
def test_every_code_decodes_under_every_scale(device, element, dtype):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = data.T[:, :8].contiguous()
    plane = mx.Plane(data.to(device).view(element), scales.to(device).view(torch.float8_e8m0fnu), "rowwise")
    expected = oracle.dequantize(data.numpy(), scales.numpy(), "rowwise", element, dtype)
    oracle.assert_same_bits(plane.dequantize(dtype), expected)


def test_square_commutes_with_transposition(device):
    x = samples.weight((70, 100)).to(device)
    a, b = (mx.quantize(matrix, mx.SQUARE).square for matrix in (x, x.T.contiguous()))
    np.testing.assert_array_equal(oracle.raw(a.data).T, oracle.raw(b.data))
    np.testing.assert_array_equal(oracle.raw(a.scales).T, oracle.raw(b.scales))


@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (0, 32, 32)])
def test_empty_tensors(device, shape):
    assert mx.quantize(torch.empty(shape, device=device)).dequantize().shape == shape


def test_a_parameter_is_quantized_without_a_graph(device):
    x = torch.nn.Parameter(samples.weight((32, 32)).to(device))
    assert not mx.quantize(x).dequantize().requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.quantize(torch.ones(4, 4).double()), TypeError, "x has dtype torch.float64"),
        (lambda: mx.quantize(np.ones((4, 4))), TypeError, "x must be a torch.Tensor"),
        (lambda: mx.quantize(torch.ones(4)), ValueError, "two or more dimensions"),
        (lambda: mx.quantize(torch.ones(4, 8).T), ValueError, "not contiguous"),
        (lambda: mx.quantize(torch.ones(4, 8).to_sparse()), TypeError, "dense"),
        (lambda: mx.quantize(torch.empty(1, 2**31, device="meta")), ValueError, "the limit is"),
        (lambda: mx.quantize(torch.ones(4, 4), "square"), TypeError, "recipe must be"),
        (lambda: mx.quantize(torch.ones(4, 4)).dequantize(torch.int8), TypeError, "dtype torch.int8"),
        (lambda: mx.Recipe(planes="square"), TypeError, "planes must be a tuple"),
        (lambda: mx.Recipe(planes=()), ValueError, "planes must name"),
        (lambda: mx.Recipe(planes=("square", "rows")), ValueError, "planes must name"),
        (lambda: mx.Recipe(element=torch.int8), ValueError, "element"),
        (lambda: mx.Recipe(rounding="down"), ValueError, "rounding"),
        (lambda: mx.Recipe(round_through=torch.int8), ValueError, "round_through"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_plane_refuses_scales_of_another_shape():
    q = mx.quantize(torch.ones(64, 64))
    with pytest.raises(ValueError, match=r"compact scales, of shape \(64, 2\)"):
        mx.Plane(q.rowwise.data, q.colwise.scales, "rowwise").dequantize()


def test_results_can_be_saved_and_pickled(tmp_path):
    q = mx.quantize(x := samples.weight((40, 50)))
    torch.save(q, tmp_path / "q.pt")
    for restored in (torch.load(tmp_path / "q.pt"), pickle.loads(pickle.dumps(q))):
        oracle.assert_exact(restored, x, mx.Recipe())


def test_zero_blocks_stay_zero_when_the_cpu_flushes_subnormals():
    torch.set_flush_denormal(True)
    try:
        q = mx.quantize(torch.zeros(32, 32))
    finally:
        torch.set_flush_denormal(False)
    oracle.assert_exact(q, torch.zeros(32, 32), mx.Recipe())
