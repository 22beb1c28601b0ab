import math

import numpy as np
import oracle
import pytest
import samples
import torch

from mxshard.tensors.per_head import dequantize_per_head, quantize_per_head


@np.errstate(all="ignore")
def assert_exact(result, tensor, dtype=torch.bfloat16):
    """Checks the data, the scales, and what they decode to."""
    x = oracle.values(tensor)
    amax = np.abs(x).max(-1, keepdims=True)
    scale = np.maximum(amax / np.float32(127), np.float32(2.0**-126))
    data = np.where(np.isfinite(amax), np.rint(x * (np.float32(1) / scale)), 0).astype(np.int8)
    scale = np.select([amax == 0, np.isfinite(amax)], [np.float32(0), scale], np.float32("nan"))
    np.testing.assert_array_equal(result[0].cpu().numpy(), data, strict=True)
    oracle.assert_same_bits(result[1], torch.from_numpy(scale[..., 0]))
    decoded = (data.astype(np.float32) * scale).astype(oracle.WIDE[dtype]).astype(np.float32)
    oracle.assert_same_bits(dequantize_per_head(*result, dtype), torch.from_numpy(decoded).to(dtype))


@pytest.mark.parametrize(
    ("head", "scale", "data"),
    [
        ([127, 0.5, 1.5, -2.5], 1.0, [127, 0, 2, -2]),
        ([-254, 253, 3, 1], 2.0, [-127, 126, 2, 0]),
        ([0.0, -0.0, 0.0, 0.0], 0.0, [0, 0, 0, 0]),
        ([2.0**-120, -(2.0**-126), 1e-45, 0], 2.0**-126, [64, -1, 0, 0]),
        ([1e-45, 0, 0, 0], 2.0**-126, [0, 0, 0, 0]),
        ([-127 * 2.0**121, 2.0**121, 1, 0], 2.0**121, [-127, 1, 0, 0]),
        ([1, -math.nan, 2, 0], math.nan, [0, 0, 0, 0]),
        ([1, -math.inf, 2, 0], math.nan, [0, 0, 0, 0]),
    ],
)
def test_known_heads(device, head, scale, data):
    result = quantize_per_head(torch.tensor([[[head]]], dtype=torch.float32, device=device))
    assert result[0].tolist() == [[[data]]]
    oracle.assert_same_bits(result[1], torch.tensor([[[scale]]]))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 19, 3, 128), torch.bfloat16),
        ((2, 19, 3, 80), torch.float16),
        ((70, 1, 2, 96), torch.float32),
        ((1, 50, 1, 1), torch.float32),
        ((3, 5, 7, 33), torch.bfloat16),
        ((1, 6, 2, 9000), torch.float16),
    ],
)
def test_random_tensors(device, shape, dtype):
    x = samples.weight(shape, dtype, wild=True)
    assert_exact(quantize_per_head(x.to(device)), x, dtype)


def test_every_bfloat16_as_amax_and_beside_its_half(device):
    """Half of amax lies on or next to a tie, where a product that is rounded differently shows."""
    amax = torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16)
    x = torch.stack([amax, amax / 2, -amax / 2, amax / 254], -1).view(1, -1, 1, 4)
    assert_exact(quantize_per_head(x.to(device)), x)


VIEWS = {
    "of fused heads": lambda make: make(2, 7, 9, 128)[:, :, 3:6],
    "interleaved": lambda make: make(2, 7, 3, 3 * 128)[..., 128:256],
    "of a longer cache": lambda make: make(2, 12, 3, 128)[:, 4:11],
    "heads before tokens": lambda make: make(2, 3, 7, 128).transpose(1, 2),
    "tokens before batches": lambda make: make(7, 2, 3, 128).transpose(0, 1),
    "unaligned": lambda make: make(2, 7, 3, 131)[..., 1:129],
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input_and_output(device, view):
    x = VIEWS[view](lambda *shape: samples.weight(shape, torch.bfloat16).to(device))
    assert_exact(quantize_per_head(x), x)
    out = VIEWS[view](lambda *shape: torch.full(shape, -128, dtype=torch.int8, device=device))
    result = quantize_per_head(x.contiguous(), out)
    assert result[0] is out
    assert_exact(result, x)
    assert (out._base != -128).sum() == out.numel()


def test_one_token_of_each_batch_and_a_broadcast_input(device):
    x = samples.weight((4, 5, 3, 128), torch.bfloat16).to(device)
    for view in (x[:, 2:3], x[:1].expand(3, -1, -1, -1), x[:, :, :1].expand(-1, -1, 3, -1)):
        assert_exact(quantize_per_head(view), view)


@pytest.mark.parametrize("shape", [(0, 2, 3, 64), (2, 0, 3, 64), (2, 3, 0, 64)])
def test_empty_tensors(device, shape):
    data, scale = quantize_per_head(torch.empty(shape, device=device))
    assert (dequantize_per_head(data, scale).shape, scale.shape) == (shape, shape[:3])


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2, 2**22, 3, 128, dtype=torch.bfloat16, device="cuda")
    x[1:, -9:] = samples.weight((1, 9, 3, 128), x.dtype)
    data, scale = quantize_per_head(x)
    end = data[1:, -9:], scale[1:, -9:]
    assert_exact(end, x[1:, -9:])
    oracle.assert_same_bits(dequantize_per_head(data, scale, x.dtype)[1:, -9:], dequantize_per_head(*end, x.dtype))


X = torch.ones(2, 3, 4, 4)
DATA = X.to(torch.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_per_head(X[0]), ValueError, "x has shape"),
        (lambda: quantize_per_head(X[..., :0]), ValueError, "head_size > 0"),
        (lambda: quantize_per_head(X.double()), TypeError, "x has dtype"),
        (lambda: quantize_per_head(X.mT), ValueError, "x has strides"),
        (lambda: quantize_per_head(X, X), TypeError, "out has dtype"),
        (lambda: quantize_per_head(X, DATA[:1]), ValueError, "out has shape"),
        (lambda: quantize_per_head(X, DATA.mT), ValueError, "out has strides"),
        (lambda: quantize_per_head(X, DATA[:1].expand_as(X)), ValueError, "heads may overlap"),
        (lambda: quantize_per_head(X, DATA.to("meta")), ValueError, "out is on device meta"),
        (lambda: dequantize_per_head(X, X), TypeError, "data has dtype"),
        (lambda: dequantize_per_head(DATA, X), ValueError, "scale has shape"),
        (lambda: dequantize_per_head(DATA, X.sum(3), torch.int8), TypeError, "the result has dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
