"""The operands of FP8 products from their definitions, and a linear layer on them in float64."""

import numpy as np
import oracle
import torch

import mxshard as mx

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def per_tensor(tensor, element):
    """(bytes, the scale that decodes them) of finite values."""
    code, largest, _ = oracle.FORMATS[element]
    x = oracle.values(tensor)
    scale = np.float32(largest) / np.abs(x).max() if x.any() else np.float32(1)
    return (x * scale).clip(-largest, largest).astype(code).view(np.uint8), np.float32(1) / scale


def shifted(weight):
    """(bytes, scale) of the square plane, rounded again under its largest scale."""
    scale = oracle.POWERS[oracle.quantize(weight, "square", mx.SQUARE)[1].max()]
    decoded = oracle.values(oracle.round_trip(weight, "square", mx.SQUARE, torch.float32)).astype(np.float64)
    return (decoded / scale).astype(oracle.FORMATS[E4M3][0]).view(np.uint8), scale


def value_of(data, scale, element):
    return torch.from_numpy(data.view(oracle.FORMATS[element][0]).astype(np.float64) * np.float64(scale))


def operands(x, weight, grad):
    """What the three products multiply, in float64."""
    return (
        value_of(*per_tensor(x, E4M3), E4M3),
        value_of(*shifted(weight), E4M3),
        value_of(*per_tensor(grad, E5M2), E5M2),
    )


def assert_is_product(actual, a, b, bias=0):
    """`actual` is `a @ b + bias` but for the rounding of its sums and of itself: far less than FP8's own error."""
    sums = 2.0 ** (-10 if actual.is_cuda else -20)  # Hopper's tensor cores keep 14 bits
    exact = a @ b + bias
    allowed = sums * (a.abs() @ b.abs() + abs(bias)) + torch.finfo(actual.dtype).eps * exact.abs()
    assert actual.shape == exact.shape
    excess = ((actual.detach().cpu().double() - exact).abs() / allowed.clamp(min=1e-300)).max().item()
    assert excess <= 1
