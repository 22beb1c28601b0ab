import math

import numpy as np
import oracle
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from traffic import Traffic

from mxshard.tensors.per_tensor import dequantize_per_tensor, quantize_per_tensor

E4M3, E5M2 = samples.ELEMENTS


@np.errstate(all="ignore")
def expected(tensor, scale, element):
    """(data bytes, scale_inv, amax)"""
    code, largest, _ = oracle.FORMATS[element]
    x = oracle.values(tensor)
    amax = np.abs(x).max(initial=0)
    if scale is None:
        scale = math.nan if not np.isfinite(amax) else min(np.float32(largest) / amax, 2.0**127) if amax else 1
    product = np.asarray(x * np.float32(scale))
    data = np.where(np.isnan(product), 0x7F, np.asarray(product.clip(-largest, largest)).astype(code).view(np.uint8))
    return data.astype(np.uint8), torch.tensor(np.float32(1) / np.float32(scale)), torch.tensor(np.float32(amax))


def assert_exact(result, wanted):
    np.testing.assert_array_equal(oracle.raw(result[0]), wanted[0], strict=True)
    oracle.assert_same_bits(result[1], wanted[1])
    oracle.assert_same_bits(result[2], wanted[2])


@pytest.mark.parametrize("scale", [None, 37.3])
@pytest.mark.parametrize(("dtype", "element"), list(zip(samples.DTYPES, [E4M3, E4M3, E5M2], strict=True)))
@pytest.mark.parametrize("shape", [(), (0, 3), (15,), (3, 7, 1001), (128, 256)])
def test_random_tensors(device, shape, dtype, element, scale):
    x = samples.weight(shape, dtype)
    result = quantize_per_tensor(x.to(device), scale, element)
    assert result[0].dtype == element
    assert_exact(result, expected(x, scale, element))


@pytest.mark.parametrize("element", samples.ELEMENTS)
def test_every_bfloat16_under_a_given_scale(device, element):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for scale in (1.0, 0.7):
        given = torch.tensor([scale], device=device, requires_grad=True)
        result = quantize_per_tensor(x.to(device), given, element)
        assert_exact(result, expected(x, scale, element))
        assert not result[1].requires_grad


@pytest.mark.parametrize("scale", [None, 2.0])
@pytest.mark.parametrize("place", [0, 16390, -1])
@pytest.mark.parametrize("peak", [0.0, -9e-40, 1e-36, -3e38, -math.inf, -math.nan])
def test_one_extreme_value_sets_amax_wherever_it_lies(device, peak, place, scale):
    x = torch.zeros(16384 + 16 + 5)
    x[place] = peak
    assert_exact(quantize_per_tensor(x.to(device), scale), expected(x, scale, E4M3))


def test_a_shard_that_starts_at_an_odd_address(device):
    x = samples.weight((1000,), torch.bfloat16)
    assert_exact(quantize_per_tensor(x.to(device)[1:], 3.0), expected(x[1:], 3.0, E4M3))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", samples.DTYPES)
@pytest.mark.parametrize("element", samples.ELEMENTS)
def test_every_code_decodes(device, element, dtype):
    codes = (torch.arange(3 * 1459) % 256).to(torch.uint8).view(3, -1)
    for scale_inv in (0.3, 2.0**-127, 3e36, math.nan):
        product = codes.numpy().view(oracle.FORMATS[element][0]).astype(np.float32) * np.float32(scale_inv)
        wanted = torch.from_numpy(product.astype(oracle.WIDE[dtype]).astype(np.float32)).to(dtype)
        decoded = dequantize_per_tensor(codes.to(device).view(element), torch.tensor(scale_inv, device=device), dtype)
        oracle.assert_same_bits(decoded, wanted)


def _flat_shards():
    rank, device, world = dist.get_rank(), rank_device(), dist.group.WORLD
    start, stop = [(0, 33), (33, 33), (33, 1000)][rank]
    for place, peak in [(0, 900.0), (-1, -900.0), (0, -math.nan), (-1, math.nan), (-1, math.inf)]:
        whole = samples.weight((1000,))
        whole[place] = peak
        shard = whole[start:stop].to(device)
        for scale in (None, 3.0):
            data, *scalars = expected(whole, scale, E4M3)
            with Traffic() as traffic:
                assert_exact(quantize_per_tensor(shard, scale, group=world), (data[start:stop], *scalars))
            assert traffic.calls == [("allreduce", torch.int32, 4)]
        assert_exact(quantize_per_tensor(shard), expected(shard, None, E4M3))

    x = torch.full((4,), rank + 1.0, device=device)
    with pytest.raises(TypeError, match="rank 1: x has dtype"):
        quantize_per_tensor(x.double() if rank == 1 else x, group=world)
    with pytest.raises(ValueError, match="ranks disagree"):
        quantize_per_tensor(x, element=E5M2 if rank == 2 else E4M3, group=world)
    with pytest.raises(ValueError, match="ranks disagree"):
        quantize_per_tensor(x, 1.0 if rank == 0 else None, group=world)
    return quantize_per_tensor(x, group=world, check=False)[2].item()


@pytest.mark.parametrize("backend", BACKENDS)
def test_flat_shards_share_one_amax_and_raise_together(backend):
    assert run_ranks(3, _flat_shards, backend=backend) == [3.0] * 3


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    end = samples.weight((1005,), torch.bfloat16)
    x = torch.zeros(2**31 + len(end), dtype=end.dtype, device="cuda")
    x[2**31 :] = end
    data, scale_inv, amax = quantize_per_tensor(x)
    assert_exact((data[2**31 :], scale_inv, amax), expected(end, None, E4M3))
    decoded = dequantize_per_tensor(data, scale_inv, end.dtype)[2**31 :]
    oracle.assert_same_bits(decoded, (data[2**31 :].float() * scale_inv).to(end.dtype))


X = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_per_tensor(X.to(E4M3)), TypeError, "x has dtype"),
        (lambda: quantize_per_tensor(X.T), ValueError, "x is not contiguous"),
        (lambda: quantize_per_tensor(X, X[0]), ValueError, "scale has shape"),
        (lambda: quantize_per_tensor(X, X[0, 0].half()), TypeError, "scale has dtype"),
        (lambda: quantize_per_tensor(X, X[0, 0].to("meta")), ValueError, "scale is on device meta"),
        (lambda: quantize_per_tensor(X, 0), ValueError, "scale must be between"),
        (lambda: quantize_per_tensor(X, math.nan), ValueError, "scale must be between"),
        (lambda: quantize_per_tensor(X, E5M2), TypeError, "scale must be a torch.Tensor"),
        (lambda: quantize_per_tensor(X, element=torch.int8), ValueError, "element must be"),
        (lambda: quantize_per_tensor(X, group="world"), TypeError, "group must be"),
        (lambda: dequantize_per_tensor(X, X[0, 0]), TypeError, "data has dtype"),
        (lambda: dequantize_per_tensor(X.to(E4M3), X), ValueError, "scale_inv has shape"),
        (lambda: dequantize_per_tensor(X.to(E4M3), X[0, 0], E5M2), TypeError, "the result has dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
