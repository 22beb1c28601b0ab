"""Scales in the layouts that GEMMs read, and the product of two planes."""

import numpy as np
import oracle
import oracle_layouts
import pytest
import samples
import torch
from scaled_gemm import ScaledGemm

import mxshard as mx
from mxshard.tensors.gemm import matmul, matmul_path

USES = [("rowwise", "rowwise"), ("colwise", "colwise"), ("square", "rowwise"), ("square", "colwise")]
# transpose_a, transpose_b, and the planes that are not square
PRODUCTS = {
    "forward": (False, True, "rowwise", "rowwise"),
    "input gradient": (False, False, "rowwise", "colwise"),
    "weight gradient": (True, False, "colwise", "colwise"),
    "both transposed": (True, True, "colwise", "rowwise"),
}


def plane_of(x, kind, element=torch.float8_e4m3fn):
    return mx.quantize(x, mx.Recipe((kind,), element)).planes[kind]


def expected_grid(x, kind, orientation):
    """The scale of each 1×32 or 32×1 block of a matrix, which is that of its first element."""
    each = oracle.spread(oracle.quantize(x, kind, mx.Recipe())[1], kind, x.shape)
    return each[:, ::32] if orientation == "rowwise" else each[::32]


@pytest.mark.parametrize("shape", [(64, 64), (128, 128), (130, 161), (2, 3, 33, 140), (0, 32)])
@pytest.mark.parametrize(("kind", "orientation"), USES)
def test_padded_and_swizzled_scales(shape, kind, orientation):
    x = samples.weight(shape)
    plane = plane_of(x.to("cuda" if torch.cuda.is_available() else "cpu"), kind)
    padded, swizzled = plane.padded_scales(orientation), plane.swizzled_scales(orientation)
    assert padded.dtype == swizzled.dtype == torch.float8_e8m0fnu
    assert padded.is_contiguous() and swizzled.is_contiguous()
    for index in np.ndindex(*shape[:-2]):
        grid, rowwise = expected_grid(x[index], kind, orientation), orientation == "rowwise"
        wanted = oracle_layouts.padded(grid, (128, 4) if rowwise else (4, 128))
        np.testing.assert_array_equal(oracle.raw(padded)[index], wanted, strict=True)
        wanted = oracle_layouts.swizzled(grid if rowwise else grid.T)
        np.testing.assert_array_equal(oracle.raw(swizzled)[index], wanted, strict=True)


def test_the_default_orientation():
    planes = mx.quantize(torch.ones(64, 64), samples.ALL_PLANES).planes.values()
    assert [plane.scales.shape for plane in planes] == [(64, 2), (2, 64), (2, 2)]
    assert [plane.padded_scales().shape for plane in planes] == [(128, 4), (4, 128), (128, 4)]


def operands(product, square, device, m=40, k=96, n=48):
    """Two planes, the options, and the exact product. Small integers make every sum exact, in any order."""
    transpose_a, transpose_b, *kinds = PRODUCTS[product]
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-7, 8, shape, generator=generator).float() for shape in ((m, k), (k, n)))
    a[:, 32:64] *= 4
    a[32:] *= 2
    b[64:] *= 8
    b[:, 32:] *= 4
    stored = a.T if transpose_a else a, b.T if transpose_b else b
    planes = [
        plane_of(x.contiguous().to(device), "square" if square else kind) for x, kind in zip(stored, kinds, strict=True)
    ]
    return *planes, {"transpose_a": transpose_a, "transpose_b": transpose_b}, a.double() @ b.double()


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("product", PRODUCTS)
def test_products_are_exact(device, product, square):
    a, b, options, exact = operands(product, square, device)
    for dtype in samples.DTYPES:
        oracle.assert_same_bits(matmul(a, b, dtype, **options), exact.to(dtype))


def test_a_float16_result_of_operands_beyond_its_range():
    a, b = (plane_of(torch.full((3, 5), 2.0**power), "rowwise") for power in (40, -40))
    assert matmul(a, b, torch.float16, transpose_b=True).tolist() == [[5.0] * 3] * 3


@pytest.mark.parametrize("rows", [130, 1])
@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("product", PRODUCTS)
def test_the_native_call(product, square, rows, monkeypatch):
    a, b, options, exact = operands(product, square, "meta", rows, 160, 272)
    assert matmul_path(a, b, **options) == "native"
    with ScaledGemm() as gemm:
        out = matmul(a, b, **options)
    assert (gemm.calls, out.shape, out.dtype) == (1, exact.shape, torch.bfloat16)

    monkeypatch.setitem(matmul.__globals__, "has_mxfp8_gemm", lambda device: True)
    a, b, options, exact = operands(product, square, "cpu", rows, 160, 272)
    with ScaledGemm() as gemm:
        out = matmul(a, b, torch.float32, **options)
    assert gemm.calls == 1
    oracle.assert_same_bits(out, exact.float())


@pytest.mark.parametrize(
    ("m", "k", "n", "element", "place"),
    [
        (32, 32, 32, torch.float8_e4m3fn, "cpu"),
        (32, 32, 32, torch.float8_e5m2, "meta"),
        (32, 48, 32, torch.float8_e4m3fn, "meta"),
        (32, 32, 24, torch.float8_e4m3fn, "meta"),
        (0, 32, 32, torch.float8_e4m3fn, "meta"),
    ],
)
def test_what_the_native_gemm_cannot_take_is_decoded(m, k, n, element, place):
    a, b = (plane_of(torch.ones(shape, device=place), "square", element) for shape in ((m, k), (k, n)))
    assert matmul_path(a, b) == "decode"
    with ScaledGemm() as gemm:
        assert matmul(a, b).shape == (m, n)
    assert gemm.calls == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: matmul(q, q.square), TypeError, "a must be a Plane"),
        (lambda q: matmul(q.rowwise, q.rowwise), ValueError, "b is a rowwise plane"),
        (lambda q: matmul(q.colwise, q.colwise), ValueError, "change transpose_a"),
        (lambda q: matmul(q.square, q.square), ValueError, r"a gives \[32, 64\] and b gives \[32, 64\]"),
        (lambda q: matmul(q.square, plane_of(torch.ones(2, 64, 32), "square")), ValueError, "quantize a matrix"),
        (lambda q: matmul(q.square, plane_of(torch.ones(64, 32, device="meta"), "square")), ValueError, "one device"),
        (lambda q: matmul(q.square, q.square, torch.int8, transpose_b=True), TypeError, "the result has dtype"),
        (lambda q: q.rowwise.swizzled_scales("colwise"), ValueError, "Only a square plane has both"),
        (lambda q: q.square.padded_scales("square"), ValueError, "orientation must be"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(mx.quantize(torch.ones(32, 64), samples.ALL_PLANES))


def test_autocast_does_not_change_the_product():
    plane = mx.quantize(torch.full((32, 32), 1e3), mx.SQUARE).square
    with torch.autocast("cpu", torch.float16):
        product = mx.matmul(plane, plane, torch.float32)
    assert torch.equal(product, torch.full((32, 32), 32 * 1024.0**2))
